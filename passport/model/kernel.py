"""What a kernel needs and offers, as data."""

from typing import Literal

from passport.model.classes import Problem
from passport.model.records import Cell, Device, DeviceKind, Record

Family = Literal["library", "portable", "tuned", "tiled"]

BUILT_IN_BACKENDS, USER_BACKEND = ("cpu", "cuda"), "user"
_ISA_LEVELS = {"sse4_2": 1, "avx": 2, "asimd": 2, "avx2": 3, "sve": 3, "avx512f": 4}


class KernelSpec(Record):
    """Whether a kernel can run, suits a job, and is preferred are three separate questions."""

    name: str
    backend: str
    device_kind: DeviceKind
    op: str
    revision: str  # a hash of its source and parameters
    family: Family = "portable"
    dtypes: tuple[str, ...] = ("float32", "float64")
    emulated: tuple[str, ...] = ()  # dtypes that it computes in a wider one
    arch: str | None = None
    isa: tuple[str, ...] = ()
    compute_capability: float | None = None
    needs: tuple[str, ...] = ()  # modules without which it is not built
    threaded: bool = True
    powers_of_two: bool = False  # takes no other sizes
    mr: int | None = None
    nr: int | None = None
    packings: tuple[str, ...] = ("row_major",)
    output_dtypes: tuple[str, ...] = ()  # empty: the input's
    output_layout: str = "row_major"
    epilogues: tuple[str, ...] = ()
    boost: int = 0

    @property
    def preference(self) -> int:
        """Only breaks ties and orders unmeasured kernels: a measurement always outranks it."""
        return self.boost + max((_ISA_LEVELS.get(name, 0) for name in self.isa), default=0)

    def obstacle(self, device: Device) -> str | None:
        """Why it cannot run on a device, which need not be in this machine; None if it can."""
        if device.device_kind != self.device_kind:
            return f"needs a {self.device_kind.upper()}"
        if self.arch and device.arch != self.arch:
            return f"needs {self.arch}"
        if lacking := [name for name in self.isa if name not in device.isa]:
            return f"needs {', '.join(lacking)}"
        if self.compute_capability and (device.compute_capability or 0) < self.compute_capability:
            return f"needs compute capability {self.compute_capability}"
        return None

    def suits(self, problem: Problem) -> bool:
        if self.powers_of_two and problem.size.bit_count() != 1:
            return False
        return problem.op == self.op and problem.dtype in self.dtypes and (self.nr != 1 or problem.n == 1)

    def cell(self, problem: Problem, threads: int) -> Cell:
        return Cell(problem, self.backend, self.name, self.revision, threads)
