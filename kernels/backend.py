"""The contract between the prober and a backend. The entry point `passport.backends` adds one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from passport.kernels.workloads import Array
from passport.model.classes import Problem
from passport.model.kernel import KernelSpec
from passport.model.records import Bandwidths, Device, DeviceKind

# Solves the problem once. It writes `Call.out` and returns None, or returns an array of its own.
Run = Callable[[], Any]


class Call(NamedTuple):
    """A problem with its data on the device."""

    problem: Problem
    inputs: Sequence[Any]
    out: Any
    threads: int


class Kernel(NamedTuple):
    spec: KernelSpec
    bind: Callable[[Call], Run]  # compiles, plans and allocates: none of that is timed


class Session(Protocol):
    """A backend's hold on one device."""

    versions: dict[str, str]
    shares_host_memory: bool

    def free_bytes(self) -> int: ...

    def put(self, array: Array, into: Any = None) -> Any:
        """The array on the device, in `into` if that is given."""

    def get(self, array: Any, into: Array | None = None) -> Array:
        """The array in host memory, once all work on it has finished."""

    def use_threads(self, threads: int) -> None: ...

    def time(self, run: Run, repeats: int) -> float:
        """Seconds that the device takes for `repeats` runs in a row."""

    def bandwidths(self, source: Array, target: Array) -> Bandwidths:
        """Time copies, with the help of two host arrays of one size."""


class Backend(Protocol):
    name: str
    device_kind: DeviceKind

    def kernels(self) -> Sequence[Kernel]:
        """Must work on any machine, with or without the device."""

    def open(self, device: Device) -> Session:
        """Raise ImportError if a library that it needs is not installed."""
