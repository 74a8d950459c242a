"""Sampling latencies: in interleaved rounds, so that a passing disturbance is spread over all cells."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

MIN_ROUNDS, MAX_ROUNDS = 3, 25
_MIN_SAMPLE_S = 200e-6  # shorter runs are repeated within a sample, to outweigh the timer
_MAX_REPEATS = 32
_SHORT_S = 5e-3  # a shorter run depends on what the caches hold
_BURST = 3
_TIGHT = 0.002  # standard error of the median, relative
_TIGHT_SAMPLES = 7
_QUIET_S = 0.01  # the system may count a running thread's time only this often


@dataclass
class Series:
    """The samples of one cell. Warm-up runs are never among them."""

    label: str
    timer: Callable[[int], float]  # seconds for so many runs in a row
    samples: list[float] = field(default_factory=list)
    error: Exception | None = None
    cost_s: float = 0.0  # of its last turn
    _repeats: int = 0  # 0 until calibrated

    @property
    def median_s(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread_s(self) -> float:
        """Half the interquartile range."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2

    @property
    def is_tight(self) -> bool:
        count = len(self.samples)
        # For normal noise the median's standard error is 1.86 half-ranges over the root of the count.
        return count >= _TIGHT_SAMPLES and 1.86 * self.spread_s / math.sqrt(count) <= _TIGHT * self.median_s

    def take_turn(self) -> None:
        first_s = self.timer(1)
        if first_s >= _SHORT_S and (not self.samples or self.median_s >= _SHORT_S):
            self.samples.append(first_s)
            return
        if not self._repeats:
            self._repeats = min(math.ceil(_MIN_SAMPLE_S / max(self.timer(1), 1e-9)), _MAX_REPEATS)
        self.samples += [self.timer(self._repeats) / self._repeats for _ in range(_BURST)]


def sample(
    cells: Sequence[Series], budget_s: float, clock: Callable[[], float] = time.perf_counter
) -> Iterator[tuple[float, Series]]:
    """Take MIN_ROUNDS turns of each cell, then more of the loose ones for `budget_s`.

    Before each turn it yields the share that is done and the cell, so that a crash can be blamed on it.
    """
    for round_ in range(MIN_ROUNDS):
        for index, cell in enumerate(cells):
            if not cell.error:
                yield 0.6 * (round_ + index / len(cells)) / MIN_ROUNDS, cell
                _turn(cell, clock)
    end = clock() + budget_s
    for _ in range(MAX_ROUNDS - MIN_ROUNDS):
        loose = [cell for cell in cells if not cell.error and not cell.is_tight]
        for cell in loose:
            left_s = end - clock()
            # A slow cell must not eat the time of many quick ones.
            if cell.cost_s <= left_s * min(1, 4 / len(loose)):
                yield 1 - 0.4 * left_s / budget_s, cell
                _turn(cell, clock)


def median_time(timer: Callable[[int], float], turns: int = 3) -> float:
    """The latency of something that is not a cell, such as a copy."""
    timer(1)
    series = Series("", timer)
    for _ in range(turns):
        series.take_turn()
    return series.median_s


def wall_time(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return time.perf_counter() - start


def wait_until_quiet(patience_s: float = 0.5) -> None:
    """Until this process's other threads have stopped spinning."""
    give_up = time.monotonic() + patience_s
    while time.monotonic() < give_up:
        used_s = time.process_time()
        time.sleep(_QUIET_S)
        if time.process_time() - used_s < _QUIET_S / 4:
            return


def _turn(cell: Series, clock: Callable[[], float]) -> None:
    start = clock()
    try:
        cell.take_turn()
    except Exception as error:
        cell.error = error
    cell.cost_s = clock() - start
