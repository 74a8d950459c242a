"""Which nodes measure their link together, in each round of a sweep."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from random import Random

from passport.drift.links import Network, Reading
from passport.model.links import Link

ROUNDS = 3
_CANDIDATES = 16  # partners that a node considers, so that the work grows no faster than the fleet

Pair = tuple[str, str]


def run_rounds(
    nodes: Collection[str],
    history: Sequence[Reading],
    measure: Callable[[list[Pair], int], list[Link]],
    random: Random,
) -> list[Link]:
    """One sweep. `measure` gets a round's pairs and how many rounds are left, and may take `nodes` away."""
    readings, past = list(history), {reading[:2]: reading.past_bytes_per_s for reading in history}
    links, met = list[Link](), list[Pair]()
    for round_ in range(ROUNDS):
        met += (pairs := pair_up(list(nodes), readings, met, round_, random))
        links += (new := measure(pairs, ROUNDS - round_))
        at = readings[-1].at + 1 if readings else 0
        for link in new:
            # The same rules as in recent_links.sql and judged_links.sql.
            if link.status not in ("disturbed", "unfinished"):
                speed = math.inf if link.status == "local" else link.bytes_per_s or link.seen_bytes_per_s or 0
                readings.append(Reading(link.from_node, link.to_node, "", at, speed, past.get(link[:2], 0)))
    return links


def pair_up(
    nodes: Sequence[str], readings: Sequence[Reading], met: Iterable[Pair], round_: int, random: Random
) -> list[Pair]:
    """No node is in two pairs. `met` are this sweep's earlier pairs, and `readings` include theirs.

    A suspect meets sound nodes first, which shows that it is slow, and other suspects last, which shows
    whether it belongs to a slow group.
    """
    network = Network(readings)
    matching, group_of = _Matching(nodes, met, network.partners, random), network.group_of
    suspects = [node for group in reversed(network.apart) for node in sorted(group)]
    known = {id(group): {o for node in group for o in network.partners[node]} for group in network.apart}
    grouped = [node for node in suspects if len(group_of[node]) > 1]

    def is_new(own: set[str], other: set[str]) -> bool:
        return own is not other and known[id(own)].isdisjoint(other)

    def introduce(these: Sequence[str]) -> None:
        """Two sets of suspects are one group if any two of their nodes are fast together."""
        for among in (grouped, these):
            matching.match(these, among, lambda a, b: is_new(group_of[a], group_of[b]))
        matching.match(these, these, lambda a, b: group_of[a] is not group_of[b])

    for a, b in network.slow_links if round_ else ():
        # A reading that may be noise gets only the last round.
        if len(network.slow_run([(a, b)])) + round_ >= ROUNDS and network.is_pair_to_blame(a, b):
            matching.add(a, b)
    if round_ == 1:
        for group in map(sorted, network.apart):
            matching.match(group, group, lambda a, b: b not in [*network.partners[a]][-2:])
        # A lone suspect is first shown to be slow, over two sweeps.
        proven = {node for node in suspects if [*network.partners[node].values()][-6:] == [False] * 6}
        introduce([node for node in suspects if len(group_of[node]) > 1 or node in proven])
    elif round_ == 2:
        introduce(suspects)
    matching.match(suspects, [node for node in nodes if node not in group_of])
    matching.match(random.sample(nodes, len(nodes)), nodes)
    return matching.pairs


class _Matching:
    def __init__(
        self, nodes: Iterable[str], met: Iterable[Pair], partners: Mapping[str, Iterable[str]], random: Random
    ) -> None:
        self._partners = partners
        self.pairs: list[Pair] = []
        self._free = set(nodes)
        self._met = {pair for a, b in met for pair in ((a, b), (b, a))}
        self._random = random

    def add(self, a: str, b: str) -> None:
        if {a, b} <= self._free:
            self._free -= {a, b}
            # Either may lead, so that a shared link carries both directions at once.
            self.pairs.append((a, b) if self._random.random() < 0.5 else (b, a))

    def match(
        self,
        choosers: Sequence[str],
        among: Sequence[str],
        suits: Callable[[str, str], bool] = lambda a, b: True,
    ) -> None:
        """Pair each chooser with a node that it has never met, or else the one that it met longest ago."""
        pool = dict.fromkeys(n for n in self._random.sample(among, len(among)) if n in self._free)
        for node in choosers:
            if node not in self._free:
                continue
            pool.pop(node, None)
            ages = {other: age for age, other in enumerate(self._partners.get(node, ()))}
            fit = [o for o in islice(pool, _CANDIDATES) if (node, o) not in self._met and suits(node, o)]
            if fit:
                other = min(fit, key=lambda each: ages.get(each, -1))
                del pool[other]
                self.add(node, other)
