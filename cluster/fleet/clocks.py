"""Translating the times that other nodes report to the caller's clock.

Clocks of two machines may differ by any amount. But a node gets a message after the caller sent it, and
answers before the caller has the answer. Each exchange thus gives a range for the difference.
"""

from dataclasses import dataclass

_ANSWER_S = 1e-3  # an answer's usual journey. A request may take far longer, as it waits for its turn
_MOST_NODES = 10_000


@dataclass(eq=False, slots=True)
class Offset:
    """What to add to a node's times. Later exchanges narrow the range, which improves earlier times too."""

    least_s: float
    most_s: float
    seconds: float = 0.0


class Clocks:
    def __init__(self) -> None:
        self._by_node: dict[str, Offset] = {}

    def offset(self, node: str, sent: float, arrived: float, answered: float, received: float) -> Offset:
        """`arrived` and `answered` are on the node's clock, the other two on the caller's."""
        least_s, most_s = sent - arrived, received - answered
        offset = self._by_node.get(node)
        if offset is None or least_s > offset.most_s or most_s < offset.least_s:  # the clocks have drifted
            if len(self._by_node) > _MOST_NODES:
                self._by_node.clear()
            offset = self._by_node[node] = Offset(least_s, most_s)
        elif least_s <= offset.least_s and most_s >= offset.most_s:
            return offset
        offset.least_s, offset.most_s = max(least_s, offset.least_s), min(most_s, offset.most_s)
        offset.seconds = max((offset.least_s + offset.most_s) / 2, offset.most_s - _ANSWER_S)
        return offset
