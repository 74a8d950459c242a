"""Which nodes a Fleet has: who joins, who leaves, who is frozen. A thread of its own keeps track of that."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from passport.cluster.fleet.admission import Admission, Described
from passport.cluster.fleet.idle_probing import IdleProbing
from passport.cluster.fleet.inspectors import Inspectors
from passport.cluster.fleet.threads import Post, log, when_ready
from passport.cluster.nodes import deviceless
from passport.cluster.nodes.demand import ClusterState
from passport.cluster.nodes.describe import offers_devices
from passport.cluster.nodes.inspector import Pulse, Strangers, ask_nodes
from passport.cluster.nodes.profiles import load_links, load_profiles
from passport.cluster.runtime.connect import live_nodes
from passport.cluster.runtime.ray_internals import connection
from passport.cluster.runtime.remote import NoAnswerError, Remote, fetch, ready_among
from passport.cost import Profile
from passport.cost.link_speeds import Measured
from passport.model.errors import PassportError
from passport.model.nodes import Node, name_apart

FROZEN_S = 10
_BEAT_S = 0.5
_VERDICTS_S = 1.5
_START_S = 30
_RETRY_S = 10
GpuLanes = Mapping[str, int | None]  # the process of each GPU's lane


class Watch(NamedTuple):
    """What the dispatcher wants to know of a node."""

    busy_pids: tuple[int, ...] = ()
    gpus: GpuLanes = {}  # to be checked for outsiders
    side_lanes: Mapping[str, int] = {}  # by GPU


class Census(NamedTuple):
    nodes: int = 0
    joining: bool = False
    answering: frozenset[str] = frozenset()
    with_exclusions: frozenset[str] = frozenset()


class Listener(Protocol):
    """Its methods are posted to the dispatcher."""

    def node_up(self, described: Described, profiles: list[Profile]) -> None: ...
    def reprofiled(self, profiles: list[Profile]) -> None: ...
    def links_measured(self, links: list[Measured]) -> None: ...
    def node_down(self, node: Node, reason: str, for_good: bool) -> None: ...
    def pulse(self, node_id: str, pulse: Pulse) -> None: ...
    def strangers(self, node_id: str, lanes: GpuLanes, found: Strangers) -> None: ...
    def relayed(self, messages: Any) -> None: ...
    def cluster_state(self, state: ClusterState) -> None: ...
    def disconnected(self, reason: str) -> None: ...


@dataclass(eq=False)
class _Member:
    ray_node: dict[str, Any]
    inspector: Remote  # the one that was last asked
    asked: Any  # its open call; None while the node is not watched
    due_at: float = 0.0
    misses: int = 0
    described: Described | None = None
    probed: bool = False
    joined: bool = False  # its devices were handed to the dispatcher
    frozen: bool = False
    gpus_asked: tuple[Any, GpuLanes] | None = None
    relay_asked: Any = None


class Membership:
    def __init__(
        self,
        registry: Remote,
        inspectors: Inspectors,
        post: Post,
        exclude: Collection[str],
        each_beat: Callable[[], None],
    ) -> None:
        self._registry = registry
        self._inspectors = inspectors
        self._post = post
        self._each_beat = each_beat
        self._stop = threading.Event()
        self._admission = Admission(registry, exclude, self._stop)
        self.probing = IdleProbing(self._admission)
        self._members: dict[str, _Member] = {}
        self._retry_at: dict[str, float] = {}
        self._lapsed: dict[str, Node] = {}  # they lost their inspector, but Ray still counts them alive
        self._state_asked: Any = None
        self._version: Any = None
        self._version_asked: Any = None
        self._version_at = 0.0
        self._links: list[Measured] = []
        self._deviceless: dict[str, Node | None] = {}  # None: it would not describe itself
        self._connection = connection()
        self._thread = threading.Thread(target=self._run, name="passport-membership", daemon=True)
        # These two are replaced, never changed. The dispatcher writes the first, and this thread the second.
        self.watches: Mapping[str, Watch] = {}
        self.census = Census()

    def gather(self, listener: Listener) -> list[Node]:
        """Meet the nodes that are there now."""
        self._listener = listener
        self._follow_ray()
        ready_among([member.asked for member in self._members.values()], _START_S)
        self._listen()
        return [member.described.node for member in self._members.values() if member.described]

    def start(self) -> None:
        """Returns once there is a device to work on. That takes a sweep only if all nodes have failed one."""
        self._admit(wait=True)
        self._count()
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self.probing.stop()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()
        if self._admission.thread:
            self._admission.thread.join()

    def _run(self) -> None:
        while not self._stop.wait(_BEAT_S):
            if connection() != self._connection:
                self.stop()
                self._post(self._listener.disconnected, "Ray was shut down under the Fleet")
                return
            try:
                self._read_state()
                self._listen()
                self._follow_ray()
                self.probing.probe_idle(self._members, time.monotonic())
                self._admit(wait=False)
                self._count()
                self._inspectors.end_unused()
                self._read_verdicts()
                self._each_beat()
            except Exception as error:
                if not self._stop.is_set() and connection() == self._connection:
                    log.warning("cannot follow the cluster: %s", error)
                    self._stop.wait(_RETRY_S)

    def _count(self) -> None:
        members = self._members.items()
        self.census = Census(
            len(members),
            any(not member.joined for _, member in members),
            frozenset(id_ for id_, member in members if member.described and not member.frozen),
            frozenset(
                id_ for id_, m in members if m.described and self._admission.excluded(m.described.node)
            ),
        )

    def _follow_ray(self) -> None:
        alive = {id_: node for id_, node in live_nodes().items() if offers_devices(node)}
        for id_ in self._members.keys() - alive.keys():
            self._drop(id_)
        for id_ in self._lapsed.keys() - alive.keys():
            self._post(self._listener.node_down, self._lapsed.pop(id_), "its node left the cluster", True)
        self._retry_at = {id_: at for id_, at in self._retry_at.items() if id_ in alive}
        for id_ in alive.keys() - self._members.keys():
            if time.monotonic() >= self._retry_at.get(id_, 0):
                inspector = self._inspectors.get(id_)
                self._members[id_] = _Member(alive[id_], inspector, inspector.send("describe", alive[id_]))

    def _drop(self, id_: str) -> None:
        self._inspectors.end(id_)
        if described := self._members.pop(id_).described:
            self._lapsed[id_] = described.node

    def _listen(self) -> None:
        ready = set(ready_among([m.asked for m in self._members.values() if m.asked is not None]))
        answers = {}
        for id_, member in list(self._members.items()):
            if member.asked is not None and member.asked not in ready:
                self._inspectors.get(id_)
                self._note_silence(member)
                continue
            try:
                answer = None if member.asked is None else fetch(member.asked)
            except PassportError as error:
                self._lose_inspector(id_, member, error)
                continue
            if member.described is None:
                answers[id_] = answer
            elif answer is not None:
                member.joined, member.frozen = member.joined and not member.frozen, False
                self._post(self._listener.pulse, id_, answer)
            self._ask(id_, member)
        named = [member.described.node for member in self._members.values() if member.described]
        for node in name_apart((answer[0] for answer in answers.values() if answer), named):
            member, answer = self._members[node.ray_node_id], answers[node.ray_node_id]
            excused = (os.getpid(),) * (member.ray_node["NodeManagerHostname"] == socket.gethostname())
            member.described = Described(
                node, member.ray_node["Resources"], bool(answer and answer[1]), excused
            )

    def _note_silence(self, member: _Member) -> None:
        # Missed beats count as well as time. Else a pause of this process would make every node seem frozen.
        member.misses += 1
        silent = time.monotonic() > member.due_at and member.misses > 5
        if silent and member.described and member.joined and not member.frozen:
            member.frozen, reason = True, f"its node gave no answer for {FROZEN_S} s"
            self._post(self._listener.node_down, member.described.node, reason, False)

    def _lose_inspector(self, id_: str, member: _Member, error: PassportError) -> None:
        if member.described:
            self._post(self._listener.node_down, member.described.node, "its node stopped answering", False)
        elif id_ not in self._retry_at:
            log.warning(
                "node %s (%s) cannot be used: %s", member.ray_node["NodeManagerHostname"], id_[:8], error
            )
        self._retry_at[id_] = time.monotonic() + (1 if member.described else _RETRY_S)
        self._drop(id_)

    def _ask(self, id_: str, member: _Member) -> None:
        watch = self.watches.get(id_, None if member.joined else Watch())
        if watch is None:
            member.asked = None
            return
        inspector, patience_s = self._inspectors.get(id_), FROZEN_S
        if inspector is not member.inspector:
            member.inspector, member.gpus_asked, member.relay_asked = inspector, None, None
            patience_s *= 2  # it has yet to start
        member.asked = inspector.send("pulse", watch.busy_pids)
        member.due_at, member.misses = time.monotonic() + patience_s, 0
        if member.relay_asked is None or ready_among([member.relay_asked]):
            member.relay_asked = inspector.send("relayed")
            when_ready(member.relay_asked, self._post, self._listener.relayed)
        self._ask_about_gpus(id_, member, watch)

    def _ask_about_gpus(self, id_: str, member: _Member, watch: Watch) -> None:
        """Apart from the pulse, so that a hung driver does not pass for a frozen node."""
        if member.gpus_asked:
            try:
                self._post(
                    self._listener.strangers, id_, member.gpus_asked[1], fetch(member.gpus_asked[0], 0)
                )
            except NoAnswerError:
                return
            except PassportError:
                pass
        member.gpus_asked = None
        if watch.gpus and member.described:
            asked = member.inspector.send("strangers", watch.gpus, member.described.excused, watch.side_lanes)
            member.gpus_asked = asked, watch.gpus

    def _read_state(self) -> None:
        self._state_asked = self._state_asked or self._registry.send("cluster_state")
        if ready_among([self._state_asked], _BEAT_S / 2):
            asked, self._state_asked = self._state_asked, None
            self._post(self._listener.cluster_state, fetch(asked))

    def _read_verdicts(self) -> None:
        """New passports and verdicts, whoever stored them."""
        if self._version_asked is None:
            if time.monotonic() > self._version_at + _VERDICTS_S:
                self._version_asked = self._registry.send("read", "version", [])
        elif ready_among([self._version_asked]):
            asked, self._version_asked, self._version_at = self._version_asked, None, time.monotonic()
            if (version := fetch(asked)) != self._version:
                stored, self._version = load_profiles(self._registry), version
                joined = (m.described for m in self._members.values() if m.joined and m.described)
                profiles = [p for described in joined for p in self._admission.profiles(described, stored)]
                self._post(self._listener.reprofiled, profiles)
                self._read_links()

    def _read_links(self) -> None:
        """The store knows nodes by name, and the planner by Ray's id."""
        nodes = [m.described.node for m in self._members.values() if m.described]
        bare = deviceless.deviceless_nodes()
        if len(nodes) + len(bare) < 2:
            return
        stored = load_links(self._registry)
        if stored and bare:
            new = {id_: (node,) for id_, node in bare.items() if id_ not in self._deviceless}
            answers = ask_nodes("describe", new, deviceless.DESCRIBE_S)[0] if new else {}
            self._deviceless |= dict.fromkeys(new) | {id_: node for id_, (node, _) in answers.items()}
            nodes += deviceless.name_deviceless(filter(None, map(self._deviceless.get, bare)), nodes)
        ids = {node.name: node.ray_node_id for node in nodes}
        links = [(ids.get(a, a), ids.get(b, b), speed, latency_s) for a, b, speed, latency_s in stored]
        if links != self._links:
            self._links = links
            self._post(self._listener.links_measured, links)

    def _admit(self, wait: bool) -> None:
        new = {m: m.described for m in self._members.values() if m.described and not m.joined}
        admission = self._admission
        if not new or (admission.is_probing and all(member.probed for member in new)):
            return
        self._version = self._version or self._registry.ask("read", "version", [])
        stored = load_profiles(self._registry)
        doubted = {m: d.node for m, d in new.items() if admission.is_in_doubt(d, stored)}
        if not admission.is_probing:
            doubted = {member: node for member, node in doubted.items() if not member.probed}
            for member in doubted:
                member.probed = True
            if wait and len(doubted) == len(new):
                admission.probe(list(doubted.values()))
                stored, doubted = load_profiles(self._registry), {}
            elif doubted:
                admission.begin(list(doubted.values()))
        self._read_links()
        for member, described in new.items():
            if member not in doubted:
                if not member.probed and admission.lacks_passport(described, stored):
                    self.probing.add(described.node, [d.device_id for d in described.node.devices])
                member.joined = member.probed = True
                self._lapsed.pop(described.node.ray_node_id, None)
                self._post(self._listener.node_up, described, admission.profiles(described, stored))
