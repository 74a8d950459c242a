"""Learns how a function's real time differs from the passport's latency for its kernel class.

Values are natural logarithms of ratios. A residual is the log of measured time over expected time.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field

from passport.model.classes import size_class

DEADBAND = math.log(1.3)  # a smaller residual counts as noise
_MEMORY = 10  # runs that an estimate averages over
_STREAK = 3


@dataclass(order=True)
class Point:
    """The correction learned for one function, at one size class, on one model of device."""

    log_size: float
    value: float = field(default=0.0, compare=False)
    runs: int = field(default=0, compare=False)  # 0 while only warm-up runs were seen: a guess
    output_bytes: float = field(default=0.0, compare=False)
    unsaved_runs: int = field(default=0, compare=False)
    unsaved_s: float = field(default=0.0, compare=False)

    def nudge(self, residual: float) -> None:
        self.runs += 1
        # Once settled, one outlier must not move it far. A lasting change shows in Health instead.
        self.value += (residual if self.runs <= _STREAK else max(-0.5, min(residual, 0.5))) / min(
            self.runs, _MEMORY
        )


class Correction:
    """The correction at any size: interpolated between the points seen so far, extrapolated beyond them."""

    def __init__(self, default_slope: float) -> None:
        self._default_slope = default_slope
        self.by_class: dict[int, Point] = {}
        self._points: list[Point] = []

    def add(self, size: float, point: Point) -> Point:
        self.by_class[size_class(size)] = point
        insort(self._points, point)
        return point

    def __call__(self, size: float) -> float:
        x, points = math.log(size), self._points
        right = bisect_left(points, x, key=lambda point: point.log_size)
        if 0 < right < len(points):
            low, high = points[right - 1], points[right]
            return low.value + (high.value - low.value) * (x - low.log_size) / (high.log_size - low.log_size)
        edge, span = points[0 if right == 0 else -1], points[-1].log_size - points[0].log_size
        slope = self._default_slope
        if span > 1:
            slope = max(-1.0, min((points[-1].value - points[0].value) / span, 3.0))
            if not self._default_slope and right and slope < 0:
                slope = 0.0  # that fall was a fixed overhead fading, and it does not go on
        return edge.value + slope * (x - edge.log_size)


class Health:
    """One function's pace on one device: how much slower or faster than expected it runs just now.

    Three unexpected times in a row, all slow or all fast, set the pace. One normal run clears it.
    """

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_STREAK)
        self.pace = 0.0
        self.slow_runs = 0  # in a row
        self.last_run = self.slow_since = 0  # run numbers, counted across all devices

    def observe(self, residual: float, run: int) -> None:
        self._recent.append(residual)
        self.last_run, self.slow_runs = run, (self.slow_runs + 1) * (residual > 2 * DEADBAND)
        if self.slow_runs <= _STREAK:
            self.slow_since = run
        if len(self._recent) == _STREAK:
            least, most = min(self._recent), max(self._recent)
            self.pace = least if least > DEADBAND else most if most < -DEADBAND else 0.0
