"""A sweep, from the caller's side: all nodes at once, under one deadline."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import ray

from passport.cluster.nodes import deviceless
from passport.cluster.nodes.describe import offers_devices
from passport.cluster.nodes.head import StorePath, head, scaled_down_nodes
from passport.cluster.probing.agent import ABANDON_S, Order
from passport.cluster.probing.crew import Crew
from passport.cluster.probing.hidden import hidden_gpus
from passport.cluster.probing.links import measure_links, with_partners
from passport.cluster.probing.stages import SOAK_SLACK_S
from passport.cluster.runtime.connect import connect, live_nodes, require_connection
from passport.cluster.runtime.remote import (
    ActorLostError,
    NoAnswerError,
    Remote,
    fetch,
    fetch_all,
    on_node,
    ready_among,
)
from passport.cluster.runtime.reservations import release_named
from passport.kernels.catalogue import unmeasured
from passport.model.errors import ClusterError, PassportError, StoreError
from passport.model.names import listed
from passport.model.nodes import Node, name_apart, select_nodes
from passport.model.outcome import Outcome, troubles_of
from passport.model.panel import MAX_AGE_S, Panel, choose_panel, load_panel
from passport.model.records import DeviceReport, Passport, Status, SweepResult, Trouble

OnProgress = Callable[[str, float, str], None]  # node, share done, what it is doing

_DESCRIBE_S = 45
_POLL_S, _STOP_POLL_S = 0.5, 0.1  # a task may be waiting for a sweep that can be stopped
_DYING_S, _STOPPING_S = 1, 10
_REPORTING_S = 4  # kept back from the nodes' time, for pushing their passports
_SAVING_SHARE = 0.25  # in this last part of their time, the nodes are asked for what they have so far

# Keep the word "outside": by it, `passport watch` tells this case from a device that Ray has given away.
DISTURBED = "every cell was disturbed by work outside the sweep; sweep again when the device is idle"


def sweep(
    panel: str | os.PathLike[str] | Panel | None = None,
    *,
    nodes: Iterable[str] | str = (),
    classes: Iterable[str] | str = (),
    store: StorePath = None,
    address: str | None = None,
    deadline_s: float | None = None,
    stale: bool = False,
    max_age_s: float = MAX_AGE_S,
    soak_s: float = 0,
    progress: OnProgress | None = None,
) -> SweepResult:
    """Measure the cluster's devices and store their passports.

    A node that cannot be measured raises nothing: it is listed in the result's `troubles`, as is a device
    that is degraded, or on which every cell was disturbed. `stale` leaves out the devices whose passport
    still stands. `soak_s` then loads all of each node's devices at once, for so long.
    """
    chosen = choose_panel(panel, listed(classes), deadline_s, soak_s)
    connect(address)
    with head(store) as registry:
        return run_sweep(registry, chosen, listed(nodes), progress, max_age_s if stale else None)


def run_sweep(
    registry: Remote,
    panel: Panel,
    names: list[str],
    progress: OnProgress | None = None,
    max_age_s: float | None = None,
) -> SweepResult:
    """With `max_age_s`, devices whose passport is still valid and no older than that are skipped."""
    with ExitStack() as stack:
        run = _Sweep(registry, panel, progress, stack)
        registry.send("warm_up")
        nodes, silent = run.describe(will_probe_all=not names and max_age_s is None)
        nodes = select_nodes(nodes, names)
        spared = (
            ()
            if max_age_s is None
            else run.standing([n for n in nodes if n.ray_node_id not in silent], max_age_s)
        )
        return run.measure_and_confirm(nodes, silent, not names, spared)


def probe_nodes(
    registry: Remote,
    nodes: list[Node],
    spared: Collection[str] = (),
    panel: Panel | None = None,
    witnesses: Collection[Node] = (),
    stop: threading.Event | None = None,
) -> SweepResult:
    """Sweep nodes that are already described, skipping the `spared` devices. The default panel is quick.

    `witnesses` are other nodes. If a device seems slow, they are measured too, to show whether the whole
    fleet has changed.
    `stop` interrupts it.
    """
    with ExitStack() as stack:
        run = _Sweep(registry, panel or load_panel("quick"), None, stack, stop)
        return run.measure_and_confirm(nodes, {}, False, spared, witnesses)


def roll_call(registry: Remote) -> SweepResult:
    """Note which devices are there, and measure none."""
    with ExitStack() as stack:
        run = _Sweep(registry, load_panel("quick").model_copy(update={"name": "roll call"}), None, stack)
        nodes, silent = run.describe()
        return run.measure(nodes, silent, True, {d.device_id for node in nodes for d in node.devices})[0]


def sweep_links(registry: Remote, nodes: list[Node]) -> SweepResult:
    """Measure the network between these nodes and those without devices. No device is measured."""
    with ExitStack() as stack:
        return _Sweep(registry, load_panel("quick"), None, stack).measure_links_alone(nodes)


def _trouble(node: str, report: DeviceReport) -> Trouble | None:
    status, reason = report.status, report.reason or ""
    if status == "ok":
        if {m.shared for m in report.measurements if m.status == "ok"} != {True}:
            return None
        status, reason = "busy", DISTURBED
    elif status == "not_probed" and not report.measurements:
        return None
    return Trouble(node=node, device_id=report.device.device_id, status=status, reason=reason)


class _Sweep:
    def __init__(
        self,
        registry: Remote,
        panel: Panel,
        progress: OnProgress | None,
        stack: ExitStack,
        stop: threading.Event | None = None,
    ) -> None:
        self._stop = stop
        self._registry = registry
        self._panel = panel
        self._progress = progress
        self._end = time.monotonic() + panel.deadline_s
        self._ray_nodes = {id_: node for id_, node in live_nodes().items() if offers_devices(node)}
        self._crew = Crew()
        self._described: list[Node] = []
        self._unfinished: dict[Any, Order] = {}  # by the agent's answer
        stack.callback(self._release_leftovers)  # runs last, when the agents have been killed
        stack.callback(self._crew.close)

    def _release_leftovers(self) -> None:
        with suppress(ClusterError):
            ready_among(list(self._unfinished), _DYING_S)  # until it is dead, an agent may reserve more
            release_named(name for order in self._unfinished.values() for name in order.reservation_names)

    def measure_and_confirm(
        self,
        nodes: list[Node],
        silent: dict[str, PassportError],
        whole_cluster: bool,
        spared: Collection[str],
        witnesses: Collection[Node] = (),
    ) -> SweepResult:
        """Suspect devices are measured again at once, in a sweep of their own."""
        result, outcomes = self.measure(nodes, silent, whole_cluster, spared)
        probed = [
            r.device.device_id for p in result.passports for r in p.reports if r.status in ("ok", "wrong")
        ]
        suspects = {
            id_: outcomes[id_] for id_ in probed if id_ in outcomes and outcomes[id_].state == "suspect"
        }
        classes = {name for outcome in suspects.values() for name in outcome.classes}
        if classes := classes & {probe.kernel_class for probe in self._panel.probes}:
            update = {
                "name": "confirm",
                "probes": self._panel.only(classes).probes,
                "links": False,
                "soak_s": 0,
            }
            self._panel = self._panel.model_copy(update=update)
            self._end = time.monotonic() + self._panel.deadline_s
            again = [node for node in nodes if any(d.device_id in suspects for d in node.devices)]
            sound = {d.device_id for node in again for d in node.devices} - suspects.keys()
            outcomes = self.measure([*again, *witnesses], {}, False, sound)[1]
        seen = [r.device.device_id for passport in result.passports for r in passport.reports]
        return result.model_copy(update={"troubles": (*result.troubles, *troubles_of(outcomes, seen))})

    def measure(
        self,
        nodes: list[Node],
        silent: dict[str, PassportError],
        whole_cluster: bool,
        spared: Collection[str],
    ) -> tuple[SweepResult, dict[str, Outcome]]:
        self._passports: list[Passport] = []
        self._troubles: list[Trouble] = []
        self._answered: set[str] = set()
        self._so_far: dict[str, dict[str, DeviceReport]] = {}  # by Ray's node id, and device
        self._roll_call, ask = whole_cluster, self._registry.ask
        for node in nodes:
            self._crew.agent(node.ray_node_id)
        host, path = ask("location")
        self._sweep_id = ask("open", self._panel.name, whole_cluster, self._panel.own_classes()).sweep_id
        try:
            if not nodes:
                self._troubles.append(
                    Trouble(node=host, status="not_probed", reason="no node offers a CPU or GPU")
                )
            self._probe([node for node in nodes if node.ray_node_id not in silent], spared)
            for node in nodes:
                if node.ray_node_id in silent:
                    self._give_up(node, silent[node.ray_node_id])
            if self._panel.links:
                due = {n.ray_node_id for n in nodes if any(d.device_id not in spared for d in n.devices)}
                measured = [n for n in nodes if n.ray_node_id in due and n.ray_node_id in self._answered]
                others = [node for node in self._described if node.ray_node_id not in due]
                self._link(with_partners(measured, others, self._registry))
        except BaseException:
            with suppress(PassportError):  # the next sweep would publish it too
                ask("close", self._sweep_id, tuple(self._troubles), False)
            raise
        gone = scaled_down_nodes() if whole_cluster else []
        closed, outcomes = ask("close", self._sweep_id, tuple(self._troubles), True, gone)
        passports = tuple(self._passports)
        return SweepResult(**dict(closed), store_host=host, store_path=path, passports=passports), outcomes

    def measure_links_alone(self, nodes: list[Node]) -> SweepResult:
        ask = self._registry.ask
        greetings = {node.ray_node_id: self._crew.agent(node.ray_node_id).send("progress") for node in nodes}
        started = fetch_all(greetings, _DESCRIBE_S)[0]
        host, path = ask("location")
        self._sweep_id = ask("open", "links", False).sweep_id
        try:
            self._link([node for node in nodes if node.ray_node_id in started])
        finally:
            closed, _ = ask("close", self._sweep_id)
        return SweepResult(**dict(closed), store_host=host, store_path=path)

    def _link(self, nodes: list[Node]) -> None:
        """Measure the links. This follows the probes, which would take the cores that a fast link needs."""
        if nodes and (bare := deviceless.deviceless_nodes()):
            asked = {id_: self._crew.agent(id_).send("describe", node) for id_, node in bare.items()}
            limit_s = min(deviceless.DESCRIBE_S, max(self._end - time.monotonic(), 0) / 2)
            nodes = [*nodes, *deviceless.name_deviceless(fetch_all(asked, limit_s)[0].values(), nodes)]
        if links := measure_links(nodes, self._crew.agents, self._registry, self._end - time.monotonic()):
            self._registry.ask("add_links", self._sweep_id, links)

    def standing(self, nodes: list[Node], max_age_s: float) -> set[str]:
        """The devices whose stored passport is still valid and recent, so that they need no probe."""
        asked = {
            n.ray_node_id: self._crew.agent(n.ray_node_id).send("fingerprints", n, self._panel) for n in nodes
        }
        # Probing a node that gives no answer will tell what is wrong.
        prints = [each for own in fetch_all(asked, _DESCRIBE_S)[0].values() for each in own]
        stale = self._registry.ask("apply", "passports.stale_devices", prints, max_age_s)
        for node in nodes if self._progress else ():
            for device in node.devices:
                reason = stale.get(device.device_id)
                self._progress(device.device_id, 1, f"stale: {reason}" if reason else "its passport stands")  # type: ignore[misc]
        return {each.device.device_id for each in prints} - stale.keys()

    def describe(self, will_probe_all: bool = False) -> tuple[list[Node], dict[str, PassportError]]:
        """All nodes, and why some of them did not answer."""
        asked = {id_: self._crew.agent(id_).send("describe", node) for id_, node in self._ray_nodes.items()}
        for node in self._ray_nodes.values() if will_probe_all else ():
            self._crew.start_probers(node)
        nodes, silent = fetch_all(asked, min(_DESCRIBE_S, self._panel.deadline_s / 2))
        name = "{NodeManagerHostname} ({NodeManagerAddress}, Ray node {NodeID:.8})"
        strangers = [
            self._registry.ask("apply", "passports.last_description", id_)
            or Node(name=name.format(**self._ray_nodes[id_]), ray_node_id=id_, devices=())
            for id_ in silent
        ]
        strangers = [
            node.model_copy(update={"address": self._ray_nodes[id_]["NodeManagerAddress"]})
            for id_, node in zip(silent, strangers, strict=True)
        ]
        self._described = list(name_apart(nodes.values(), strangers))
        return [*self._described, *strangers], silent

    def _probe(self, nodes: list[Node], spared: Collection[str]) -> None:
        left_s = self._end - time.monotonic()
        limit_s, caller = max(left_s - _REPORTING_S, left_s / 2), (socket.gethostname(), os.getpid())
        if self._panel.soak_s:
            self._end += self._panel.soak_s + SOAK_SLACK_S
        running = {}
        for node in nodes:
            self._troubles += [
                Trouble(node=node.name, status="failed", reason=fault) for fault in node.faults
            ]
            ids = tuple(device.device_id for device in node.devices if device.device_id not in spared)
            hidden = tuple(hidden_gpus(self._registry, node, [device.device_id for device in node.devices]))
            probers = self._crew.take_probers(node.ray_node_id)
            order = Order(
                self._sweep_id, node, ids, self._panel, self._roll_call, limit_s, caller, hidden, probers
            )
            answer = self._crew.agent(node.ray_node_id).send("sweep", order, self._registry)
            running[answer], self._unfinished[answer] = node, order
        try:
            self._await(running, limit_s)
        except KeyboardInterrupt:
            if self._panel.soak_s:
                self._stop_soaks(running)
            raise

    def _stop_soaks(self, running: dict[Any, Node]) -> None:
        """End the soaks in good order, so that their samples are stored."""
        asked = {
            node.ray_node_id: self._crew.agent(node.ray_node_id).send("stop_soak")
            for node in running.values()
        }
        soaking = fetch_all(asked, ABANDON_S)[0]
        ready_among(
            [answer for answer, node in running.items() if soaking.get(node.ray_node_id)], _STOPPING_S
        )

    def _await(self, running: dict[Any, Node], limit_s: float) -> None:
        polls: dict[str, Any] = {}
        saves: dict[str, Any] = {}
        while running:
            done = ready_among(list(running), _STOP_POLL_S if self._stop else _POLL_S, count=1)
            if self._stop and self._stop.is_set():
                for node in running.values():
                    self._crew.agent(node.ray_node_id).send("abandon")
                ready_among(list(running), ABANDON_S)
                raise ClusterError("the sweep was stopped")
            if self._end - time.monotonic() < _REPORTING_S + _SAVING_SHARE * limit_s:
                for node, reports in self._poll(running.values(), saves, "so_far", self._sweep_id):
                    self._so_far[node.ray_node_id] = reports
            for answer in list(running) if time.monotonic() > self._end else ready_among(list(running)):
                node = running.pop(answer)
                try:
                    self._accept(fetch(answer, 0))
                    del self._unfinished[answer]
                    self._answered.add(node.ray_node_id)
                except StoreError:
                    raise
                except PassportError as error:
                    self._give_up(node, error)
            if self._progress and not done:
                for node, progress in self._poll(running.values(), polls, "progress"):
                    self._progress(node.name, *progress)

    def _poll(self, nodes: Iterable[Node], polls: dict[str, Any], *question: str) -> list[tuple[Node, Any]]:
        """Never waits, and keeps one question open for each node: a frozen one must not hold up the rest."""
        answers = []
        for node in nodes:
            try:
                if node.ray_node_id in polls:
                    answers.append((node, fetch(polls[node.ray_node_id], 0)))
            except ClusterError:
                continue
            polls[node.ray_node_id] = self._crew.agent(node.ray_node_id).send(*question)
        return answers

    def _accept(self, passport: Passport) -> None:
        self._passports.append(passport)
        troubles = [trouble for r in passport.reports if (trouble := _trouble(passport.node, r))]
        self._troubles += troubles
        if self._progress:
            self._progress(passport.node, 1, troubles[0].status if troubles else "done")

    def _give_up(self, node: Node, error: PassportError) -> None:
        """Store a passport for a node that did not finish, from what it had reported so far."""
        self._crew.dismiss(node.ray_node_id)
        status: Status = "timeout" if isinstance(error, NoAnswerError) else "failed"
        reason, present = str(error), True
        if isinstance(error, NoAnswerError):
            reason = "the node gave no answer before the deadline"
        elif isinstance(error, ActorLostError):
            present = _responds(node.ray_node_id)
            reason = "the sweep's process on the node died" if present else "the node died"
        saved = self._so_far.get(node.ray_node_id, {}) if isinstance(error, NoAnswerError) else {}
        if not node.devices:
            self._troubles.append(Trouble(node=node.name, status=status, reason=reason))
            return
        reports = (
            saved.get(device.device_id) or unmeasured(device, self._panel, status, reason, present=present)
            for device in node.devices
        )
        passport = node.passport(self._sweep_id, reports)
        self._registry.ask("push", passport)
        self._accept(passport)


def _responds(node_id: str) -> bool:
    """Whether the node runs a trivial task. Ray itself takes 15 s to mark a node dead."""
    options: dict[str, Any] = {"num_cpus": 0, "max_retries": 0, "scheduling_strategy": on_node(node_id)}
    require_connection()
    echo = ray.remote(**options)(lambda: True)
    try:
        return fetch(echo.remote(), 3)
    except ClusterError:
        return False
