"""The check of a job whose idle workers hold devices on several nodes."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

from passport.cluster.nodes.head import head
from passport.cluster.nodes.snapshot import Snapshot
from passport.cluster.probing.check import CheckResult, store_reports, suspects_among, threads_for, worded
from passport.cluster.probing.hidden import hidden_gpus
from passport.cluster.runtime.ray_internals import reveal_gpus
from passport.cluster.runtime.remote import Remote, fetch_all
from passport.kernels import subprocess_probe
from passport.model.errors import ClusterError
from passport.model.nodes import SUFFIX_MARK, Node
from passport.model.panel import CHECK, Panel, load_panel
from passport.model.records import Device, DeviceReport

_STARTING_S = 30  # for an actor, beside its probes


def check_nodes(held: Mapping[str, Collection[str]], store: Any = None) -> dict[str, CheckResult]:
    """Results are by node name.

    `held` has Ray's names for the workers' GPUs, by node id. Each node is probed once, however many workers
    it has, and all are judged together, as each other's peers.
    """
    panel = load_panel(CHECK)
    with ExitStack() as stack:
        service, checkers = stack.enter_context(head(store)), {}
        for id_ in held:
            checkers[id_] = Remote(Checker, where=id_)
            stack.callback(checkers[id_].kill)
        # All nodes are described: a node's name and device ids depend on whether another has that name.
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
        _, outcomes = store_reports(service, panel, passports)
        if again := probe(
            {id_: suspects_among([r.device for r in own], outcomes) for id_, own in reports.items()}
        ):
            _, outcomes = store_reports(service, panel, [(nodes[id_], own) for id_, own in again.items()])
    return {
        node.name: CheckResult([worded(r, outcomes[r.device.device_id]) for r in reports[id_]], faults[id_])
        for id_, node in nodes.items()
    }


class Checker:
    """The actor that probes a node for `check_nodes`. It takes no resources: the job holds them."""

    def __init__(self) -> None:
        reveal_gpus()

    def probe(self, devices: list[Device], panel: Panel) -> list[DeviceReport]:
        def one(device: Device) -> DeviceReport:
            # Use one core, as `check` does. Drop any suffix from a GPU's id: the driver does not know it.
            local: dict[str, Any] = (
                {"cores": 1} if device.cores else {"device_id": device.device_id.split(SUFFIX_MARK)[0]}
            )
            report = subprocess_probe.probe(device.model_copy(update=local), panel)
            return report.model_copy(update={"device": device})

        with threads_for(devices) as threads:
            return list(threads.map(one, devices))


def _held_on(node: Node, tokens: Collection[str]) -> tuple[list[Device], list[str]]:
    """The node's CPU and these GPUs, and a fault for each of them that the node could not describe."""
    known = {token.strip(): node.devices[place] for token, place in node.gpu_tokens.items()}
    wanted = sorted({token.strip() for token in tokens})
    devices = [device for device in node.devices if device.device_kind == "cpu"]
    devices += [known[token] for token in wanted if token in known]
    cause = "; ".join(node.faults) or "the driver does not show it"
    return devices, [f"GPU {token} cannot be described: {cause}" for token in wanted if token not in known]
