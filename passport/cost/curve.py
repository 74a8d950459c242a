"""Latency against size, through measured points."""

from bisect import bisect_left
from collections.abc import Collection, Mapping


class Curve:
    """Interpolates linearly between measured points, with work (size ** exponent) as the x axis.

    That is exact for a fixed overhead plus a rate. The rate may differ between points, as it does when the
    data outgrows a cache.
    """

    def __init__(
        self, points: Mapping[int, float], exponent: float = 1.0, doubtful: Collection[int] = ()
    ) -> None:
        self._doubtful = doubtful
        self.points = dict(sorted(points.items()))
        self._exponent = exponent
        self._work = [float(size) ** exponent for size in self.points]
        self._seconds = list(self.points.values())
        self._overhead_s = 0.0
        if len(points) > 1:
            rate = max(self._seconds[1] - self._seconds[0], 0) / (self._work[1] - self._work[0])
            self._overhead_s = min(max(self._seconds[0] - rate * self._work[0], 0), *self._seconds)

    def __call__(self, size: float) -> float:
        work = float(size) ** self._exponent
        right = bisect_left(self._work, work)
        if right in (0, len(self._work)):
            nearest = 0 if right == 0 else -1
            return self._overhead_s + (self._seconds[nearest] - self._overhead_s) * work / self._work[nearest]
        share = (work - self._work[right - 1]) / (self._work[right] - self._work[right - 1])
        return self._seconds[right - 1] + share * (self._seconds[right] - self._seconds[right - 1])

    def is_doubtful(self, size: float) -> bool:
        """Whether the answer at that size rests on a doubtful point."""
        if not self._doubtful or size in self.points:
            return size in self._doubtful
        sizes = list(self.points)
        right = bisect_left(sizes, size)
        overhead = sizes[:2] if right in (0, len(sizes)) else []
        return any(each in self._doubtful for each in overhead + sizes[max(right - 1, 0) : right + 1])
