"""Being a good neighbour: making room for others' work, and showing our own backlog to the autoscaler."""

import math
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ray.util.placement_group import PlacementGroup

from passport.cluster.fleet.lane_manager import Keeper, Slot
from passport.cluster.fleet.threads import Errands, Post, when_ready
from passport.cluster.nodes.demand import WISH_PREFIX, ClusterState, Demand
from passport.cluster.runtime.remote import release, reserve
from passport.placement import Planner
from passport.placement import messages as m
from passport.placement.lanes import Pool

_TURN_S = {"cpu": 2.0, "gpu": 10.0}  # a busy device is kept this long between two offers
_OFFER_S = 2.0  # Ray looks at a waiting placement group once a second
_LONGEST_TURN_S = 60
_LENDING_S = 10  # how long a function that waited for nested work is expected to do so again
_WISH_AFTER_S, _MOST_WISHES = 3.0, 32


@dataclass
class _Turn:
    """Of one device."""

    cap: int | None = None  # while an offer stands
    freed_at: float | None = None
    next_at: float = 0.0
    backoff: int = 1
    told: tuple[int, float] | None = None


class Neighbours:
    def __init__(
        self, planner: Planner, keeper: Keeper, post: Post, tell: Callable[[m.Event], None], janitor: Errands
    ) -> None:
        self._planner = planner
        self._keeper = keeper
        self._post = post
        self._tell = tell
        self._janitor = janitor
        self._turns: dict[str, _Turn] = {}
        self._lenders: dict[str, float] = {}  # function -> until when
        self._wishes: list[PlacementGroup] = []
        self._next_wish_at = 0.0
        self._waiting_since: float | None = None

    def forget(self, device_id: str) -> None:
        """The planner has been given the whole device again."""
        self._turns.pop(device_id, None)

    def expects_nesting(self, function: str, now: float) -> bool:
        return bool(self._lenders) and self._lenders.get(function, 0) > now

    def review(
        self, state: ClusterState, totals: dict[str, dict[str, float]], waiting: Iterable[Slot], now: float
    ) -> None:
        """`totals` are by node. `waiting` are the lanes whose task is using no processor time."""
        ours = {slot.reservation.id.hex() for slot in self._keeper.slots.values() if slot.reservation}
        foreign = [demand for demand in state.demands if demand.reservation not in ours]
        wanted = {}
        for pool in self._planner.pools.all:
            node = pool.profile.ray_node_id
            if not pool.down and node in totals and node in state.available:
                wanted[pool.profile.device_id] = give = self._wanted(
                    pool, foreign, state.available[node], totals[node]
                )
                self._take_turns(pool, give, bool(foreign), state.available[node], now)
        for slot in waiting:
            # It may wait for a nested task that waits for its core.
            if wanted.get(slot.id[0]) and slot.process and slot.process.flights:
                self._lenders[slot.process.flights[0].function] = now + _LENDING_S
                self.lend(slot)

    def lend(self, slot: Slot) -> None:
        lane = self._planner.pools.by_id[slot.id[0]].lanes[slot.id[1]]
        for each in (lane, *lane.guests):
            self._keeper.lend(self._keeper.slots[each.id])

    def _granted(self, pool: Pool) -> int:
        return sum(self._keeper.slots[lane.id].granted for lane in pool.lanes)

    def _wanted(
        self, pool: Pool, demands: list[Demand], free: dict[str, float], total: dict[str, float]
    ) -> int:
        """How many of the device's lanes stand between others and their work."""
        if not demands or not pool.held:
            return 0
        node, name = pool.profile.ray_node_id, "CPU" if pool.is_cpu else "GPU"
        held = {"CPU": 0, "GPU": 0}
        for slot in self._keeper.by_node[node]:
            held[slot.kind.upper()] += slot.granted
        give = 0
        for resources, count, nodes, _ in demands:
            short = resources.get(name, 0) - free.get(name, 0)
            helps = all(amount <= free.get(key, 0) + held.get(key, 0) for key, amount in resources.items())
            if short > 0 and helps and (not nodes or node in nodes):
                half = math.ceil(held[name] - total.get(name, 0) / 2)  # a long queue gets half, and no more
                give = max(give, math.ceil(short), min(math.ceil(count * resources[name]), half))
        return give

    def _take_turns(self, pool: Pool, give: int, awaited: bool, free: dict[str, float], now: float) -> None:
        profile, turn = pool.profile, self._turns.setdefault(pool.profile.device_id, _Turn())
        held, name = self._granted(pool), profile.device_kind.upper()
        if turn.cap is None:
            if not held:  # a new lane gets a whole turn: Ray still shows demand that was met a second ago
                turn.next_at = now + _TURN_S[profile.device_kind] * (turn.backoff if pool.held else 1)
            elif give and (now >= turn.next_at or len(pool.idle) >= min(give, held)):
                turn.cap, turn.freed_at = max(held - give, 0), None
        elif held > turn.cap and not give:
            turn.cap = None  # they found room elsewhere
        elif held <= turn.cap:
            turn.freed_at = turn.freed_at or now
            if now - turn.freed_at >= _OFFER_S or not awaited:
                # If it still lies there, whoever waits cannot use it: offer less often.
                turn.backoff = 2 * turn.backoff if awaited and free.get(name, 0) >= 1 else 1
                turn.cap = None
                turn.next_at = now + min(_TURN_S[profile.device_kind] * turn.backoff, _LONGEST_TURN_S)
        lanes = len(pool.lanes) if turn.cap is None else turn.cap
        memory = (
            min(free.get("memory", 0) + pool.used_bytes, profile.memory_bytes)
            if pool.is_cpu
            else profile.memory_bytes
        )
        if turn.told != (lanes, memory):
            turn.told = lanes, memory
            self._tell(m.Capacity(profile.device_id, lanes, memory))

    def wish(self, now: float, may_grow: bool) -> None:
        """Keep reservations pending while a backlog lasts. `request_resources` would overwrite the user's."""
        backlog, pools = self._planner.backlog, self._planner.pools
        starved = [sort for sort in backlog.waiting.values() if not (backlog.load_s[sort.row] @ pools.ready)]
        self._waiting_since = (self._waiting_since or now) if backlog.total else None
        lasting = self._waiting_since is not None and now - self._waiting_since > 1
        if not may_grow or not lasting or not (starved or backlog.horizon_s > _WISH_AFTER_S):
            self.stop_wishing()
        elif not self._wishes and now >= self._next_wish_at:
            sort = max(starved or backlog.waiting.values(), key=lambda sort: sort.count * sort.value)
            if sort.work.forced not in (None, "cpu", "gpu"):
                return
            on_gpu = sort.work.forced == "gpu" or "cpu" not in sort.work.devices
            shape: dict[str, float] = {"GPU": 1} if on_gpu else {"CPU": sort.work.cores}
            for _ in range(min(backlog.total, max(int(pools.size.sum()), 2), _MOST_WISHES)):
                self._wishes.append(wish := reserve(shape, name=WISH_PREFIX + secrets.token_hex(8)))
                when_ready(wish.ready(), self._post, self._wish_granted, wish)

    def _wish_granted(self, wish: PlacementGroup, answer: Any) -> None:
        if any(wish is ours for ours in self._wishes):
            # There is room now. It is for lanes, or for the sweep of a new node.
            self.stop_wishing()
            self._next_wish_at = self._planner.now + 15

    def stop_wishing(self) -> None:
        if self._wishes:
            self._janitor.add(release, *self._wishes)
        self._wishes = []
