"""A CUDA source with its compile-time settings."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from passport.kernels.backend import Run

C_TYPES = {"float32": "float", "float64": "double"}
_HERE = Path(__file__).parent


class Program:
    ALL: ClassVar[list["Program"]] = []  # so that a test can compile each one

    def __init__(self, file: str, threads: int = 256, **defines: int) -> None:
        self.file = file
        self.threads = threads
        self.defines = {"THREADS": threads, **defines}
        self.source = "".join((_HERE / name).read_text("utf-8") for name in ("common.cuh", file))
        Program.ALL.append(self)

    def __repr__(self) -> str:
        """Goes into the revision of the kernels that use it."""
        return f"{self.defines}\n{self.source}"

    def options(self, dtype: str) -> tuple[str, ...]:
        return ("--std=c++17", f"-DREAL={C_TYPES[dtype]}", *(f"-D{k}={v}" for k, v in self.defines.items()))

    def blocks(self, items: int, each: int = 1) -> int:
        """Enough blocks for `items`, at `each` for every thread."""
        return max(-(-items // (self.threads * each)), 1)

    def launcher(self, function: str, dtype: str, blocks: int, *arguments: Any) -> Run:
        """Python's whole numbers are passed as index_t."""
        launch: Callable[..., None] = _module(self.source, self.options(dtype)).get_function(function)
        typed = tuple(np.int64(a) if isinstance(a, int) else a for a in arguments)
        return partial(launch, (blocks,), (self.threads,), typed)


@cache
def _module(source: str, options: tuple[str, ...]) -> Any:
    import cupy

    return cupy.RawModule(code=source, options=options)
