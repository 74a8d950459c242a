"""Telling slow nodes, slow groups and slow pairs apart, from readings of the links between nodes.

Noise only ever slows a transfer. So one fast reading is believed, and slow ones must repeat.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import Literal, NamedTuple

SLOW = 2.0  # times slower than expected
_STILL_SLOW = 1.5  # the limit for a node that has a finding, so that the finding does not flap
_STEADY = 1.4  # between the fastest and the slowest of some readings
_USUAL_RANK = 0.8  # this quantile of all links is usual: one slow node in three slows two thirds of them


class Reading(NamedTuple):
    from_node: str
    to_node: str
    sweep_id: str
    at: float
    bytes_per_s: float  # 0 without an answer, and infinite within one machine
    past_bytes_per_s: float = 0.0  # 0 if it is not known


class Fault(NamedTuple):
    kind: Literal["node", "group", "pair", "network"]
    nodes: tuple[str, ...]
    since: float
    ratio: float  # infinite without an answer
    drifted: bool  # it was faster before
    sending: bool  # seen from the group, or from a pair's first node
    receiving: bool
    sound_at: float  # when its links were last at full speed, or 0 if no such reading is left


class Network:
    """What the readings show. They come oldest first, and `flagged` nodes already have a finding."""

    def __init__(self, readings: Sequence[Reading], flagged: Collection[str] = ()) -> None:
        self._flagged = flagged
        self._links: dict[tuple[str, str], list[Reading]] = defaultdict(list)
        for reading in readings:
            self._links[reading.from_node, reading.to_node].append(reading)
        newest = sorted((own[-1] for own in self._links.values()), key=lambda reading: reading.at)
        speeds = sorted(r.bytes_per_s for r in newest if 0 < r.bytes_per_s < math.inf)
        self._usual = speeds[int(_USUAL_RANK * len(speeds))] if len(speeds) > 2 else 0.0
        self.slow_links = [(r.from_node, r.to_node) for r in newest if self._is_slow(r)]
        # For each pair of nodes, whether both directions were fast. The pair measured longest ago is first.
        self._meetings: dict[tuple[str, str], bool] = {}
        slow = {_either_way(*link) for link in self.slow_links}
        for pair in (_either_way(a, b) for a, b, *_ in newest):
            self._meetings.pop(pair, None)
            self._meetings[pair] = pair not in slow
        self.partners: dict[str, dict[str, bool]] = defaultdict(dict)  # the same, by node
        for (a, b), fast in self._meetings.items():
            self.partners[a][b] = self.partners[b][a] = fast
        self._core = self._find_core() if slow else set(self.partners)
        self.apart = self._find_suspects()  # largest first
        self.group_of = {node: group for group in self.apart for node in group}

    def faults(self) -> list[Fault]:
        if not self.slow_links:
            return []
        cut_off = [n for n, own in self.partners.items() if len(own) > 1 and not any([*own.values()][-4:])]
        if 2 * len(cut_off) > len(self.partners):
            return list(self._cut("network", cut_off, self.partners.keys()))
        faults = [
            fault
            for group in self.apart
            for fault in self._cut("group" if len(group) > 1 else "node", group, self._core)
        ]
        for a, b in sorted({_either_way(*link) for link in self.slow_links}):
            if self.is_pair_to_blame(a, b):
                faults += self._fault("pair", [a, b], [(a, b)])
        return faults

    def is_pair_to_blame(self, a: str, b: str) -> bool:
        """For a slow link: whether both nodes have since been fast with others, if there are any."""
        if self.group_of.get(a) is not self.group_of.get(b):
            return False
        if len(self.partners) == 2 or (a in self._flagged and b in self._flagged):
            return True
        began = min(reading.at for link in ((a, b), (b, a)) for reading in self.slow_run([link]))

        def is_cleared(node: str) -> bool:
            since = [
                fast
                for other, fast in self.partners[node].items()
                if other not in (a, b)
                and self.group_of.get(other) is self.group_of.get(node)
                and any(r.at > began for r in self._links.get((node, other), ()))
            ]
            return bool(since) and 4 * since.count(False) <= len(since)

        return is_cleared(a) and is_cleared(b)

    def slow_run(self, links: Iterable[tuple[str, str]]) -> list[Reading]:
        """The readings of these links since the last fast one."""
        readings = sorted((r for link in links for r in self._links.get(link, ())), key=lambda r: r.at)
        start = next((i for i in range(len(readings), 0, -1) if not self._is_slow(readings[i - 1])), 0)
        return readings[start:]

    def _ratio(self, reading: Reading) -> float:
        expected = max(self._usual, reading.past_bytes_per_s)
        return expected / reading.bytes_per_s if reading.bytes_per_s else math.inf

    def _is_slow(self, reading: Reading) -> bool:
        ratio = self._ratio(reading)
        return ratio >= SLOW or (
            ratio >= _STILL_SLOW and (reading.from_node in self._flagged or reading.to_node in self._flagged)
        )

    def _find_core(self) -> set[str]:
        """The core: the largest set of nodes that fast links join."""
        # A fast reading may be from before a fault, if one of its nodes has been slow since.
        sure: list[tuple[tuple[str, str], bool]] = []
        doubtful, slow_since = sure.copy(), set[str]()
        for pair, fast in reversed(self._meetings.items()):
            slow_since.update(() if fast else pair)
            (sure if slow_since.isdisjoint(pair) else doubtful).append((pair, fast))
        return _joined(self.partners, sure + doubtful)[0]

    def _find_suspects(self) -> list[set[str]]:
        """Nodes that were slow with two partners since they last were fast with the core, in groups."""
        since: dict[str, dict[str, bool]] = {}
        for node in self.partners.keys() - self._core:
            newest_first = reversed(self.partners[node].items())
            own = dict(takewhile(lambda met: not (met[1] and met[0] in self._core), newest_first))
            if [*own.values()].count(False) > 1:
                since[node] = own
        inner = [
            ((a, b), fast)
            for (a, b), fast in reversed(self._meetings.items())
            if b in since.get(a, ()) and a in since.get(b, ())
        ]
        return _joined(since, inner)

    def _cut(
        self, kind: Literal["node", "group", "network"], nodes: Collection[str], others: Collection[str]
    ) -> list[Fault]:
        links = [(node, other) for node in nodes for other in self.partners[node] if other in others]
        return self._fault(kind, nodes, links)

    def _fault(
        self,
        kind: Literal["node", "group", "pair", "network"],
        nodes: Collection[str],
        outward: list[tuple[str, str]],
    ) -> list[Fault]:
        ways = outward, [(b, a) for a, b in outward]
        runs = [self.slow_run(links) for links in ways]
        if kind != "pair":
            runs = [run if len({reading[:2] for reading in run}) > 1 else [] for run in runs]
        sure = [len(run) >= len(nodes) + 2 and _is_lasting(run) for run in runs]
        evidence = [reading for run, is_sure in zip(runs, sure, strict=True) if is_sure for reading in run]
        if not evidence:
            return []
        evidence.sort(key=lambda reading: reading.at)
        newer = evidence[len(evidence) // 2 :]
        ratio = statistics.median_low(map(self._ratio, newer))
        drifted = 2 * sum(r.past_bytes_per_s > _STILL_SLOW * r.bytes_per_s for r in newer) > len(newer)
        earlier = (r for links in compress(ways, sure) for link in links for r in self._links.get(link, ()))
        sound_at = max((r.at for r in earlier if self._ratio(r) < _STILL_SLOW), default=0.0)
        return [Fault(kind, tuple(sorted(nodes)), evidence[0].at, ratio, drifted, sure[0], sure[1], sound_at)]


def _is_lasting(run: Sequence[Reading]) -> bool:
    """A node may be busy for one whole sweep. So other sweeps must add two readings, or one if steady."""
    speeds = [reading.bytes_per_s for reading in run]
    beside_fullest = len(run) - max(Counter(reading.sweep_id for reading in run).values())
    return beside_fullest >= (1 if max(speeds) <= _STEADY * min(speeds) else 2)


@dataclass(eq=False)
class _Set:
    """Nodes that fast links join."""

    nodes: set[str]
    slow: "Counter[_Set]"  # links to other sets

    def absorb(self, other: "_Set") -> None:
        self.nodes |= other.nodes
        for third, count in other.slow.items():
            del third.slow[other]
            if third is not self:
                third.slow[self] += count
                self.slow[third] += count


def _joined(nodes: Iterable[str], meetings: Iterable[tuple[tuple[str, str], bool]]) -> list[set[str]]:
    """The sets that fast links join, largest first. Two slow meetings outweigh later-listed fast ones."""
    sets = {node: _Set({node}, Counter()) for node in nodes}
    for (a, b), fast in meetings:
        if sets[a] is sets[b]:
            continue
        small, large = sorted((sets[a], sets[b]), key=lambda each: len(each.nodes))
        if not fast:
            small.slow[large] += 1
            large.slow[small] += 1
        elif small.slow[large] < 2:
            large.absorb(small)
            sets.update(dict.fromkeys(small.nodes, large))
    return sorted((each.nodes for each in set(sets.values())), key=lambda own: (-len(own), min(own)))


def _either_way(a: str, b: str) -> tuple[str, str]:
    return (a, b) if a < b else (b, a)
