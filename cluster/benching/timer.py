"""The actor that times a function on one device. It calls it through a lane, just as a Fleet would."""

import contextlib
import io
import math
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray

from passport.cluster.benching.agreement import difference
from passport.cluster.benching.subject import Subject
from passport.cluster.lanes.cpu import CpuLane
from passport.cluster.lanes.gpu import GpuLane
from passport.cluster.lanes.watchdog import Progress
from passport.cluster.nodes.describe import describe_with_cupy
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.shipping import digest_of
from passport.cluster.tasks.values import Packed, pack
from passport.kernels import timing
from passport.kernels.contention import contention_on
from passport.model.errors import TaskError
from passport.model.records import Device

_BUDGET_S = 1.0  # for samples beyond the first three rounds
STEP_S = 0.25  # a step begins no run after this
_CHECKING_S = 0.25  # for comparing later results with the first
_HINTS = {
    "read-only": "(array arguments are read-only: copy one before you change it)",
    "FileNotFoundError": "(data files are not sent along, unless you give a working directory)",
}


class Timing(NamedTuple):
    latency_s: float
    round_trip_s: float
    spread_s: float
    samples: int
    shared: bool
    output_bytes: int


class Answer(NamedTuple):
    digest: bytes | None  # of the first result. None if that cannot be pickled
    varies: str | None  # how a later result differed from it


class _KeepingResults(CpuLane):
    """No result leaves the process."""

    result: Packed | None = None

    def _deliver(self, value: Any, progress: Progress, index: int) -> tuple[int, Any, int]:
        self.result = None
        with contextlib.suppress(Exception):  # it can be timed all the same
            self.result = self._packer().pack(value)
        return wire.PARKED, None, self.result.size_bytes if self.result else 0


class _GpuLane(_KeepingResults, GpuLane):
    pass


class _Silence(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class Timer:
    def __init__(self, *gpu_settings: Any) -> None:
        """The settings are a GPU lane's. A CPU has none."""
        self._lane = _GpuLane("", *gpu_settings) if gpu_settings else _KeepingResults("")
        self._turn = 0

    describe = staticmethod(describe_with_cupy)

    def hello(self) -> tuple[int, str | None, str | None]:
        return self._lane.hello()

    def load(self, subject: Subject, device: Device, tolerance: float) -> None:
        """Imports, `setup` and fetching the arguments."""
        self._device, self._tolerance = device, tolerance
        for sources in reversed(subject.sources):
            sources.provide()
        if not ray.get_runtime_context().runtime_env.get("working_dir"):
            with contextlib.suppress(OSError):  # this node lacks it
                os.chdir(subject.folder)
        args, kwargs = subject.args, subject.kwargs
        has_objects = any(isinstance(each, tuple) for each in (*args, *kwargs.values()))
        call = subject.programs[device.device_kind], args, kwargs, has_objects, 0
        self._batch = wire.Batch(0, [call], subject.work.cores, 0, False, (), b"", 0, [])
        if receipt := self._lane.prepare(self._batch)[0]:
            _check(receipt)

    def warm_up(self) -> None:
        """The first run may compile, so its time is not kept."""
        self._run()
        self._first = (result := self._result()) and result.frozen()
        self._varies: str | None = None
        self._checking_s = 0.0
        self._steps = self._sample()

    def advance(self) -> tuple[Timing, Answer] | None:
        """One step, so that the caller notices a run that hangs."""
        until = time.perf_counter() + STEP_S
        with contextlib.redirect_stdout(_Silence()):
            while not (outcome := next(self._steps)) and time.perf_counter() < until:
                pass
        return outcome

    def first_result(self) -> Packed | None:
        return self._first

    def rate(self, seconds: float) -> float:
        """Runs a second, while other processes do the same on the other cores."""
        runs, used_s, until = 0, 0.0, time.perf_counter() + seconds
        with contextlib.redirect_stdout(_Silence()):
            while not runs or time.perf_counter() < until:
                runs, used_s = runs + 1, used_s + self._run()[0]
        return runs / used_s

    def _run(self) -> tuple[float, float]:
        """Its seconds alone, and with the copies of its arguments and its result."""
        self._lane.result = None
        (receipt,) = self._lane.run(self._batch._replace(turn=self._turn))[1]
        self._turn += 1
        self._receipt = _check(receipt)
        return max(receipt[2], 1e-9), max(receipt[3], 1e-9)

    def _result(self) -> Packed | None:
        return pack(self._receipt[1]) if self._receipt[0] == wire.VALUE else self._lane.result

    def _sample(self) -> Iterator[tuple[Timing, Answer] | None]:
        # The series times whole runs, since those use up the budget. Each sample's computing part is noted.
        computing_s: dict[float, float] = {}

        def timer(repeats: int) -> float:
            alone_s, whole_s = map(math.fsum, zip(*(self._run() for _ in range(repeats)), strict=True))
            computing_s[whole_s / repeats] = alone_s / repeats
            return whole_s

        is_cpu = self._device.device_kind == "cpu"
        series = timing.Series("", timer, self._batch.threads * is_cpu)
        for _ in timing.Sampler(contention_on(self._device)).sample([series], _BUDGET_S):
            self._compare()
            yield None
        if series.error:
            raise series.error
        self._compare()
        alone = timing.Series("", timer, samples=[computing_s[sample] for sample in series.kept])
        round_trip_s = alone.median_s if is_cpu else series.median_s
        times = alone.median_s, round_trip_s, alone.spread_s
        answer = Answer(self._first and digest_of(self._first), self._varies)
        yield Timing(*times, len(alone.samples), series.is_shared, self._receipt[4]), answer

    def _compare(self) -> None:
        if self._varies or self._turn == 1 or self._checking_s > _CHECKING_S:
            return
        began = time.perf_counter()
        if self._first and (result := self._result()):
            with contextlib.suppress(Exception):  # the caller will say that it cannot be compared
                self._varies = difference(self._first.open(), result.open(), self._tolerance)
        self._checking_s += time.perf_counter() - began


def _check(receipt: wire.Receipt) -> wire.Receipt:
    if receipt[0] == wire.INPUT_MISSING:
        raise TaskError("an argument did not reach the node in time")
    if receipt[0] >= wire.RAISED:
        summary = receipt[1].summary.partition(" Send your own code along")[0]  # advice for a Fleet
        raise TaskError(" ".join([summary, *(hint for sign, hint in _HINTS.items() if sign in summary)]))
    return receipt
