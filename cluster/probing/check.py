"""Before a job: probe the devices that it already holds. `check` needs no Ray."""

import os
import sys
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

from passport.cluster.probing.hidden import hidden_gpus
from passport.kernels import gpus, host, subprocess_probe
from passport.model.errors import ClusterError
from passport.model.nodes import SUFFIX_MARK, Node
from passport.model.outcome import UNWELL, Outcome
from passport.model.panel import CHECK, Panel, load_panel
from passport.model.records import Device, DeviceReport

_STARTING_S = 30  # for an actor, beside its probes


class DeviceCheck(NamedTuple):
    device_id: str
    device_model: str
    status: str  # of the probe
    state: str
    compared: bool  # it has a past, or peers
    ok: bool
    message: str


class CheckResult(NamedTuple):
    """True if nothing is wrong."""

    devices: list[DeviceCheck]
    faults: list[str]  # of GPUs that cannot even be described

    @property
    def ok(self) -> bool:
        return not self.faults and all(device.ok for device in self.devices)

    def __bool__(self) -> bool:
        return self.ok


def check(*, store: Any = None, address: str | None = None) -> CheckResult:
    """Probe this process's GPUs and a core, store the result, and judge it against history and peers."""
    in_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    panel, name = load_panel(CHECK), host.node_name()
    found, faults, named = _held_gpus(in_ray)
    devices = [host.describe_cpu(name, 1), *found]

    def probe(device: Device) -> DeviceReport:
        return subprocess_probe.probe(device, panel)

    with ExitStack() as stack:
        threads = stack.enter_context(_threads_for(devices))
        probes = threads.map(probe, devices)
        service = _service(stack, store, address, in_ray)
        reports = list(probes)
        node = Node(name=name, ray_node_id="", devices=(), faults=tuple(faults))
        outcomes = _store(service, panel, [(node, reports + hidden_gpus(service, node, named))])
        if suspects := _suspects(devices, outcomes):
            outcomes = _store(service, panel, [(node, list(threads.map(probe, suspects)))])
    return CheckResult([_worded(report, outcomes[report.device.device_id]) for report in reports], faults)


def check_nodes(held: Mapping[str, Collection[str]], store: Any = None) -> dict[str, CheckResult]:
    """The check for a job whose idle workers hold devices on several nodes. Results are by node name.

    `held` has Ray's names for the workers' GPUs, by node id. Each node is probed once, however many workers
    it has, and all are judged together, as each other's peers.
    """
    from passport.cluster.nodes.head import head
    from passport.cluster.nodes.snapshot import Snapshot
    from passport.cluster.runtime.remote import Remote, fetch_all

    panel = load_panel(CHECK)
    with ExitStack() as stack:
        service, checkers = stack.enter_context(head(store)), {}
        for id_ in held:
            checkers[id_] = Remote(Checker, where=id_)
            stack.callback(checkers[id_].kill)
        # Of all nodes, since a node's name and its devices' ids depend on whether it has a namesake.
        snapshot = Snapshot(service)
        snapshot.refresh(now=True)
        if silent := [id_ for id_ in held if snapshot.nodes.get(id_, True) is None]:
            raise ClusterError(f"node {silent[0]} did not describe its devices")
        nodes = {id_: node for id_ in held if (node := snapshot.nodes.get(id_))}

        def probe(wanted: dict[str, list[Device]]) -> dict[str, list[DeviceReport]]:
            asked = {id_: checkers[id_].send("probe", own, panel) for id_, own in wanted.items() if own}
            limit_s = max(map(len, wanted.values()), default=0) * panel.deadline_s + _STARTING_S
            answers, errors = fetch_all(asked, limit_s)
            for id_, error in errors.items():
                faults[id_].append(f"its check did not end: {error}")
            return answers

        devices, faults = dict[str, list[Device]](), dict[str, list[str]]()
        for id_, node in nodes.items():
            devices[id_], faults[id_] = _held_on(node, held[id_])
        reports, passports = probe(devices), []
        for id_, node in nodes.items():
            hidden = hidden_gpus(service, node, [device.device_id for device in node.devices])
            passports.append((node, reports.setdefault(id_, []) + hidden))
        outcomes = _store(service, panel, passports)
        if again := probe(
            {id_: _suspects([r.device for r in own], outcomes) for id_, own in reports.items()}
        ):
            outcomes = _store(service, panel, [(nodes[id_], own) for id_, own in again.items()])
    return {
        node.name: CheckResult([_worded(r, outcomes[r.device.device_id]) for r in reports[id_]], faults[id_])
        for id_, node in nodes.items()
    }


class Checker:
    """The actor that probes a node for `check_nodes`. It takes no resources: the job holds them."""

    def __init__(self) -> None:
        from passport.cluster.runtime.ray_internals import reveal_gpus

        reveal_gpus()

    def probe(self, devices: list[Device], panel: Panel) -> list[DeviceReport]:
        def one(device: Device) -> DeviceReport:
            # One core, as in `check`; and the driver knows a GPU without a namesake's suffix.
            local: dict[str, Any] = (
                {"cores": 1} if device.cores else {"device_id": device.device_id.split(SUFFIX_MARK)[0]}
            )
            report = subprocess_probe.probe(device.model_copy(update=local), panel)
            return report.model_copy(update={"device": device})

        with _threads_for(devices) as threads:
            return list(threads.map(one, devices))


def _threads_for(devices: list[Device]) -> ThreadPoolExecutor:
    """Probes run at once only where each has a core to itself."""
    return ThreadPoolExecutor(len(devices) if host.usable_cores() > len(devices) else 1)


def _suspects(devices: list[Device], outcomes: Mapping[str, Outcome]) -> list[Device]:
    return [device for device in devices if outcomes[device.device_id].state == "suspect"]


def _held_on(node: Node, tokens: Collection[str]) -> tuple[list[Device], list[str]]:
    """The node's CPU and these GPUs, and a fault for each of them that the node could not describe."""
    known = {token.strip(): node.devices[place] for token, place in node.gpu_tokens.items()}
    wanted = sorted({token.strip() for token in tokens})
    devices = [device for device in node.devices if device.device_kind == "cpu"]
    devices += [known[token] for token in wanted if token in known]
    cause = "; ".join(node.faults) or "the driver does not show it"
    return devices, [f"GPU {token} cannot be described: {cause}" for token in wanted if token not in known]


def _held_gpus(in_ray: bool) -> gpus.Inventory:
    # Ray hides no GPU from a task that asked for none, and Train shows each worker those of its neighbours.
    ray = sys.modules["ray"] if in_ray else None
    if ray is None or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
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


def _store(service: Any, panel: Panel, found: list[tuple[Node, list[DeviceReport]]]) -> dict[str, Outcome]:
    sweep = service.ask("open", panel.name, False)
    for node, reports in found:
        if described := [r.model_copy(update={"device": _as_known(r.device)}) for r in reports]:
            passport = node.passport(sweep.sweep_id, described)
            service.ask("push", passport.model_copy(update={"ray_node_id": node.ray_node_id or None}))
    return service.ask("close", sweep.sweep_id, (), True)[1]


def _as_known(device: Device) -> Device:
    """This process's share of a CPU says nothing of the node's."""
    unknown = dict.fromkeys(("cores", "cpu_quota", "memory_bytes") if device.cores else ())
    return device.model_copy(update=unknown)


def _worded(report: DeviceReport, outcome: Outcome) -> DeviceCheck:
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
