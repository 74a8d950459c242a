"""Measuring the links between nodes, with Ray's own transfer of objects."""

import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import psutil
import ray

from passport.cluster.runtime.connect import live_nodes
from passport.cluster.runtime.remote import NoAnswerError, Remote, fetch, ready_among
from passport.drift.link_pairing import ROUNDS, Pair, run_rounds
from passport.drift.links import Reading
from passport.model.errors import PassportError
from passport.model.links import Link, LinkStatus
from passport.model.nodes import Node

_LONGEST_S = 2.8
_HISTORY_SHARE = 0.25  # of the time. Without history, partners are merely random
_REPLY_S = 0.05
_MOST_NODES = 1024  # in one sweep: the caller's own work must fit into the time too

_LEAST_BYTES = 110_000  # Ray sends a smaller value within its message
_MOST_BYTES, _MOST_LOCAL_BYTES = 128 << 20, 8 << 20
_STORE_SHARE = 1 / 16  # of the smaller object store, so that users' objects are not spilled
_ENOUGH_S, _AIM_S, _LONG_S = 0.04, 0.1, 0.24  # of one transfer
_AGREEING = 0.9  # the second best speed, over the best
_MOST_PIECES = 8  # of a transfer, so that one is written to the store while the next is on the wire
_HEADERS = 1.1  # bytes on the wire for each byte of an object
_MOST_OTHER_TRAFFIC = 0.2  # of the speed that was seen
_MOST_WAITING = 0.15  # of the time


class _End(NamedTuple):
    name: str
    address: str
    most_bytes: int
    actor: Remote


class _Counters(NamedTuple):
    sent: int  # bytes, on the node's network card
    received: int
    waited_s: float  # for a core, by the actor's threads


class _Pulled(NamedTuple):
    status: LinkStatus
    bytes_per_s: float | None
    moved_bytes: int
    is_repeated: bool = False  # two transfers agreed


def with_partners(nodes: list[Node], others: list[Node], registry: Remote) -> list[Node]:
    """If `nodes` are few, add some of `others`, so that each node has a new partner in every round."""
    if not (others and 0 < len(nodes) <= ROUNDS):
        return nodes
    names = [node.name for node in nodes], [node.name for node in others]
    chosen = registry.ask("apply", "link_alarms.partners", *names, ROUNDS + 1 - len(nodes))
    return [*nodes, *(node for node in others if node.name in chosen)]


def measure_links(
    nodes: list[Node], ends: Mapping[str, Remote], registry: Remote, limit_s: float
) -> list[Link]:
    """`ends` are the nodes' LinkEnds, by Ray's node id. Trouble on a node or a link raises nothing."""
    limit_s = min(limit_s, _LONGEST_S)
    if len(nodes) < 2 or limit_s <= ROUNDS * _REPLY_S:
        return []
    end, random, alive = time.monotonic() + limit_s, Random(), live_nodes()
    usable = [node for node in nodes if node.ray_node_id in alive and node.ray_node_id in ends]
    free = {}
    for node in random.sample(usable, min(len(usable), _MOST_NODES)):
        described = alive[node.ray_node_id]
        share = _STORE_SHARE * described["Resources"].get("object_store_memory", math.inf)
        address = described["NodeManagerAddress"]
        free[node.name] = _End(node.name, address, int(min(share, _MOST_BYTES)), ends[node.ray_node_id])
    readings: list[Reading] = []
    with suppress(PassportError):
        rows = registry.ask("apply", "link_alarms.readings", list(free), timeout_s=_HISTORY_SHARE * limit_s)
        readings += map(Reading._make, rows)

    def measure(pairs: list[Pair], rounds_left: int) -> list[Link]:
        # Two nodes have only one pair to measure, and go on only if it seems slow.
        return _run_round(pairs, free, (end - time.monotonic()) / min(rounds_left, max(len(free), 2)))

    return run_rounds(free.keys(), readings, measure, random)


def _run_round(pairs: list[Pair], free: dict[str, _End], limit_s: float) -> list[Link]:
    """All pairs at once. A node that does not report in time leaves `free`."""
    end, asked = time.monotonic() + limit_s, {}
    for a, b in pairs:
        left_s = end - time.monotonic() - _REPLY_S
        if left_s < limit_s / 2:
            break
        asked[free[a].actor.send("measure_pair", free[a], free[b], left_s)] = a
    links: list[Link] = []
    for answer in ready_among(list(asked), max(end - time.monotonic(), 0)):
        with suppress(PassportError):
            links += fetch(answer, _REPLY_S)
            del asked[answer]
    for name in asked.values():
        del free[name]
    return links


class LinkEnd:
    """One node's side of a link test. Its actor needs two threads: one to serve the partner, one to wait."""

    def measure_pair(self, own: _End, partner: _End, limit_s: float) -> list[Link]:
        end = time.monotonic() + limit_s - _REPLY_S
        inward = self.measure_inward(partner, own, (end - time.monotonic()) / 2)
        left_s = end - time.monotonic()
        try:
            outward = partner.actor.ask("measure_inward", own, partner, left_s, timeout_s=left_s + _REPLY_S)
        except PassportError:
            status = inward.status if inward.status in ("local", "unreachable") else "unfinished"
            outward = Link(own.name, partner.name, None, None, status)
        return [inward, outward]

    def measure_inward(self, sender: _End, own: _End, limit_s: float) -> Link:
        end, is_local = time.monotonic() + limit_s, sender.address == own.address
        status: LinkStatus = "unreachable"
        speed = latency_s = None

        def ping() -> tuple[float, tuple[float, ...]]:
            """The round trip. Also the bytes sent there and received here, and both nodes' waiting."""
            began = time.monotonic()
            there = sender.actor.ask("link_counters", timeout_s=end - began)
            round_trip_s, here = time.monotonic() - began, self.link_counters()
            return round_trip_s, (there.sent, here.received, there.waited_s, here.waited_s)

        with suppress(PassportError):
            latency_s, _ = ping()
            status = "unfinished"
            for _ in range(3):
                round_trip_s, before = ping()
                latency_s = min(latency_s, round_trip_s)
                if latency_s > limit_s / 20:
                    break
            began = time.monotonic()
            most_bytes = min(
                sender.most_bytes, own.most_bytes, _MOST_LOCAL_BYTES if is_local else _MOST_BYTES
            )
            outcome, speed, moved, is_repeated = _pull(
                sender.actor, most_bytes, latency_s, end - 2 * latency_s - 0.01
            )
            if outcome == "ok" and speed and not is_local:
                after, took_s = ping()[1], time.monotonic() - began
                sent, received, *waited_s = (b - a for a, b in zip(before, after, strict=True))
                other_traffic = (max(sent, received) - _HEADERS * moved) / took_s / speed
                is_starved = max(waited_s) > _MOST_WAITING * took_s and not is_repeated
                if other_traffic > _MOST_OTHER_TRAFFIC or is_starved:
                    outcome = "disturbed"
            status = outcome
        trusted = speed if status == "ok" else None
        return Link(sender.name, own.name, trusted, latency_s, "local" if is_local else status, speed)

    def link_payload(self, size_bytes: int, count: int) -> list[Any]:
        return [np.zeros(size_bytes // count, np.uint8)] * count

    def link_counters(self) -> _Counters:
        self._link_threads.add(threading.get_native_id())
        waited_ns = 0
        for thread in list(self._link_threads):
            with suppress(OSError):  # only Linux tells
                waited_ns += int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[1])
        card = psutil.net_io_counters(pernic=True).get(_network_card())
        return _Counters(card.bytes_sent if card else 0, card.bytes_recv if card else 0, waited_ns / 1e9)

    @cached_property
    def _link_threads(self) -> set[int]:
        return set()


@cache
def _network_card() -> str:
    """The name of the network interface that Ray uses."""
    address, cards = ray.util.get_node_ip_address(), psutil.net_if_addrs()
    return next((name for name in cards if any(each.address == address for each in cards[name])), "")


def _pull(sender: Remote, most_bytes: int, latency_s: float, end: float) -> _Pulled:
    """Grow the transfer until it is long enough to time. Then repeat it: memory is slow at first use."""
    size, moved, speed, telling = _LEAST_BYTES, 0, None, list[float]()
    fastest = 0.0
    while not (len(telling) > 2 and _agree(telling)):
        asked_at = time.monotonic()
        count = min(size // _LEAST_BYTES, _MOST_PIECES)
        # As tasks' results: they lie in the sender's store, and go when this process lets go of them.
        payload = sender.send_for(count, "link_payload", size, count)
        if len(ready_among(payload, max(end - asked_at, 0), fetching=False)) < count:
            break
        began = time.monotonic()
        try:
            fetch(payload, end - began)
        except NoAnswerError:
            waited_s = time.monotonic() - began
            if not telling and waited_s > _LONG_S:
                return _Pulled("stalled", size / waited_s, moved)
            break
        now = time.monotonic()
        del payload
        transfer_s = max(now - began - latency_s, (now - began) / 2)
        speed, is_first, moved = size / transfer_s, not moved, moved + size
        # The first also opens the connection, and may pass in a burst.
        fastest = fastest if is_first else max(fastest, speed)
        is_long = transfer_s >= max(_LONG_S if is_first else _ENOUGH_S, 2 * latency_s)
        is_still_long = telling and transfer_s >= max(_ENOUGH_S, 2 * latency_s) / 2
        if is_long or is_still_long or size >= most_bytes:
            telling = sorted([*telling, speed], reverse=True)
        else:
            telling = []  # if it was long before, it was only held up
        affordable = 0.7 * (end - now) * size / (now - asked_at)
        if affordable < size:
            break
        if not telling:
            aim = speed * max(_AIM_S, 4 * latency_s)
            most = (2 if is_first else 5) * size  # a small object may have passed in a burst
            size = int(max(_LEAST_BYTES, min(most, aim, affordable, most_bytes)))
    # One transfer alone may have been long only because a process was held up.
    if len(telling) > 1 or (telling and 1.5 * telling[0] > fastest):
        return _Pulled("ok", telling[0], moved, _agree(telling))
    return _Pulled("unfinished", speed, moved)


def _agree(speeds: list[float]) -> bool:
    """Whether the two best speeds agree. `speeds` are sorted, fastest first."""
    return len(speeds) > 1 and speeds[1] > _AGREEING * speeds[0]
