"""Which large values are on their way between nodes, and what the time that they took says of the links."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from passport.cluster.runtime.ray_internals import locations_of
from passport.cost.network import Transfer
from passport.placement import messages as m
from passport.placement.values import Facts, State, Value
from passport.placement.view import PlannerView

_Port = tuple[str, bool]  # a node, and whether it is the link out of it


class Fetch(NamedTuple):
    """Values that one node asks for at once."""

    node_id: str
    values: list[Facts]
    sender: str  # empty unless one node has them all, and no other has any
    is_located: bool  # Ray says that they are not there yet
    ended_bytes: tuple[int, int]  # before it began: into that node, and out of the sender
    expected_s: float = 0.0  # with all else that is under way to that node

    @property
    def size_bytes(self) -> int:
        return sum(facts.size_bytes for facts in self.values)


class Transfers:
    def __init__(self, view: PlannerView, tell: Callable[[m.Event], None]) -> None:
        self._view = view
        self._tell = tell
        self._begun: Counter[_Port] = Counter()  # bytes, ever
        self._ended: Counter[_Port] = Counter()

    def begin(self, values: Iterable[Value], node_id: str) -> Fetch | None:
        """None if the node has all of them."""
        lacking = {
            value.data: facts
            for value in values
            if (facts := value.facts) and facts.nodes and node_id not in facts.nodes
            if value.state is State.DONE and not facts.on_card
        }
        if not lacking:
            return None
        # Other tasks and other jobs may have made copies that the graph does not know of.
        located = {ref: at["node_ids"] for ref, at in locations_of(list(lacking)).items() if at["node_ids"]}
        holders = {ref: located.get(ref, facts.nodes) for ref, facts in lacking.items()}
        holders = {ref: nodes for ref, nodes in holders.items() if node_id not in nodes}
        if not holders:
            return None
        senders = {node for nodes in holders.values() for node in nodes}
        slowest = min(self._view.bytes_per_s(node, node_id) for node in islice(senders, 4))
        sender = senders.pop() if len(senders) == 1 else ""
        ended = self._ended[node_id, False], self._ended[sender, True]
        fetch = Fetch(
            node_id, [lacking[ref] for ref in holders], sender, holders.keys() <= located.keys(), ended
        )
        for facts in fetch.values:
            facts.fetches[node_id] = facts.fetches.get(node_id, 0) + 1
        self._count(self._begun, fetch)
        return fetch._replace(expected_s=(self._begun[node_id, False] - ended[0]) / slowest)

    def end(self, fetch: Fetch, seconds: float | None) -> None:
        """`seconds` is how long the node waited for them, if all came."""
        self._count(self._ended, fetch)
        if seconds is not None:
            # A value that the node asked for twice is left out: it may have come before the clock started.
            own = [f.size_bytes for f in fetch.values if fetch.is_located and f.fetches[fetch.node_id] == 1]
            most = self._begun[fetch.node_id, False] - fetch.ended_bytes[0]
            sent = self._begun[fetch.sender, True] - fetch.ended_bytes[1]
            self._tell(m.Transferred(Transfer(fetch.sender, fetch.node_id, seconds, sum(own), most, sent)))

    def _count(self, counter: Counter[_Port], fetch: Fetch) -> None:
        counter.update(dict.fromkeys([(fetch.node_id, False), (fetch.sender, True)], fetch.size_bytes))
