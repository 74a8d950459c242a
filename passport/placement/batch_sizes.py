"""The number of rows in a batch that suits one device, found by timing batches of growing size."""

import math
from collections import deque
from typing import NamedTuple

_GAIN = 0.02  # doubling a batch must save this share per row. Small ones end sooner and need less memory
_QUICK_S = 0.25  # while batches are shorter than this, sizes grow fourfold. After that, twofold
# A batch may take a second, or 20 times as long as one row. By then its fixed cost no longer matters.
_LONGEST_S, _LONGEST_IN_SHORTEST = 1.0, 20
_MOST_BYTES = 2**26  # of a batch and its result: each lane has two under way
# Sizes near the best are tried again in this cycle, in doublings, so that one bad timing does not last.
_RETRIED = (0, 0, 0, 1, 0, 0, 0, -1, 0, 0, 0, 2)
_CLOSE = 1.2  # a size that was slower than the best by this factor, twice, is not tried again
_SAMPLES = 4
_GAP_S = 2e-3  # the most that a lane loses between two batches, while the caller keeps up
_CALLER_SHARE = 0.2  # the caller surely keeps up if serving batches takes at most this share of its time


class _Timing(NamedTuple):
    row_s: float
    rows: int
    seconds: float


class BatchSizer:
    def __init__(self) -> None:
        self.most_rows = math.inf  # that fit in memory
        self._row_bytes = _MOST_BYTES / 2  # it takes a batch of two rows to tell
        self._smallest = math.inf, 0  # a batch's bytes and rows
        self._samples: dict[int, deque[_Timing]] = {}  # by the size's power of two
        self._typical: dict[int, _Timing] = {}
        self._poor: set[int] = set()
        self.runs = self._best = 0
        self.fixed_s = self.row_s = 0.0  # a batch takes fixed_s + rows * row_s: a line through two timings

    @property
    def is_timed(self) -> bool:
        return bool(self._typical)

    def observe(self, rows: int, seconds: float, size_bytes: float, call_s: float) -> None:
        """`call_s` is how long the caller takes to serve all lanes once."""
        power = rows.bit_length() - 1
        samples = self._samples.setdefault(power, deque(maxlen=_SAMPLES))
        samples.append(_Timing(seconds / rows, rows, seconds))
        # The lower median, since a lane's first run is slow.
        typical = self._typical
        typical[power] = sorted(samples)[(len(samples) - 1) // 2]
        costs = {
            power: max(t.seconds + min(call_s, _GAP_S), call_s / _CALLER_SHARE)
            / t.rows
            * (1 + _GAIN) ** power
            for power, t in typical.items()
        }
        self._best = min(costs, key=costs.__getitem__)
        self._poor = {p for p in costs if costs[p] > _CLOSE * costs[self._best] and len(self._samples[p]) > 1}
        best, low = typical[self._best], min(typical.values(), key=lambda timing: timing.seconds)
        slope = (best.seconds - low.seconds) / (best.rows - low.rows) if best.rows > low.rows else best.row_s
        self.fixed_s = min(max(low.seconds - slope * low.rows, 0.0), 0.99 * best.seconds)
        self.row_s = (best.seconds - self.fixed_s) / best.rows
        self._observe_bytes(rows, size_bytes)
        self.runs += 1

    def _observe_bytes(self, rows: int, size_bytes: float) -> None:
        """What every batch carries, such as a column's dictionary, is no reason for small batches."""
        few_bytes, few = self._smallest = min(self._smallest, (size_bytes, rows))
        if rows > few:
            self._row_bytes = (size_bytes - few_bytes) / (rows - few)
        else:
            self._row_bytes = min(self._row_bytes, size_bytes / rows)

    def ran_out_of_memory(self, rows: int) -> None:
        self.most_rows = min(self.most_rows, max(rows // 2, 1))

    def seconds(self, rows: float) -> float:
        return self.fixed_s + rows * self.row_s

    def rows_in(self, seconds: float) -> float:
        return (seconds - self.fixed_s) / self.row_s

    @property
    def rate(self) -> float:
        """Rows a second on one lane, at the best size."""
        return 1 / self._typical[self._best].row_s if self._typical else 0.0

    def size(self) -> int:
        if not self._typical:
            return 1
        longest_s = max(_LONGEST_S, _LONGEST_IN_SHORTEST * self.seconds(1))
        most = min(self.most_rows, self.rows_in(longest_s), _MOST_BYTES / max(self._row_bytes, 1))
        top = max(self._typical)
        if top < self._best + 2 and 2 ** (top + 1) <= most:
            power = top + 1 + (self._typical[top].seconds < _QUICK_S)
        else:
            power = self._best + _RETRIED[self.runs % len(_RETRIED)]
            power = self._best if power in self._poor else power
        return max(int(min(2**power, most)), 1)
