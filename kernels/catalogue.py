"""The backends that this machine has, and the cells that they make of a panel."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import NamedTuple

from passport.kernels.backend import Backend, Kernel
from passport.model.classes import Problem
from passport.model.errors import one_line
from passport.model.kernel import KernelSpec
from passport.model.panel import Panel, Probe
from passport.model.records import Cell, Device, DeviceReport, Measurement, Status

GROUP = "passport.backends"
NO_KERNEL = "none"
# Not entry points of the distribution: a node that was sent the package has none of its metadata.
_BUILT_IN = {
    "cpu": ("cpu", "passport.kernels.cpu.backend:CpuBackend"),
    "cuda": ("gpu", "passport.kernels.cuda.backend:CudaBackend"),
}


class Planned(NamedTuple):
    """A cell to measure."""

    cell: Cell
    backend: Backend
    kernel: Kernel


class Plan(NamedTuple):
    todo: list[Planned]
    gaps: list[Measurement]  # cells that cannot be measured, with the reason

    def abandoned(self, status: Status, reason: str) -> tuple[Measurement, ...]:
        return (*(Measurement(item.cell, status, reason) for item in self.todo), *self.gaps)


@cache
def backends(device_kind: str) -> dict[str, Backend | str]:
    """By name: the backend, or why it does not load."""
    points = [EntryPoint(name, at, GROUP) for name, (kind, at) in _BUILT_IN.items() if kind == device_kind]
    found: dict[str, Backend | str] = {}
    for point in (*points, *entry_points(group=GROUP)):
        try:
            backend = point.load()()
            if backend.device_kind == device_kind:
                backend.kernels()
                found[point.name] = backend
        except Exception as error:
            found[point.name] = describe_failure(error)
    return found


def describe_failure(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        module = error.name.partition(".")[0]
        hint = ": install hardware-passport[cuda12] or [cuda13]" if module == "cupy" else ""
        return f"Python package {module!r} is not installed on this node{hint}"
    return one_line(error)


@cache
def _installed(module: str) -> bool:
    return find_spec(module) is not None


def unbuilt(spec: KernelSpec) -> str | None:
    """Why a kernel is not built in this environment; None if it is."""
    lacking = [module for module in spec.needs if not _installed(module)]
    return describe_failure(ModuleNotFoundError(name=lacking[0])) if lacking else None


def specs() -> list[KernelSpec]:
    """Every kernel of every backend that loads here."""
    loaded = (b for kind in ("cpu", "gpu") for b in backends(kind).values() if not isinstance(b, str))
    return [kernel.spec for backend in loaded for kernel in backend.kernels()]


def library_versions(device_kind: str) -> dict[str, str]:
    """Of the backends that can tell without opening the device."""
    tellers = (getattr(backend, "library_versions", dict) for backend in backends(device_kind).values())
    return {name: version for tell in tellers for name, version in tell().items()}


def plan(panel: Panel, device: Device) -> Plan:
    """Each cell once, with a problem's cells side by side."""
    panel.run_plugins()
    cells: dict[Problem, dict[Cell, Planned | Measurement]] = {}
    for probe in panel.probes:
        for problem in probe.problems() if device.device_kind in probe.devices else ():
            for name, backend in backends(device.device_kind).items():
                for item in _cells(name, backend, problem, probe, device, panel):
                    cells.setdefault(problem, {})[item.cell] = item
    items = [item for group in cells.values() for item in group.values()]
    return Plan(
        [i for i in items if isinstance(i, Planned)], [i for i in items if isinstance(i, Measurement)]
    )


def unmeasured(
    device: Device, panel: Panel, status: Status, reason: str, *, present: bool = True
) -> DeviceReport:
    """The report of a device that gave no numbers: every cell says why."""
    cells = plan(panel, device).abandoned(status, reason)
    return DeviceReport(device=device, status=status, reason=reason, present=present, measurements=cells)


def _cells(
    name: str, backend: Backend | str, problem: Problem, probe: Probe, device: Device, panel: Panel
) -> Iterator[Planned | Measurement]:
    blank = Cell(problem, name, NO_KERNEL, NO_KERNEL, 1 if device.cores else 0)
    if isinstance(backend, str):
        yield Measurement(blank, "failed", backend)
        return
    suited = [k for k in backend.kernels() if k.spec.suits(problem) and k.spec.family in probe.families]
    if not suited:
        yield Measurement(
            blank, "not_probed", f"backend {name} has no {problem.op} kernel for {problem.dtype}"
        )
    judged = [(k, k.spec.obstacle(device) or unbuilt(k.spec)) for k in suited]
    judged.sort(key=lambda pair: (pair[1] is not None, -pair[0].spec.preference, pair[0].spec.name))
    for kernel, obstacle in judged if panel.siblings else judged[:1]:
        most = device.cores if device.cores and kernel.spec.threaded and panel.threaded else blank.threads
        for threads in sorted({blank.threads, most}):
            cell = kernel.spec.cell(problem, threads)
            yield Measurement(cell, "not_probed", obstacle) if obstacle else Planned(cell, backend, kernel)
