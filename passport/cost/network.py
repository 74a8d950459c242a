"""How long values take between nodes: what sweeps measured, corrected by real transfers."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passport.cost.link_speeds import LinkSpeeds, Measured

_CLOSE = 1.2  # a transfer within this factor of its estimate changes nothing
_NOISE_S = 0.02  # the delay that a crowded machine may add to any transfer
_TELLING_BYTES = 2**20  # a smaller transfer that is late says more about the machine than about the link
_CONVINCING_S = 0.5  # one slow transfer this long lowers an assumed speed. Otherwise it takes two in a row
# A link that was found slow is avoided, so no transfer could show that it is fast again. So the finding
# expires, after this many times the slow transfer's length. That bounds the cost of trying again.
_KEPT_TIMES, _LEAST_KEPT_S = 20, 10.0


class Transfer(NamedTuple):
    """For how long a node waited for values, and what may have crossed the link meanwhile."""

    from_node: str
    to_node: str
    seconds: float
    least_bytes: float  # that surely crossed in this time
    most_bytes: float  # with all else that was under way to that node
    sent_bytes: float  # all that was under way from the sender, to any node


class _Learned(NamedTuple):
    bytes_per_s: float
    expected: float  # the speed that sweeps alone would suggest
    until: float
    is_mirrored: bool = False  # it was learned from a transfer in the other direction


class Network:
    """Nodes go by Ray's ids."""

    def __init__(self) -> None:
        self.version = 0  # goes up when any speed changes
        self._links = LinkSpeeds()
        self._learned: dict[tuple[str, str], _Learned] = {}
        self._late: dict[tuple[str, str], float] = {}  # pairs whose last transfer was slow, and its speed
        self._lapses_at = math.inf
        self._around = lru_cache(256)(self._links.around)
        self._row = lru_cache(256)(self._make_row)
        self.arrange(())

    def arrange(self, nodes: Sequence[str]) -> None:
        """The order of the nodes in what `seconds` returns."""
        self._columns = {node: column for column, node in enumerate(nodes)}
        self._places = self._links.places(nodes)
        self._row.cache_clear()

    def set_links(self, links: Iterable[Measured]) -> None:
        """A pair that has been measured anew forgets what transfers showed."""
        self._links = LinkSpeeds(links)
        self._around = lru_cache(256)(self._links.around)
        self._learned = {p: old for p, old in self._learned.items() if old.expected == self._expected(*p)[0]}
        self._late = {pair: speed for pair, speed in self._late.items() if pair in self._learned}
        self.arrange(list(self._columns))
        self._changed()

    def seconds(self, node: str, size_bytes: float, outward: bool) -> NDArray[np.float64]:
        """By node: to move a value there from this node, or else from there to this node, on idle links."""
        s_per_byte, latencies_s = self._row(node, outward)
        return size_bytes * s_per_byte + latencies_s

    def port_s(self, node: str, size_bytes: float, outward: bool) -> float:
        """For how long a transfer of this size keeps the node's own link busy."""
        return size_bytes / self._links.port_bytes_per_s(node, outward)

    def bytes_per_s(self, from_node: str, to_node: str) -> float:
        if from_node == to_node:
            return math.inf
        return (self._learned.get((from_node, to_node)) or self._expected(from_node, to_node))[0]

    def observe(self, transfer: Transfer, now: float) -> None:
        """A transfer that shared its link gives only bounds. The estimate moves as far as they demand."""
        sender, receiver, seconds = transfer[:3]
        pair, believed = (sender, receiver), self.bytes_per_s(sender, receiver)
        expected, latency_s = self._expected(*pair)
        least = transfer.least_bytes / max(seconds, 1e-6)
        is_telling = transfer.most_bytes >= _TELLING_BYTES and seconds > 2 * (_NOISE_S + latency_s)
        # The sender may have been busy with others.
        is_telling &= self.port_s(sender, transfer.sent_bytes - transfer.most_bytes, True) < seconds / 2
        most = transfer.most_bytes / (seconds - _NOISE_S - latency_s) if is_telling else math.inf
        until = now + max(_KEPT_TIMES * seconds, _LEAST_KEPT_S)
        if least > _CLOSE * believed:
            self._learn(pair, least, until)
        elif most * _CLOSE < believed:
            is_assumed = sender not in self._links or receiver not in self._links
            if pair in self._late or (is_assumed and seconds > _CONVINCING_S):
                self._learn(pair, max(most, self._late.get(pair, 0.0)), until)
        elif most * _CLOSE < expected and (old := self._learned.get(pair)):
            self._learn(pair, old.bytes_per_s, max(until, old.until))
        if most * _CLOSE < expected:
            self._late[pair] = most
        elif transfer.least_bytes >= _TELLING_BYTES and least * _CLOSE > believed:
            self._late.pop(pair, None)

    def advance(self, now: float) -> None:
        if now >= self._lapses_at:
            self._learned = {pair: each for pair, each in self._learned.items() if each.until > now}
            self._changed()

    def _learn(self, pair: tuple[str, str], speed: float, until: float) -> None:
        is_new, expected = speed != self.bytes_per_s(*pair), self._expected(*pair)[0]
        self._learned[pair] = _Learned(speed, expected, until if speed < expected else math.inf)
        back = self._learned.get(pair[::-1])
        if not all(node in self._links for node in pair) and (back is None or back.is_mirrored):
            expected = self._expected(*pair[::-1])[0]
            self._learned[pair[::-1]] = self._learned[pair]._replace(expected=expected, is_mirrored=True)
        self._changed(is_new)

    def _changed(self, speeds: bool = True) -> None:
        self._lapses_at = min((each.until for each in self._learned.values()), default=math.inf)
        if speeds:
            self._row.cache_clear()
            self.version += 1

    def _expected(self, from_node: str, to_node: str) -> tuple[float, float]:
        (speeds, latencies_s), (place,) = self._around(from_node, True), self._links.places([to_node])
        return float(speeds[place]), float(latencies_s[place])

    def _make_row(self, node: str, outward: bool) -> NDArray[np.float64]:
        speeds, latencies_s = self._around(node, outward)
        row = np.array([1 / speeds[self._places], latencies_s[self._places]])
        for pair, learned in self._learned.items():
            if pair[not outward] == node and pair[outward] in self._columns:
                row[0, self._columns[pair[outward]]] = 1 / learned.bytes_per_s
        if node in self._columns:
            row[:, self._columns[node]] = 0
        return row
