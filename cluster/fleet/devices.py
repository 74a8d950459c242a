"""Which devices get work: what a Fleet does about nodes that come and go, verdicts, and outsiders on GPUs."""

import math
import time
from collections.abc import Callable, Mapping

from passport.cluster.fleet.admission import Described
from passport.cluster.fleet.lane_manager import OPEN_S, LaneManager, Site
from passport.cluster.fleet.membership import GpuLanes
from passport.cluster.fleet.threads import log
from passport.cost import Profile
from passport.kernels.driver import is_hang
from passport.placement import messages as m
from passport.placement.fit import UNUSABLE
from passport.placement.view import PlannerView

_DOUBT_S = 600  # between two doubts of one device
_SHUN_S = 3  # a GPU stays paused at least this long after an outsider was seen
_PROBING_S = 60


class Devices:
    def __init__(
        self,
        lanes: LaneManager,
        view: PlannerView,
        tell: Callable[[m.Event], None],
        on_reset: Callable[[str], None],
    ) -> None:
        """`on_reset` is called with a device that comes up or goes down, which resets its capacity."""
        self._lanes = lanes
        self._view = view
        self._tell = tell
        self._on_reset = on_reset
        self.profiles: Mapping[str, Profile] = {}  # replaced, never changed, so that any thread may read it
        self.nodes: dict[str, Described] = {}
        self._down: set[str] = set()  # nodes that are silent
        self._draining: set[str] = set()
        self._occupied: dict[str, float] = {}  # GPU -> when an outsider was last seen on it
        self._broken: dict[str, str] = {}  # devices whose lanes do not start, and why
        self._hung: set[str] = set()  # GPUs whose hang is not yet on record
        self._doubted: set[str] = set()  # devices that seem slow, and are not yet queued for probing
        self._doubted_at: dict[str, float] = {}

    def _on_node(self, node_id: str) -> list[str]:
        return [id_ for id_, profile in self.profiles.items() if profile.ray_node_id == node_id]

    def add_node(self, described: Described, site: Site, profiles: list[Profile]) -> None:
        node_id = described.node.ray_node_id
        self.nodes[node_id] = described
        self._down.discard(node_id)
        self.profiles = {**self.profiles, **{profile.device_id: profile for profile in profiles}}
        for profile in profiles:
            self._lanes.add(site, profile.device_id, profile.device_kind, profile.cores)
            self._bring_up(profile)
            if (
                profile.device_kind == "cpu"
                and profile.state not in UNUSABLE
                and node_id not in self._draining
            ):
                # So that a first task's choice of node does not hang on which one happens to be warm.
                self._lanes.prewarm((profile.device_id, 0))

    def _bring_up(self, profile: Profile) -> None:
        self._forget(profile.device_id)
        self._tell(m.DeviceUp(profile, profile.cores, OPEN_S[profile.device_kind]))
        if profile.ray_node_id in self._draining:
            self._tell(m.DeviceDown(profile.device_id, "its node is draining", False))

    def _forget(self, device_id: str) -> None:
        self._occupied.pop(device_id, None)
        self._broken.pop(device_id, None)
        self._hung.discard(device_id)
        self._on_reset(device_id)

    def take_down(self, node_id: str, reason: str, for_good: bool) -> None:
        devices = self._on_node(node_id)
        if devices and node_id not in self._down | self._draining:
            in_use = any(lane.process for lane in self._lanes.on_node(node_id))
            # An idle node that the autoscaler removes is no cause for alarm.
            say = log.info if for_good and not in_use else log.warning
            say("%s gets no more work: %s", self.nodes[node_id].node.name, reason)
        self._down.add(node_id)
        for device_id in devices:
            self._forget(device_id)
            self._tell(m.DeviceDown(device_id, reason, for_good, departed=for_good))
        if for_good:
            self.profiles = {id_: profile for id_, profile in self.profiles.items() if id_ not in devices}
            self._doubted_at = {id_: at for id_, at in self._doubted_at.items() if id_ not in devices}
            self.nodes.pop(node_id, None)
            self._down.discard(node_id)
            self._draining.discard(node_id)

    def drain(self, node_id: str) -> None:
        """Tasks that run there may finish."""
        if node_id in self.nodes and node_id not in self._draining:
            self._draining.add(node_id)
            log.info("%s gets no more work: it is draining", self.nodes[node_id].node.name)
            for device_id in self._on_node(node_id):
                self._occupied.pop(device_id, None)
                self._tell(m.DeviceDown(device_id, "its node is draining", False))

    def reprofile(self, profiles: list[Profile]) -> None:
        changed = {}
        for profile in profiles:
            old, status = self.profiles.get(profile.device_id), self._view.device(profile.device_id)
            if old and (old.state, old.measured_at) != (profile.state, profile.measured_at):
                changed[profile.device_id] = profile
                if profile.state != old.state and profile.state in ("degraded", *UNUSABLE):
                    log.warning("%s is %s", profile.device_id, profile.state)
                # Bringing a device up again makes the planner forget how fast tasks ran there. That is right
                # after a new measurement, but not for a device that has only become suspect.
                only_doubted = profile.state == "suspect" and old.measured_at == profile.measured_at
                paused = status and status.down and profile.device_id not in self._hung
                if not paused and not only_doubted and profile.ray_node_id not in self._down:
                    self._bring_up(profile)
        self.profiles = {**self.profiles, **changed} if changed else self.profiles

    def new_doubts(self, now: float) -> dict[str, str]:
        """Devices on which tasks keep running long, with the reason."""
        found = {}
        for device_id, ratio in self._view.laggards().items():
            # With no passport there is nothing to doubt, and its first probe is due anyway.
            has_passport = device_id in self.profiles and self.profiles[device_id].state != "unmeasured"
            if has_passport and now >= self._doubted_at.get(device_id, -math.inf) + _DOUBT_S:
                self._doubted_at[device_id] = now
                found[device_id] = f"tasks ran {ratio:.2g}× slower there than they did before"
        self._doubted = (self._doubted & self.profiles.keys()) | found.keys()
        return found

    def take_suspects(self) -> list[Profile]:
        """Each doubted device once."""
        doubted, self._doubted = self._doubted, set()
        return [self.profiles[id_] for id_ in doubted if id_ in self.profiles]

    def shunned_nodes(self) -> set[str]:
        """Where Ray must not run a task for us. It chooses the device, so a bad one rules out its node."""
        return {profile.ray_node_id for profile in self.profiles.values() if profile.state in UNUSABLE}

    def why_all_are_broken(self) -> str | None:
        if self._broken and self._broken.keys() >= self.profiles.keys():
            device_id, reason = next(iter(self._broken.items()))
            return f"no device can be used ({device_id}: {reason})"
        return None

    def mark_unusable(self, device_id: str, reason: str, for_good: bool) -> None:
        if device_id not in self.profiles:
            return
        if device_id not in self._occupied:
            log.warning("%s gets no work: %s", device_id, reason)
            self._tell(m.DeviceDown(device_id, reason, for_good))
        if for_good:
            self._broken[device_id] = reason
        elif is_hang(reason):  # a probe puts that on record, and no lane may take the GPU from it
            self._occupied[device_id] = time.monotonic() + _PROBING_S
            if device_id not in self._hung and self.profiles[device_id].state not in UNUSABLE:
                self._hung.add(device_id)
                self._doubted.add(device_id)
        else:
            self._occupied[device_id] = time.monotonic()

    # Processes outside Ray on GPUs

    def nodes_with_outsiders(self) -> set[str]:
        return {self.profiles[device_id].ray_node_id for device_id in self._occupied}

    def gpus_to_watch(self, node_id: str, free_gpus: float) -> GpuLanes:
        """A process on a GPU is an outsider only if we hold that GPU, or Ray has given out none there."""
        watched: dict[str, int | None] = {}
        for lane in self._lanes.on_node(node_id):
            if lane.kind != "gpu" or lane.beside:
                continue
            if lane.process and lane.process.pid:
                watched[lane.id[0]] = lane.process.pid
            elif not lane.process:
                all_free = free_gpus >= self.nodes[node_id].resources.get("GPU", 0)
                if lane.id[0] in self._occupied or (all_free and not lane.wanted):
                    watched[lane.id[0]] = None
        return watched

    def note_outsiders(self, node_id: str, found: dict[str, bool]) -> None:
        now = time.monotonic()
        for device_id, occupied in found.items() if node_id not in self._down else ():
            if occupied and now - self._lanes.by_id[device_id, 0].since > _SHUN_S:
                self.mark_unusable(device_id, "in use outside Ray (share_gpus=True would allow that)", False)
            elif not occupied and now - self._occupied.get(device_id, math.inf) > _SHUN_S:
                self._bring_up(self.profiles[device_id])
