"""A sweep's actor on one node: it reserves the devices, has each measured, and pushes the passport."""

import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ray.util.placement_group import PlacementGroup

from passport.cluster.nodes.describe import describe
from passport.cluster.probing.links import LinkEnd
from passport.cluster.probing.prober import Place, start_prober
from passport.cluster.probing.stages import Probing, Stages
from passport.cluster.runtime.ray_internals import reveal_gpus
from passport.cluster.runtime.remote import Remote, fetch_all, ready_among
from passport.cluster.runtime.reservations import ask_gpu_token, is_granted, release, reserved
from passport.kernels import catalogue
from passport.kernels.catalogue import unmeasured
from passport.kernels.probe import cut_short, probes_at_once
from passport.model.errors import ClusterError
from passport.model.nodes import Node
from passport.model.panel import Panel
from passport.model.records import Device, DeviceReport, Fingerprint, Passport, Status

ABANDON_S = 3  # for a prober to finish starting


@dataclass(frozen=True)
class Order:
    """What a node is to do."""

    sweep_id: str
    node: Node
    device_ids: tuple[str, ...]
    panel: Panel
    roll_call: bool  # also list the devices that are not measured, to show that they are present
    limit_s: float
    caller: tuple[str, int]  # host and process: it may hold an idle context on a GPU
    hidden: tuple[DeviceReport, ...]  # reports for GPUs that the node could not describe
    probers: dict[Place, Remote]  # that the caller has started already

    @property
    def reservation_names(self) -> list[str]:
        """The caller knows these names too, so that it can release the reservations if the agent dies."""
        count = 1 + len(self.node.gpu_tokens)
        return [f"passport-sweep-{self.sweep_id}-{self.node.ray_node_id}-{n}" for n in range(count)]


@dataclass
class _Held:
    prober: Remote
    reservations: list[PlacementGroup]  # one of them is its device's


class Agent(LinkEnd):
    def __init__(self) -> None:
        reveal_gpus()
        self._progress = 0.0, "reserving devices"
        # By sweep and device: the results so far, which are stored if the deadline passes.
        self._reports: dict[str, dict[str, DeviceReport]] = {}
        self._probers: dict[Remote, Any] = {}  # with an answer that comes once each has started
        self._is_abandoned = False
        self._stages: Stages | None = None

    def describe(self, ray_node: dict[str, Any]) -> Node:
        return describe(ray_node)

    def fingerprints(self, node: Node, panel: Panel) -> list[Fingerprint]:
        return [
            Fingerprint(
                d, catalogue.library_versions(d.device_kind), [i.cell for i in catalogue.plan(panel, d).todo]
            )
            for d in node.devices
        ]

    def progress(self) -> tuple[float, str]:
        return self._progress

    def so_far(self, sweep_id: str) -> dict[str, DeviceReport]:
        return dict(self._reports.get(sweep_id, {}))

    def abandon(self) -> None:
        """End the sweep without a passport. Ray prints a crash for an actor that is killed as it starts."""
        self._is_abandoned = True
        for prober, started in list(self._probers.items()):
            ready_among([started], ABANDON_S)
            prober.kill()

    def stop_soak(self) -> bool:
        """Returns whether a soak was running. If so, the node's passport follows within seconds."""
        if not (self._stages and self._stages.is_soaking):
            return False
        self._stages.stop_soak()
        return True

    def _stop_if_abandoned(self) -> None:
        if self._is_abandoned:
            raise ClusterError("the sweep was stopped")

    def sweep(self, order: Order, registry: Remote) -> Passport:
        self._order = order
        self._end = time.monotonic() + order.limit_s
        # GPUs first: idle, they cost the most.
        devices = [d for d in reversed(order.node.devices) if d.device_id in order.device_ids]
        with ExitStack() as stack:
            held, excuses = self._reserve(devices, stack)
            reports = self._reports[order.sweep_id] = {
                d.device_id: unmeasured(d, order.panel, *excuses[d.device_kind])
                for d in devices
                if d.device_id not in held
            }
            self._measure([device for device in devices if device.device_id in held], held)
        self._stop_if_abandoned()
        others = [d for d in order.node.devices if order.roll_call and d not in devices]
        listed = [DeviceReport(device=d, status="not_probed", reason="it was not due") for d in others]
        passport = order.node.passport(
            order.sweep_id, reversed([*order.hidden, *(reports[d.device_id] for d in devices), *listed])
        )
        registry.ask("push", passport)
        return passport

    def _reserve(
        self, devices: list[Device], stack: ExitStack
    ) -> tuple[dict[str, _Held], dict[str, tuple[Status, str]]]:
        """Returns the prober of each reserved device, and by kind of device why the others have none."""
        order, node = self._order, self._order.node
        cpu = next((device for device in devices if device.cores), None)
        wishes: list[dict[str, float]] = [{"CPU": cpu.cores}] if cpu and cpu.cores else []
        if any(device.device_kind == "gpu" for device in devices):
            wishes += [{"GPU": 1}] * len(node.gpu_tokens)
        asked = [
            (wish, stack.enter_context(reserved(wish, node.ray_node_id, name)))
            for wish, name in zip(wishes, order.reservation_names, strict=False)
        ]
        give_up = time.monotonic() + min(order.panel.reserve_s, order.limit_s / 3)
        busy: tuple[Status, str] = ("busy", "reserved by other work in Ray")
        held, excuses, on_gpus = {}, {"cpu": busy, "gpu": busy}, []
        for wish, reservation in asked:
            if not is_granted(reservation, max(give_up - time.monotonic(), 0.05)):
                release(reservation)
            elif cpu and "CPU" in wish:
                held[cpu.device_id] = _Held(self._prober(cpu, None, stack), [reservation])
            else:
                on_gpus.append(reservation)

        due = {token for token, index in node.gpu_tokens.items() if node.devices[index] in devices}
        by_token = dict.fromkeys(due, on_gpus)
        # Asking takes a second, and is needless where every GPU is both reserved and due.
        if node.faults or not len(on_gpus) == len(due) == len(node.gpu_tokens):
            told, errors = fetch_all(dict(enumerate(map(ask_gpu_token, on_gpus))), order.limit_s / 3)
            for error in errors.values():
                excuses["gpu"] = ("failed", f"Ray did not tell which GPU it gave: {error}")
            by_token = {token: [on_gpus[n]] for n, token in told.items() if token in due}
            release(*(each for n, each in enumerate(on_gpus) if told.get(n) not in due))
        for place, (token, index) in enumerate(node.gpu_tokens.items()):
            if token in by_token:
                gpu = node.devices[index]
                held[gpu.device_id] = _Held(self._prober(gpu, place, stack), by_token[token])
        return held, excuses

    def _prober(self, device: Device, place: Place, stack: ExitStack) -> Remote:
        self._stop_if_abandoned()
        order = self._order
        prober = order.probers.get(place) or start_prober(order.node.ray_node_id, place, device.cores or 1)
        self._probers[prober] = prober.send("__repr__")
        stack.callback(prober.kill)
        return prober

    def _measure(self, devices: list[Device], held: dict[str, _Held]) -> None:
        order, reports = self._order, self._reports[self._order.sweep_id]
        probings = [Probing(d, prober := held[d.device_id].prober, self._probers[prober]) for d in devices]

        def on_step(probing: Probing) -> None:
            device, step = probing.device, probing.step
            if probing.report:
                reports[device.device_id] = probing.report
                probing.prober.kill()
                own = held.pop(device.device_id).reservations
                if not any(each.reservations is own for each in list(held.values())):
                    release(*own)
            elif step and step.interim:
                reports[device.device_id] = cut_short(
                    step.interim, "timeout", f"ran out of time at: {step.doing}"
                )
            done = sum(1 if each.report else each.step.share if each.step else 0 for each in probings)
            self._progress = done / len(probings), f"{device.device_kind}: {probing.doing}"

        cores = next((device.cores for device in devices if device.cores), 1)
        excused = [order.caller[1]] if order.caller[0] == socket.gethostname() else []
        self._stages = stages = Stages(order.panel, self._end - time.monotonic(), cores, excused, on_step)
        stages.run(probings, probes_at_once(order.panel))
