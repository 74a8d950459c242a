"""Which nodes a Fleet has, kept up to date by a thread of its own: who joins, who leaves, who is frozen."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray

from passport.cluster.fleet.lane_manager import excused_pids
from passport.cluster.fleet.threads import Post, log
from passport.cluster.nodes.demand import ClusterState
from passport.cluster.nodes.describe import offers_devices
from passport.cluster.nodes.inspector import Inspector, Pulse
from passport.cluster.nodes.profiles import live_profiles, load_profiles
from passport.cluster.probing.sweep import probe_nodes
from passport.cluster.runtime.connect import connection, live_nodes
from passport.cluster.runtime.remote import NoAnswerError, Remote, fetch
from passport.cost import Profile
from passport.model.errors import PassportError
from passport.model.nodes import SUFFIX_MARK, Node, name_apart

FROZEN_S = 10
_BEAT_S = 0.5
_VERDICTS_S = 1.5
_START_S = 30
_RETRY_S = 10


@dataclass(eq=False)
class Member:
    ray_node: dict[str, Any]
    scout: Remote
    asked: Any  # the scout's open call
    asked_at: float = field(default_factory=time.monotonic)
    misses: int = 0
    node: Node | None = None  # None until it has described itself
    has_cupy: bool = False
    joined: bool = False  # its devices were handed to the dispatcher
    frozen: bool = False
    # Set by the dispatcher, for the next pulse.
    busy_pids: Collection[int] = ()
    gpu_lanes: dict[str, int | None] = field(default_factory=dict)
    gpu_asked: tuple[Any, dict[str, int | None]] | None = None


class Listener(Protocol):
    def node_up(self, member: Member, profiles: list[Profile]) -> None: ...
    def reprofiled(self, profiles: list[Profile]) -> None: ...
    def node_down(self, member: Member, reason: str, for_good: bool) -> None: ...
    def pulse(self, member: Member, pulse: Pulse) -> None: ...
    def strangers(self, member: Member, lanes: dict[str, int | None], found: dict[str, bool]) -> None: ...
    def cluster_state(self, state: ClusterState) -> None: ...
    def disconnected(self, reason: str) -> None: ...


def _probing_state(profile: Profile | None) -> str:
    """One that left and is back counts as missing. One that was retired while it was there stays so."""
    return "missing" if profile is None or profile.state != profile.live_state else profile.state


class Roster:
    def __init__(self, registry: Remote, post: Post, listener: Listener, exclude: Collection[str]) -> None:
        self._registry = registry
        self._post = post
        self._listener = listener
        self._exclude = set(exclude)
        self.members: dict[str, Member] = {}  # replaced, never changed, so that any thread may read it
        self._retry_at: dict[str, float] = {}
        self._lapsed: dict[str, Member] = {}  # they lost their scout, but Ray still counts them alive
        self._probing: threading.Thread | None = None
        self._state_asked: Any = None
        self._version: Any = None
        self._version_asked: Any = None
        self._version_at = 0.0
        self.to_confirm: deque[Profile] = deque()  # suspects that the Fleet is not using just now
        self._stop = threading.Event()
        self._connection = connection()
        self._thread = threading.Thread(target=self._watch, name="passport-roster", daemon=True)

    def gather(self) -> list[Node]:
        """Meet the nodes that are there now."""
        self._follow_ray()
        if asked := [member.asked for member in self.members.values()]:
            ray.wait(asked, num_returns=len(asked), timeout=_START_S)
        self._listen()
        return [member.node for member in self.members.values() if member.node]

    def start(self) -> None:
        """Returns once there is a device to work on, which on a first run takes a sweep."""
        self._admit(wait=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def excludes(self, node: Node, device_id: str | None = None) -> bool:
        return bool(
            self._exclude & {device_id, node.name, node.name.partition(SUFFIX_MARK)[0], node.ray_node_id}
        )

    def _watch(self) -> None:
        while not self._stop.wait(_BEAT_S):
            # Any call to Ray would now start a new cluster.
            if connection() != self._connection:
                self._post(self._listener.disconnected, "Ray was shut down under the Fleet")
                return
            try:
                self._listen()
                self._follow_ray()
                self._admit(wait=False)
                self._read_state()
                self._read_verdicts()
                self._confirm()
            except Exception as error:
                if not self._stop.is_set():
                    log.warning("cannot follow the cluster: %s", error)
                    self._stop.wait(_RETRY_S)

    def _follow_ray(self) -> None:
        alive = {id_: node for id_, node in live_nodes().items() if offers_devices(node)}
        for id_ in self.members.keys() - alive.keys():
            self._drop(id_, "its node left the cluster", for_good=True)
        for id_ in [id_ for id_ in self._lapsed if id_ not in alive]:
            self._post(self._listener.node_down, self._lapsed.pop(id_), "its node left the cluster", True)
        for id_ in alive.keys() - self.members.keys():
            if time.monotonic() >= self._retry_at.get(id_, 0):
                scout = Remote(Inspector, where=id_, max_concurrency=4)
                self.members = self.members | {
                    id_: Member(alive[id_], scout, scout.send("describe", alive[id_]))
                }

    def _drop(self, id_: str, reason: str, for_good: bool) -> None:
        member = self.members[id_]
        self.members = {key: other for key, other in self.members.items() if key != id_}
        if member.node:
            self._post(self._listener.node_down, member, reason, for_good)
            if not for_good:
                self._lapsed[id_] = member

    def _listen(self) -> None:
        asked = [member.asked for member in self.members.values()]
        ready = set(ray.wait(asked, num_returns=len(asked), timeout=0)[0]) if asked else set()
        described = {}
        for id_, member in self.members.items():
            if member.asked not in ready:
                # Counting misses too keeps a pause of this process from looking like everyone else's.
                member.misses += 1
                silent = time.monotonic() - member.asked_at > FROZEN_S and member.misses > 5
                if silent and member.joined and not member.frozen:
                    member.frozen = True
                    self._post(
                        self._listener.node_down, member, f"its node gave no answer for {FROZEN_S} s", False
                    )
                continue
            try:
                answer = fetch(member.asked)
            except PassportError as error:
                if not member.node and id_ not in self._retry_at:
                    log.warning(
                        "node %s (%s) cannot be used: %s",
                        member.ray_node["NodeManagerHostname"],
                        id_[:8],
                        error,
                    )
                self._retry_at[id_] = time.monotonic() + (1 if member.node else _RETRY_S)
                self._drop(id_, "its node stopped answering", for_good=False)
                continue
            if member.node is None:
                described[id_], member.has_cupy = answer
            else:
                member.joined, member.frozen = member.joined and not member.frozen, False
                self._post(self._listener.pulse, member, answer)
                self._ask_about_gpus(member)
            member.asked = member.scout.send("pulse", member.busy_pids)
            member.asked_at, member.misses = time.monotonic(), 0
        named = [member.node for member in self.members.values() if member.node]
        for node in name_apart(described.values(), named):
            self.members[node.ray_node_id].node = node

    def _ask_about_gpus(self, member: Member) -> None:
        """Apart from the pulse, so that a hung driver does not pass for a frozen node."""
        if member.gpu_asked:
            try:
                self._post(
                    self._listener.strangers, member, member.gpu_asked[1], fetch(member.gpu_asked[0], 0)
                )
            except NoAnswerError:
                return
            except PassportError:
                pass
        lanes = member.gpu_lanes
        member.gpu_asked = (
            (member.scout.send("strangers", lanes, excused_pids(member.ray_node)), lanes) if lanes else None
        )

    def _read_state(self) -> None:
        self._state_asked = self._state_asked or self._registry.send("cluster_state")
        if ray.wait([self._state_asked], timeout=_BEAT_S / 2)[0]:
            asked, self._state_asked = self._state_asked, None
            self._post(self._listener.cluster_state, fetch(asked))

    def _read_verdicts(self) -> None:
        """New passports and verdicts, whoever stored them."""
        if self._version_asked is None:
            if time.monotonic() > self._version_at + _VERDICTS_S:
                self._version_asked = self._registry.send("read", "version", [])
        elif ray.wait([self._version_asked], timeout=0)[0]:
            asked, self._version_asked, self._version_at = self._version_asked, None, time.monotonic()
            if (version := fetch(asked)) != self._version:
                stored, self._version = load_profiles(self._registry), version
                joined = (member for member in self.members.values() if member.joined)
                self._post(self._listener.reprofiled, [p for m in joined for p in self._profiles(m, stored)])

    def _confirm(self) -> None:
        if self.to_confirm and not (self._probing and self._probing.is_alive()):
            suspect = self.to_confirm.popleft()
            if (member := self.members.get(suspect.ray_node_id)) and member.node:
                others = [d.device_id for d in member.node.devices if d.device_id != suspect.device_id]
                self._in_background(self._probe_again, member.node, others)

    def _probe_again(self, node: Node, spared: list[str]) -> None:
        with contextlib.suppress(Exception):  # it then stays suspect until a sweep reaches it
            probe_nodes(self._registry, [node], spared)

    def _in_background(self, probe: Any, *arguments: Any) -> None:
        self._probing = threading.Thread(target=probe, args=arguments, name="passport-probe", daemon=True)
        self._probing.start()

    def _admit(self, wait: bool) -> None:
        if self._probing and self._probing.is_alive():
            return
        new = [member for member in self.members.values() if member.node and not member.joined]
        if not new:
            return
        self._version = self._version or self._registry.ask("read", "version", [])
        profiles = load_profiles(self._registry)
        unknown = [member for member in new if member.node and self._lacks_passport(member.node, profiles)]
        for member in new:
            if member not in unknown:
                self._join(member, profiles)
        if unknown and wait and len(unknown) == len(new):
            self._probe(unknown, profiles)
        elif unknown:
            self._in_background(self._probe, unknown, profiles)

    def _lacks_passport(self, node: Node, profiles: dict[str, Profile]) -> bool:
        states = (
            _probing_state(profiles.get(device.device_id))
            for device in node.devices
            if not self.excludes(node, device.device_id)
        )
        member = self.members[node.ray_node_id]
        # A GPU that cannot be probed must not cost every Fleet a sweep.
        wanted = {"missing"} | ({"unmeasured"} if member.has_cupy or not node.gpu_tokens else set())
        return bool(wanted.intersection(states))

    def _probe(self, members: list[Member], stored: dict[str, Profile]) -> None:
        nodes = [member.node for member in members if member.node]
        log.info("running a quick sweep of %s", ", ".join(node.name for node in nodes))
        try:
            spared = [d.device_id for node in nodes for d in node.devices if self.excludes(node, d.device_id)]
            for trouble in probe_nodes(self._registry, nodes, spared).troubles:
                log.warning("while probing new nodes, %s", trouble)
            profiles = load_profiles(self._registry)
        except Exception as error:
            if self._stop.is_set():
                return
            if threading.current_thread() is not self._probing:
                raise
            log.warning("new nodes are used without new passports: %s", error)
            profiles = stored
        for member in members:
            self._join(member, profiles)

    def _profiles(self, member: Member, stored: dict[str, Profile]) -> list[Profile]:
        assert member.node
        node = member.node
        profiles = [p for p in live_profiles(node, stored) if not self.excludes(node, p.device_id)]
        for profile in profiles:
            profile.has_cupy = member.has_cupy
            if profile.device_kind == "cpu":
                profile.memory_bytes = member.ray_node["Resources"].get("memory", profile.memory_bytes)
        return profiles

    def _join(self, member: Member, stored: dict[str, Profile]) -> None:
        profiles, member.joined = self._profiles(member, stored), True
        self._lapsed.pop(member.ray_node["NodeID"], None)
        self._post(self._listener.node_up, member, profiles)
