"""What a Fleet does about news of its nodes."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from passport.cluster.fleet.lane_manager import OPEN_S, Slot, excused_pids
from passport.cluster.fleet.membership import FROZEN_S, Member
from passport.cluster.fleet.threads import Errands, log
from passport.cluster.nodes.demand import ClusterState
from passport.cluster.nodes.inspector import Pulse
from passport.cost import Profile
from passport.model.errors import ClusterError
from passport.placement import messages as m
from passport.placement.fit import UNUSABLE

if TYPE_CHECKING:
    from passport.cluster.fleet.dispatcher import Dispatcher

_WAITING_SHARE = 0.2  # of a core: a task that uses less is waiting for something
_DOUBT_S = 600  # between two doubts of one device
_SHUN_S = 3  # a GPU stays paused at least this long after an outsider was seen


class Upkeep:
    def __init__(
        self, dispatcher: "Dispatcher", tell: Callable[[m.Event], None], janitor: Errands, share_gpus: bool
    ) -> None:
        self._dispatcher = dispatcher
        self._keeper = dispatcher.keeper
        self._keeper.on_unusable = self._unusable
        self._tell = tell
        self._janitor = janitor
        self._share_gpus = share_gpus
        # Of live devices. Replaced, never changed, so that any thread may read it.
        self.profiles: dict[str, Profile] = {}
        self.lost_nodes: set[str] = set()
        self.connected = True
        self._occupied: dict[str, float] = {}  # GPU -> when an outsider was last seen on it
        self._free: dict[str, dict[str, float]] = {}  # by node
        self._cpu_s: dict[Slot, tuple[float, float, object]] = {}  # when, how much, and for which flight
        self._waiting: set[Slot] = set()
        self._doubted: set[str] = set()  # and not yet probed
        self._doubted_at: dict[str, float] = {}
        self._stopped_at: dict[int, float] = {}

    def node_up(self, member: Member, profiles: list[Profile]) -> None:
        assert member.node
        node_id = member.node.ray_node_id
        if self._dispatcher.roster.members.get(node_id) is not member:
            return
        self.lost_nodes.discard(node_id)
        self._keeper.excused[node_id] = excused_pids(member.ray_node)
        for profile in profiles:
            self._keeper.add(member.node, profile.device_id, profile.device_kind, profile.cores)
            self._bring_up(profile)
            if profile.device_kind == "cpu" and profile.state not in UNUSABLE:
                # So that a first task's choice of node does not hang on which one happens to be warm.
                self._keeper.prewarm((profile.device_id, 0))
        self.profiles = self.profiles | {profile.device_id: profile for profile in profiles}

    def reprofiled(self, profiles: list[Profile]) -> None:
        pools, changed = self._dispatcher.planner.pools.by_id, {}
        for profile in profiles:
            old = self.profiles.get(profile.device_id)
            if old and (old.state, old.measured_at) != (profile.state, profile.measured_at):
                changed[profile.device_id] = profile
                if profile.state != old.state and profile.state in ("degraded", *UNUSABLE):
                    log.warning("%s is %s", profile.device_id, profile.state)
                # A new profile wipes the pace that its tasks showed, which mere suspicion does not replace.
                only_doubted = profile.state == "suspect" and old.measured_at == profile.measured_at
                if not pools[profile.device_id].down and not only_doubted:
                    self._bring_up(profile)
        self.profiles = self.profiles | changed if changed else self.profiles

    def _doubt(self, now: float) -> None:
        """Tell the registry of devices on which tasks keep running long, and have them probed once idle."""
        planner = self._dispatcher.planner
        for index in planner.estimator.laggards():
            device_id, ratio = (
                planner.pools.all[index].profile.device_id,
                math.exp(planner.estimator.pace[index]),
            )
            if now >= self._doubted_at.get(device_id, -math.inf) + _DOUBT_S:
                self._doubted_at[device_id] = now
                self._doubted.add(device_id)
                self._dispatcher.doubt(device_id, f"tasks ran {ratio:.2g}× slower there than they did before")
        for device_id in [id_ for id_ in self._doubted if not planner.pools.by_id[id_].held]:
            self._doubted.remove(device_id)
            self._dispatcher.roster.to_confirm.append(planner.pools.by_id[device_id].profile)

    def _bring_up(self, profile: Profile) -> None:
        self._occupied.pop(profile.device_id, None)
        self._dispatcher.neighbours.forget(profile.device_id)
        self._tell(m.DeviceUp(profile, profile.cores, OPEN_S[profile.device_kind]))

    def node_down(self, member: Member, reason: str, for_good: bool) -> None:
        node_id = member.ray_node["NodeID"]
        devices = {id_ for id_, profile in self.profiles.items() if profile.ray_node_id == node_id}
        if devices and node_id not in self.lost_nodes and member.node:
            log.warning("%s gets no more work: %s", member.node.name, reason)
        self.lost_nodes.add(node_id)
        for device_id in devices:
            self._occupied.pop(device_id, None)
            self._tell(m.DeviceDown(device_id, reason, for_good))
        for slot in self._slots(node_id):
            self._dispatcher.flights.crash(slot, reason)
        if for_good:
            self.profiles = {id_: profile for id_, profile in self.profiles.items() if id_ not in devices}
        if not member.frozen:
            self._janitor.add(member.scout.kill)
        self._dispatcher.flights.retry(node_id)

    def _slots(self, node_id: str) -> list[Slot]:
        return self._keeper.by_node.get(node_id, [])

    def pulse(self, member: Member, pulse: Pulse) -> None:
        node_id, now = member.ray_node["NodeID"], time.monotonic()
        self._dispatcher.flights.retry(node_id)
        busy = {
            s.process.pid: s
            for s in self._slots(node_id)
            if s.process and s.process.pid and s.process.flights
        }
        self._waiting.difference_update(self._slots(node_id))
        for pid, slot in busy.items():
            assert slot.process
            flight = slot.process.flights[0].run
            then, used_s, same = self._cpu_s.pop(slot, (now, 0.0, None))
            if pid in pulse.cpu_s:
                self._cpu_s[slot] = now, pulse.cpu_s[pid], id(flight)
                if same == id(flight) and pulse.cpu_s[pid] - used_s < _WAITING_SHARE * (now - then):
                    self._waiting.add(slot)
            if pid not in pulse.stopped:
                self._stopped_at.pop(pid, None)
            elif now - self._stopped_at.setdefault(pid, now) > FROZEN_S:
                self._dispatcher.flights.crash(slot, "its lane's process was stopped")
        member.busy_pids = list(busy)
        member.gpu_lanes = {} if self._share_gpus else self._gpus_to_watch(member)

    def _gpus_to_watch(self, member: Member) -> dict[str, int | None]:
        """A process on a GPU is an outsider only if we hold that GPU, or Ray has given out none there."""
        node_id = member.ray_node["NodeID"]
        all_free = self._free.get(node_id, {}).get("GPU", 0) >= member.ray_node["Resources"].get("GPU", 0)
        return {
            slot.id[0]: slot.process.pid if slot.process else None
            for slot in self._slots(node_id)
            if slot.kind == "gpu"
            and (
                slot.process.pid
                if slot.process
                else slot.id[0] in self._occupied or (all_free and not slot.wanted)
            )
        }

    def strangers(self, member: Member, lanes: dict[str, int | None], found: dict[str, bool]) -> None:
        current = self._gpus_to_watch(member)
        for device_id, occupied in found.items():
            if current.get(device_id, 0) != lanes[device_id] or member.ray_node["NodeID"] in self.lost_nodes:
                continue  # the lane came or went meanwhile
            if occupied and time.monotonic() - self._keeper.slots[device_id, 0].since > _SHUN_S:
                self._unusable(device_id, "in use outside Ray (share_gpus=True would allow that)", False)
            elif not occupied and time.monotonic() - self._occupied.get(device_id, float("inf")) > _SHUN_S:
                self._bring_up(self.profiles[device_id])

    def _unusable(self, device_id: str, reason: str, for_good: bool) -> None:
        if device_id not in self.profiles:
            return
        if device_id not in self._occupied:
            log.warning("%s gets no work: %s", device_id, reason)
            self._tell(m.DeviceDown(device_id, reason, for_good))
        if not for_good:
            self._occupied[device_id] = time.monotonic()

    def cluster_state(self, state: ClusterState) -> None:
        dispatcher, now = self._dispatcher, time.monotonic()
        self._free = state.available
        self._doubt(now)
        totals = {id_: member.ray_node["Resources"] for id_, member in dispatcher.roster.members.items()}
        dispatcher.neighbours.review(state, totals, self._waiting, now)
        joining = any(not member.joined for member in dispatcher.roster.members.values())
        dispatcher.neighbours.wish(
            now, not joining and dispatcher.planner.pools.cpu_lanes < dispatcher.planner.max_cpus
        )

    def shunned_nodes(self) -> list[str]:
        """Where Ray must not run a task for us. It chooses the device, so a bad one rules out its node."""
        roster = self._dispatcher.roster
        return [
            node_id
            for node_id, member in roster.members.items()
            for node in [member.node]
            if node
            and any(
                roster.excludes(node, d.device_id)
                or getattr(self.profiles.get(d.device_id), "state", "") in UNUSABLE
                for d in node.devices
            )
        ]

    def disconnected(self, reason: str) -> None:
        self.connected = False
        self._dispatcher.abort(ClusterError(reason))
