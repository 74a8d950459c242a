"""How CPU kernels are compiled, and where the result is kept."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba

from passport.model.scratch import scratch_path


def target() -> str:
    return numba.config.CPU_NAME or llvm.get_host_cpu_name()


def _cache_folder() -> str:
    # numba notices edits only to a function's own file, and its index takes no lock: so one folder for
    # each state of these sources and each type of CPU, on the node's own disk.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return str(scratch_path() / "numba" / f"{target()}-{hashlib.sha256(sources).hexdigest()[:12]}")


_CACHE = _cache_folder()


def jit(*, parallel: bool = False, exact: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """`exact` forbids reordering sums, which a compiler otherwise needs in order to vectorise them."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        users, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE
        try:
            return numba.njit(
                function, cache=True, nogil=True, parallel=parallel, fastmath=not exact, error_model="numpy"
            )
        finally:
            numba.config.CACHE_DIR = users

    return compile_lazily


@jit()
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """One thread's stretch of `count` items. It starts on a cache line."""
    step = (count + 64 * parts - 1) // (64 * parts) * 64
    return min(part * step, count), min((part + 1) * step, count)
