"""Taking turns with other jobs, and with the nested calls of a Fleet's own tasks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from passport.cluster.fleet.lane_manager import Lane, LaneManager
from passport.cluster.fleet.memory import MemoryReservations
from passport.cluster.nodes.demand import ClusterState, Demand
from passport.placement import messages as m
from passport.placement.view import DeviceStatus, PlannerView

_TURN_S = {"cpu": 2.0, "gpu": 10.0}  # a busy Fleet offers lanes to other jobs at most this often
_OFFER_S = 2.0  # Ray looks at a waiting placement group once a second
_LONGEST_TURN_S = 60
_LENDING_S = 10  # how long a function that waited for nested work is expected to do so again


@dataclass
class _Turn:
    """Of one device."""

    cap: int | None = None  # the most lanes to hold, while the rest are offered to other jobs
    freed_at: float | None = None
    next_at: float = 0.0
    backoff: int = 1
    told: tuple[int, float] | None = None


class Sharing:
    def __init__(
        self,
        view: PlannerView,
        lanes: LaneManager,
        memory: MemoryReservations,
        tell: Callable[[m.Event], None],
    ) -> None:
        self._view = view
        self._lanes = lanes
        self._memory = memory
        self._tell = tell
        self._turns: dict[str, _Turn] = {}
        self._lenders: dict[str, float] = {}  # function -> until when

    def forget(self, device_id: str) -> None:
        """The planner has been given the whole device again."""
        self._turns.pop(device_id, None)

    def expects_nesting(self, function: str, now: float) -> bool:
        return bool(self._lenders) and self._lenders.get(function, 0) > now

    def review(
        self, state: ClusterState, totals: dict[str, dict[str, float]], waiting: Iterable[Lane], now: float
    ) -> None:
        """`totals` are by node. `waiting` are the lanes whose task is using no processor time."""
        ours = {lane.reservation.id.hex() for lane in self._lanes.by_id.values() if lane.reservation}
        foreign = [demand for demand in state.demands if demand.reservation not in ours]
        wanted = {}
        for device in self._view.devices():
            node = device.profile.ray_node_id
            if not device.down and node in totals and node in state.available:
                wanted[device.profile.device_id] = give = self._wanted(
                    device, foreign, state.available[node], totals[node]
                )
                self._take_turns(device, give, bool(foreign), state.available[node], now)
        for lane in waiting:
            # It may wait for a nested task that waits for its core.
            if wanted.get(lane.id[0]) and lane.process and lane.process.dispatches:
                self._lenders[next(iter(lane.process.dispatches.values())).function] = now + _LENDING_S
                self.lend(lane)

    def lend(self, lane: Lane) -> None:
        for id_ in self._view.lanes_taken_with(lane.id):
            self._lanes.lend(self._lanes.by_id[id_])

    def _granted(self, device: DeviceStatus) -> int:
        lanes = self._lanes.on_node(device.profile.ray_node_id)
        return sum(lane.granted for lane in lanes if lane.id[0] == device.profile.device_id)

    def _wanted(
        self, device: DeviceStatus, demands: list[Demand], free: dict[str, float], total: dict[str, float]
    ) -> int:
        """How many of the device's lanes to give up, so that other jobs' waiting work can start."""
        if not demands or not device.held:
            return 0
        node, name = device.profile.ray_node_id, device.profile.device_kind.upper()
        held = {"CPU": 0, "GPU": 0}
        for lane in self._lanes.on_node(node):
            held[lane.kind.upper()] += lane.granted
        give = 0
        for resources, count, nodes, _ in demands:
            short = resources.get(name, 0) - free.get(name, 0)
            helps = all(amount <= free.get(key, 0) + held.get(key, 0) for key, amount in resources.items())
            if short > 0 and helps and (not nodes or node in nodes):
                half = math.ceil(held[name] - total.get(name, 0) / 2)  # a long queue gets half, and no more
                give = max(give, math.ceil(short), min(math.ceil(count * resources[name]), half))
        return give

    def _take_turns(
        self, device: DeviceStatus, give: int, awaited: bool, free: dict[str, float], now: float
    ) -> None:
        profile, turn = device.profile, self._turns.setdefault(device.profile.device_id, _Turn())
        held, name = self._granted(device), profile.device_kind.upper()
        if turn.cap is None:
            if not held:  # a new lane gets a whole turn: Ray still shows demand that was met a second ago
                turn.next_at = now + _TURN_S[profile.device_kind] * (turn.backoff if device.held else 1)
            elif give and (now >= turn.next_at or device.idle >= min(give, held)):
                turn.cap, turn.freed_at = max(held - give, 0), None
        elif held > turn.cap and not give:
            turn.cap = None  # they found room elsewhere
        elif held <= turn.cap:
            turn.freed_at = turn.freed_at or now
            if now - turn.freed_at >= _OFFER_S or not awaited:
                # If the offer was not taken, the waiting job cannot use it. Offer less often.
                turn.backoff = 2 * turn.backoff if awaited and free.get(name, 0) >= 1 else 1
                turn.cap = None
                turn.next_at = now + min(_TURN_S[profile.device_kind] * turn.backoff, _LONGEST_TURN_S)
        lanes = device.lanes if turn.cap is None else turn.cap
        memory = (
            min(
                free.get("memory", 0) + device.used_bytes + self._memory.spare_bytes(profile.ray_node_id),
                profile.memory_bytes,
            )
            if name == "CPU"
            else profile.memory_bytes
        )
        if turn.told != (lanes, memory):
            turn.told = lanes, memory
            self._tell(m.Capacity(profile.device_id, lanes, memory))
