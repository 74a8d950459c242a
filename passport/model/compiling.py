"""numba's compiler, with its cache on the node's own disk: the package may be read-only or shared."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba

from passport.model.scratch import scratch_path


def target() -> str:
    return numba.config.CPU_NAME or llvm.get_host_cpu_name()


@cache
def _cache_folder(package: Path) -> str:
    # numba notices edits only to a function's own file, and its index takes no lock: so one folder for
    # each state of a package's sources and each type of CPU.
    sources = b"".join(path.read_bytes() for path in sorted(package.glob("*.py")))
    return str(scratch_path() / "numba" / f"{target()}-{hashlib.sha256(sources).hexdigest()[:12]}")


def jit(*, parallel: bool = False, exact: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """`exact` forbids reordering sums, which a compiler otherwise needs in order to vectorise them."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        folder = _cache_folder(Path(function.__code__.co_filename).parent)
        users, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder
        try:
            return numba.njit(
                function, cache=True, nogil=True, parallel=parallel, fastmath=not exact, error_model="numpy"
            )
        finally:
            numba.config.CACHE_DIR = users

    return compile_lazily
