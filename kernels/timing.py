"""Sampling latencies. Cells take turns in rounds, so that a brief disturbance is spread over all of them.

A cell is one kernel on one problem. A turn gives it one sample, or a few if its runs are short.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from passport.kernels.contention import Contention, Crowds

MIN_ROUNDS, MAX_ROUNDS = 3, 25
_MIN_SAMPLE_S = 200e-6  # shorter runs are repeated within a sample, to outweigh the timer
_MAX_REPEATS = 32
_SHORT_S = 5e-3  # a shorter run depends on what the caches hold
_BURST = 3
_TIGHT = 0.002  # standard error of the median, relative
_TIGHT_SAMPLES = 7
_UNSTEADY = 0.1  # spread, relative
_QUIET_S = 0.01  # the system may count a running thread's time only this often

_Mark = tuple[int, int]  # how many samples and turns a series had


@dataclass(eq=False)
class Series:
    """The samples of one cell. Warm-up runs are never among them."""

    label: str
    timer: Callable[[int], float]  # seconds for so many runs in a row
    threads: int = 0
    samples: list[float] = field(default_factory=list)  # clean, or not judged yet
    disturbed: list[float] = field(default_factory=list)
    turns: int = 0  # how many turns gave `samples`
    error: Exception | None = None
    cost_s: float = 0.0  # of its last turn
    _repeats: int = 0  # 0 until calibrated

    @property
    def lacks_clean(self) -> bool:
        return len(self.samples) < MIN_ROUNDS

    @property
    def kept(self) -> list[float]:
        """The disturbed samples count only while there are too few others."""
        return self.samples + self.disturbed if self.lacks_clean else self.samples

    @property
    def is_shared(self) -> bool:
        """A minority of disturbed samples cannot move the median beyond the clean ones."""
        return self.lacks_clean and len(self.disturbed) >= len(self.samples)

    @property
    def median_s(self) -> float:
        return statistics.median(self.kept)

    @property
    def spread_s(self) -> float:
        """Half the interquartile range."""
        if len(self.kept) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.kept, method="inclusive")
        return (high - low) / 2

    @property
    def is_doubtful(self) -> bool:
        return self.lacks_clean or self.spread_s > _UNSTEADY * self.median_s

    @property
    def is_tight(self) -> bool:
        """Whether the median is known well enough to stop sampling."""
        count = len(self.samples)
        # For normal noise, the median's standard error is 1.86 * spread / sqrt(count).
        return count >= _TIGHT_SAMPLES and 1.86 * self.spread_s / math.sqrt(count) <= _TIGHT * self.median_s

    def take_turn(self) -> None:
        self.turns += 1
        first_s = self.timer(1)
        if first_s >= _SHORT_S and (not self.samples or self.median_s >= _SHORT_S):
            self.samples.append(first_s)
            return
        if not self._repeats:
            self._repeats = min(math.ceil(_MIN_SAMPLE_S / max(self.timer(1), 1e-9)), _MAX_REPEATS)
        self.samples += [self.timer(self._repeats) / self._repeats for _ in range(_BURST)]

    def set_aside(self, since: _Mark) -> None:
        self.disturbed += self.samples[since[0] :]
        del self.samples[since[0] :]
        self.turns = min(self.turns, since[1])
        if not self.samples:
            self._repeats = 0  # the calibration was disturbed too


class Sampler:
    """Gives the cells of one device their turns, and sets aside the samples that were disturbed.

    Contention is known only as an average over a stretch of time. So the stretches before and after a
    disturbed one are set aside too: the other process may have run for a small part of them.
    """

    def __init__(self, contention: Contention, clock: Callable[[], float] = time.perf_counter) -> None:
        self._contention = contention
        self._clock = clock
        # The cells of the open stretch and of the one before, as they were when they entered it.
        self._open: dict[Series, _Mark] = {}
        self._before: dict[Series, _Mark] = {}
        self._crowded_before: Crowds = lambda threads: False
        self._looked_at = 0.0

    def sample(self, cells: Sequence[Series], budget_s: float) -> Iterator[tuple[float, Series]]:
        """Take MIN_ROUNDS turns of each new cell, then more of the imprecise ones for `budget_s`.

        Before each turn it yields the share that is done and the cell, so that a crash can be blamed on it.
        """
        self._contention.begin()
        self._looked_at = self._clock()
        new = [cell for cell in cells if not cell.kept]
        for round_ in range(MIN_ROUNDS):
            for index, cell in enumerate(new):
                if not cell.error:
                    yield 0.6 * (round_ + index / len(new)) / MIN_ROUNDS, cell
                    self._turn(cell)
        end = self._clock() + budget_s
        while True:
            idle = True
            for cell, claimants in _next_round(cells):
                left_s = end - self._clock()
                # A slow cell must not eat the time of many quick ones.
                if cell.cost_s < left_s * min(1, 4 / claimants):
                    yield 1 - 0.4 * left_s / budget_s, cell
                    self._turn(cell)
                    idle = False
            if idle and not self.settle():
                return

    def settle(self) -> bool:
        """Judge the turns that have not been judged yet. True if any was disturbed."""
        if not self._open:
            return False
        crowds = self._contention.look()
        self._looked_at = self._clock()
        spoiled = [(cell, mark) for cell, mark in self._before.items() if crowds(cell.threads)]
        spoiled += [
            (cell, mark)
            for cell, mark in self._open.items()
            if crowds(cell.threads) or self._crowded_before(cell.threads)
        ]
        for cell, mark in spoiled:
            cell.set_aside(mark)
        self._open, self._before, self._crowded_before = {}, self._open, crowds
        return bool(spoiled)

    def _turn(self, cell: Series) -> None:
        self._open.setdefault(cell, (len(cell.samples), cell.turns))
        start = self._clock()
        try:
            cell.take_turn()
        except Exception as error:
            cell.error = error
        cell.cost_s = self._clock() - start
        if self._clock() - self._looked_at >= self._contention.window_s:
            self.settle()


def _next_round(cells: Sequence[Series]) -> list[tuple[Series, int]]:
    """The cells that need a turn, each with how many cells share the time left. Doubtful ones go first."""
    loose = [cell for cell in cells if not cell.error and cell.turns < MAX_ROUNDS and not cell.is_tight]
    doubtful: list[Series] = []
    others: list[Series] = []
    for cell in loose:
        (doubtful if cell.is_doubtful else others).append(cell)
    return [(cell, len(doubtful)) for cell in doubtful] + [(cell, len(loose)) for cell in others]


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
    """Wait until this process's other threads have stopped spinning."""
    give_up = time.monotonic() + patience_s
    while time.monotonic() < give_up:
        used_s = time.process_time()
        time.sleep(_QUIET_S)
        if time.process_time() - used_s < _QUIET_S / 4 and _runnable_threads() <= 1:
            return


def _runnable_threads() -> int:
    """Linux only; includes this thread. It also finds a spinning thread that gets no CPU time."""
    count = 0
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # it has ended
            count += path.read_bytes().rpartition(b")")[2].startswith(b" R")
    return count
