"""Steps and ramps in one series of latencies.

A cut is a place where the level changes. Many cuts are proposed, on a copy of the series without spikes.
Then the weakest is dropped, until all that remain stand out from the noise. All values are logarithms.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from passport.model.compiling import jit
from passport.model.errors import UsageError

_SHORTEST = 3  # sweeps at a level. Fewer are a spike
# A change must pass both a least size and a multiple of the noise. Each is higher for a short level, since
# noise comes in bursts.
_FLOOR, _FLOOR_IF_SHORT = 0.0124, 0.014
_DEVIATIONS, _DEVIATIONS_IF_SHORT = 1.45, 1.3
_IF_PASSED = 3.5  # and more again, for a level that has come and gone
_IF_YOUNG = 24.0  # few sweeps say little of the noise


class Change(NamedTuple):
    index: int  # type: ignore[assignment]  # the first sweep at the new level, or on the way to it
    ratio: float  # new ÷ old
    kind: str = "step"  # or "ramp"


def find_changes(latencies: Sequence[float] | Any) -> list[Change]:
    """Lasting changes in either direction, oldest first. None and NaN stand for sweeps without a value."""
    try:
        values = np.asarray(latencies if hasattr(latencies, "__len__") else list(latencies), np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"latencies must be a sequence of numbers: {error}") from None
    if values.ndim != 1:
        raise UsageError(f"latencies must be one series, not an array of shape {values.shape}")
    bad, found = _find(np.ascontiguousarray(values))
    if bad >= 0:
        raise UsageError(f"a latency must be above 0 and finite, but number {bad} is {values[bad]}")
    return [Change(int(i), math.exp(step), "ramp" if ramp else "step") for i, step, ramp in found.tolist()]


@jit(exact=True)
def _median(x: Any, scratch: Any) -> float:
    """By selection, in place of numba's own, which allocates and takes seconds to compile."""
    n = len(x)
    for i in range(n):
        scratch[i] = x[i]
    low, high, middle = 0, n - 1, n // 2
    while low < high:
        pivot, below = scratch[(low + high) // 2], low
        for i in range(low, high + 1):  # with no branch to mispredict
            scratch[i], scratch[below] = scratch[below], scratch[i]
            below += scratch[below] < pivot
        if middle < below:
            high = below - 1
            continue
        low = below
        for i in range(below, high + 1):
            scratch[i], scratch[low] = scratch[low], scratch[i]
            low += scratch[low] == pivot
        if middle < low:
            break
    lower = -np.inf
    for i in range(middle + n % 2):
        lower = max(lower, scratch[i])
    return (lower + scratch[middle]) / 2


@jit(exact=True)
def _despiked(x: Any) -> Any:
    """The running median of five, which keeps a step where it is."""
    smooth = np.empty(len(x))
    for i in range(len(x)):
        first = min(max(i - 2, 0), len(x) - 5)
        a, b, c, d, e = x[first], x[first + 1], x[first + 2], x[first + 3], x[first + 4]
        low, high = max(min(a, b), min(c, d)), min(max(a, b), max(c, d))
        smooth[i] = max(min(low, high), min(max(low, high), e))
    return smooth


@jit(exact=True)
def _split(sums: Any, start: int, stop: int) -> tuple[int, float]:
    """The cut that lowers the squared error most, and by how much."""
    best, most, mean = 0, 0.0, (sums[stop] - sums[start]) / (stop - start)
    for cut in range(start + _SHORTEST, stop - _SHORTEST + 1):
        gap = sums[cut] - sums[start] - mean * (cut - start)
        gain = gap * gap * (stop - start) / ((cut - start) * (stop - cut))
        if gain > most:
            best, most = cut, gain
    return best, most


@jit(exact=True)
def _propose(sums: Any, noise: float, edges: Any) -> int:
    """Fills `edges` from 0 to the end, and returns the number of levels between them."""
    count, start, pending = 0, 0, [len(sums) - 1]
    edges[0], least = 0, 2 * max(_FLOOR, _DEVIATIONS * noise) ** 2
    while pending:
        cut, gain = _split(sums, start, pending[-1])
        if gain > least:
            pending.append(cut)
        else:
            count += 1
            edges[count] = start = pending.pop()
    return count


@jit(exact=True)
def _strength(edges: Any, levels: Any, count: int, i: int, noise: float) -> float:
    """How clear the cut before level `i` is. A cut is kept if this is at least 1."""
    step, doubt = levels[i] - levels[i - 1], 0.0
    for side in (i - 1, i):
        passed = (
            0 < side < count - 1 and (levels[side] - levels[side - 1]) * (levels[side + 1] - levels[side]) < 0
        )
        doubt += (1 + _IF_PASSED * passed) * _SHORTEST / (edges[side + 1] - edges[side])
    deviations = (_DEVIATIONS + _DEVIATIONS_IF_SHORT * doubt) * (1 + (_IF_YOUNG / edges[count]) ** 2 / 2)
    return abs(step) / max(_FLOOR + _FLOOR_IF_SHORT * doubt, deviations * noise)


@jit(exact=True)
def _prune(x: Any, sums: Any, edges: Any, levels: Any, count: int, noise: float, scratch: Any) -> int:
    while count > 1:
        weakest, least = 0, 1.0
        for i in range(1, count):
            strength = _strength(edges, levels, count, i, noise)
            if strength < least:
                weakest, least = i, strength
        if not weakest:
            break
        count -= 1
        for i in range(weakest, count + 1):
            edges[i], levels[i] = edges[i + 1], levels[i + 1]
        for i in (weakest - 1, weakest):  # its neighbours may now lie better elsewhere
            if 0 < i < count:
                edges[i] = _split(sums, edges[i - 1], edges[i + 1])[0] or edges[i]
        for i in range(max(weakest - 2, 0), min(weakest + 1, count)):
            levels[i] = _median(x[edges[i] : edges[i + 1]], scratch)
    return count


@jit(exact=True)
def _exact(x: Any, cut: int, old: float, new: float) -> int:
    """Refine a cut's place on the raw values. In the copy without spikes, a nearby spike can shift it."""
    best, least = cut, np.inf
    for candidate in (cut, cut - 1, cut + 1):
        misfits = 0.0
        for j in range(cut - 1, cut + 1):
            is_spike = abs(x[j] - new) > 1.5 * abs(new - old) and abs(x[j] - old) > 1.5 * abs(new - old)
            misfits += not is_spike and (abs(x[j] - new) < abs(x[j] - old)) != (j >= candidate)
        if misfits < least:
            best, least = candidate, misfits
    return best


@jit(exact=True)
def _find(values: Any) -> tuple[int, Any]:
    """The place of a bad value or -1, and rows of index, step and whether it is a ramp."""
    x, places, n = np.empty(len(values)), np.empty(len(values), np.int64), 0
    found, changes = np.empty((len(values) // _SHORTEST, 3)), 0
    for i, value in enumerate(values):
        if value <= 0 or value == np.inf:
            return i, found[:0]
        if value == value:
            x[n], places[n], n = math.log(value), i, n + 1
    if n < 2 * _SHORTEST:
        return -1, found[:0]
    x, scratch, gaps, sums = x[:n], np.empty(n), np.empty(n), np.zeros(n + 1)
    for i, value in enumerate(_despiked(x)):
        sums[i + 1], gaps[i] = sums[i] + value - x[0], abs(x[i] - x[i - 1])
    noise = 1.048 * _median(gaps[1:], scratch)
    edges, levels = np.empty(n + 2, np.int64), np.empty(n + 2)
    count = _propose(sums, noise, edges)
    if count == 1:
        return -1, found[:0]
    for i in range(count):
        levels[i] = _median(x[edges[i] : edges[i + 1]], scratch)
    count = _prune(x, sums, edges, levels, count, noise, scratch)
    # Neighbouring sweeps are alike, so their differences understate the noise around a level.
    for i in range(count):
        for j in range(edges[i], edges[i + 1]):
            gaps[j] = abs(x[j] - levels[i])
    count = _prune(x, sums, edges, levels, count, max(noise, 1.4826 * _median(gaps, scratch)), scratch)

    for i in range(1, count):
        step, start, half = levels[i] - levels[i - 1], edges[i - 1], (edges[i] - edges[i - 1] + 1) // 2
        earlier = levels[i - 1] - levels[i - 2] if i > 1 else 0.0
        slope = _median(x[edges[i] - half : edges[i]], scratch) - _median(x[start : start + half], scratch)
        # The level between two stairs of a ramp slopes too. That between two steps is flat.
        doubt = 3 * noise / math.sqrt(half) if half <= 8 else 0.0  # a short level hides its slope
        if earlier * step > 0 and slope / step + doubt / abs(step) > 0.15 * min(earlier / step, 1):
            found[changes - 1, 1] += step
            found[changes - 1, 2] = 1
        else:
            found[changes, 0], found[changes, 1], found[changes, 2] = (
                places[_exact(x, edges[i], levels[i - 1], levels[i])],
                step,
                0,
            )
            changes += 1
    return -1, found[:changes]
