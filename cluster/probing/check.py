"""Before a job: probe the devices that it already holds. `check` needs no Ray."""

import math
import os
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, NamedTuple

from passport.cluster.probing.hidden import hidden_gpus
from passport.kernels import gpus, host, subprocess_probe
from passport.model.nodes import Node
from passport.model.outcome import UNWELL, Outcome
from passport.model.panel import CHECK, Panel, load_panel, with_soak
from passport.model.records import Device, DeviceReport, Sweep


class DeviceCheck(NamedTuple):
    device_id: str
    device_model: str
    status: str  # of the probe
    state: str
    compared: bool  # there were earlier results or peers to compare it with
    ok: bool
    message: str


class CheckResult(NamedTuple):
    """True if nothing is wrong."""

    devices: list[DeviceCheck]
    faults: list[str]  # errors of GPUs that cannot even be described

    @property
    def ok(self) -> bool:
        return not self.faults and all(device.ok for device in self.devices)

    def __bool__(self) -> bool:
        return self.ok


def check(*, store: Any = None, address: str | None = None, soak_s: float = 0) -> CheckResult:
    """Probe this process's GPUs and a core, store the result, and judge it against history and peers.

    `soak_s` then loads those GPUs and all of its cores at once, for so long.
    """
    return run_check(store, address, soak_s)[0]


def run_check(store: Any, address: str | None, soak_s: float) -> tuple[CheckResult, Sweep]:
    """Like `check`, but also returns the record of the sweep in which the soak is stored."""
    in_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    panel, name = with_soak(load_panel(CHECK), soak_s), host.node_name()
    found, faults, named = _held_gpus(in_ray)
    devices = [host.describe_cpu(name, 1), *found]

    def probe(device: Device) -> DeviceReport:
        return subprocess_probe.probe(device, panel)

    with ExitStack() as stack:
        threads = stack.enter_context(threads_for(devices))
        probes = threads.map(probe, devices)
        service = _service(stack, store, address, in_ray)
        service.ask("warm_up")
        reports, stop = list(probes), threading.Event()
        if soak_s:
            reports = _soaked(reports, panel, host.soak_threads(_held_cores(in_ray), len(found)), stop)
        node = Node(name=name, ray_node_id="", devices=(), faults=tuple(faults))
        listed = reports + hidden_gpus(service, node, named)
        sweep, outcomes = store_reports(service, panel, [(node, listed)])
        if stop.is_set():
            raise KeyboardInterrupt
        if suspects := suspects_among(devices, outcomes):
            _, outcomes = store_reports(service, panel, [(node, list(threads.map(probe, suspects)))])
    return CheckResult([worded(each, outcomes[each.device.device_id]) for each in reports], faults), sweep


def _soaked(
    reports: list[DeviceReport], panel: Panel, threads: int, stop: threading.Event
) -> list[DeviceReport]:
    """Ctrl-C sets `stop`, and what was measured until then is returned."""

    def soak(report: DeviceReport) -> DeviceReport:
        return subprocess_probe.soak(report, panel, threads, stop) if report.status == "ok" else report

    with ThreadPoolExecutor(len(reports)) as pool:
        soaks = [pool.submit(soak, report) for report in reports]
        try:
            wait(soaks)
        except KeyboardInterrupt:
            stop.set()
        return [each.result() for each in soaks]


def threads_for(devices: list[Device]) -> ThreadPoolExecutor:
    """Probes run at once only where each has a core to itself."""
    return ThreadPoolExecutor(len(devices) if host.usable_cores() > len(devices) else 1)


def suspects_among(devices: list[Device], outcomes: Mapping[str, Outcome]) -> list[Device]:
    return [device for device in devices if outcomes[device.device_id].state == "suspect"]


def _ray_of_worker(in_ray: bool) -> Any:
    ray = sys.modules["ray"] if in_ray else None
    return ray if ray and ray.get_runtime_context().worker.mode == ray.WORKER_MODE else None


def _held_cores(in_ray: bool) -> int:
    ray = _ray_of_worker(in_ray)
    held = ray.get_runtime_context().get_assigned_resources().get("CPU", 1) if ray else math.inf
    return int(min(held, host.usable_cores()))


def _held_gpus(in_ray: bool) -> gpus.Inventory:
    # Ray hides no GPU from a task that asked for none, and Train shows each worker those of its neighbours.
    if (ray := _ray_of_worker(in_ray)) is None:
        return gpus.discover()
    tokens = {str(token).strip() for token in ray.get_gpu_ids()}
    found = gpus.discover() if tokens else gpus.Inventory([], [])
    held = [gpu for token, gpu in gpus.by_token(found.visible).items() if token.strip() in tokens]
    return found._replace(visible=held)


def _service(stack: ExitStack, store: Any, address: str | None, in_ray: bool) -> Any:
    if in_ray or address:
        from passport.cluster.nodes.head import head
        from passport.cluster.runtime.connect import connect

        connect(address, quiet=True)
        return stack.enter_context(head(store))
    from passport.registry.service import StoreService

    return StoreService(store and os.fspath(getattr(store, "path", store)))


def store_reports(
    service: Any, panel: Panel, found: list[tuple[Node, list[DeviceReport]]]
) -> tuple[Sweep, dict[str, Outcome]]:
    sweep = service.ask("open", panel.name, False)
    for node, reports in found:
        if described := [r.model_copy(update={"device": _as_known(r.device)}) for r in reports]:
            passport = node.passport(sweep.sweep_id, described)
            service.ask("push", passport.model_copy(update={"ray_node_id": node.ray_node_id or None}))
    return service.ask("close", sweep.sweep_id, (), True)


def _as_known(device: Device) -> Device:
    """Clear a CPU's cores, quota and memory: this process sees only its own share of the node's."""
    unknown = dict.fromkeys(("cores", "cpu_quota", "memory_bytes") if device.cores else ())
    return device.model_copy(update=unknown)


def worded(report: DeviceReport, outcome: Outcome) -> DeviceCheck:
    shared = any(measurement.shared for measurement in report.measurements)
    if outcome.state in ("suspect", *UNWELL):
        ok, message = False, outcome.reason or outcome.state
    elif report.status != "ok":
        ok, message = False, report.reason or report.status
    elif shared:
        ok, message = (
            True,
            "its results are right; another process used it meanwhile, so its speed was not judged",
        )
    elif not outcome.compared:
        ok, message = True, "its results are right; there is no history and no peer to compare its speed with"
    else:
        ok, message = True, "its results are right, and its speed is as expected"
    device = report.device
    return DeviceCheck(
        device.device_id, device.device_model, report.status, outcome.state, outcome.compared, ok, message
    )
