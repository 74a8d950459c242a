"""Showing a lasting backlog to the autoscaler, as reservations that stay pending.

`request_resources` would overwrite what the user has asked for.
"""

import secrets
import time
from typing import Any

from ray.util.placement_group import PlacementGroup

from passport.cluster.fleet.threads import Post, Worker, when_ready
from passport.cluster.nodes.demand import WISH_PREFIX
from passport.cluster.runtime.reservations import release, reserve
from passport.placement.view import PlannerView

_LASTING_S, _LONG_QUEUE_S, _MOST_WISHES = 1.0, 3.0, 32
_PAUSE_S = 15  # after Ray has granted one


class Autoscaling:
    def __init__(self, view: PlannerView, post: Post, janitor: Worker) -> None:
        self._view = view
        self._post = post
        self._janitor = janitor
        self._wishes: list[PlacementGroup] = []
        self._next_at = 0.0
        self._waiting_since: float | None = None

    def review(self, now: float, may_grow: bool) -> None:
        self._waiting_since = (self._waiting_since or now) if self._view.queued else None
        lasting = self._waiting_since is not None and now - self._waiting_since > _LASTING_S
        shortage = self._view.shortage(_LONG_QUEUE_S) if may_grow and lasting else None
        if shortage is None:
            self.withdraw()
        elif not self._wishes and now >= self._next_at and shortage[0].forced in (None, "cpu", "gpu"):
            work, count = shortage
            on_gpu = work.forced == "gpu" or "cpu" not in work.devices
            shape: dict[str, float] = {"GPU": 1} if on_gpu else {"CPU": work.cores}
            for _ in range(min(count, _MOST_WISHES)):
                self._wishes.append(wish := reserve(shape, name=WISH_PREFIX + secrets.token_hex(8)))
                when_ready(wish.ready(), self._post, self._granted, wish)

    def _granted(self, wish: PlacementGroup, answer: Any) -> None:
        if any(wish is ours for ours in self._wishes):
            # There is room now. It is for lanes, or for the sweep of a new node.
            self.withdraw()
            self._next_at = time.monotonic() + _PAUSE_S

    def withdraw(self) -> None:
        if self._wishes:
            self._janitor.add(release, *self._wishes)
        self._wishes = []
