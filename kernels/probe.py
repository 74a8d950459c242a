"""Measuring one device: check every cell's answer, then time them all."""

import os
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from passport.kernels import catalogue, cores, gpus, timing
from passport.kernels.backend import Call, Run, Session
from passport.kernels.buffers import DeviceBuffers, HostBuffers, data_bytes, output_bytes
from passport.kernels.catalogue import Planned, describe_failure
from passport.kernels.contention import contention_on
from passport.kernels.gpu_readings import Watching
from passport.kernels.host import cpu_health, free_memory_bytes, usable_cores
from passport.kernels.verify import Reference
from passport.model.classes import BUILT_IN_CLASSES, CLASSES
from passport.model.examination import wrong_result
from passport.model.panel import Panel
from passport.model.records import (
    Bandwidths,
    Cell,
    Device,
    DeviceReport,
    Health,
    Measurement,
    Reading,
    Status,
)

_COPY_BYTES = 2**28  # the size of the streaming references, and well past any cache
# A problem's data, its float64 reference and a library's temporaries, against the data alone.
_HOST_FOOTPRINT, _DEVICE_FOOTPRINT = 2.5, 2.0
_PROCESS_BYTES = 2**30  # of a prober with its libraries
_MOST_HELPERS = 8  # threads for the references. More would only queue for the GIL
_TROUBLES: tuple[Status, ...] = ("wrong", "failed", "timeout")
_INTERIM_S = 1.0  # between interim reports, which take milliseconds to make and send


class Stage(IntEnum):
    """What a step does, which decides what may run beside it."""

    PREPARING = 0  # nothing is timed
    TIMING_GPU = 1  # by the card's own clock
    TIMING_HOST = 2
    SOAKING = 3


_Steps = Iterator[tuple[float, str, Stage]]


class Progress(NamedTuple):
    share: float  # of the work that is done
    doing: str  # the next step
    stage: Stage = Stage.PREPARING  # of the next step
    interim: DeviceReport | None = None  # now and then: the report to keep if the probe dies


@dataclass
class _Checked:
    cell: Cell
    error: float
    series: timing.Series
    copied: tuple[int, ...]  # the bytes of each array that a round trip copies


def label(cell: Cell) -> str:
    return f"{cell.problem} ({cell.backend} {cell.kernel})"


def to_the_end(steps: Generator[Progress, None, DeviceReport]) -> DeviceReport:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def probes_at_once(panel: Panel) -> int:
    """How many devices may be probed at once. Each needs a core, and memory for inputs and references."""
    if any(probe.kernel_class not in BUILT_IN_CLASSES for probe in panel.probes):
        return 1  # only a plugin knows their size, and the caller must not crash with it
    largest = max(data_bytes(problem) for probe in panel.probes for problem in probe.problems())
    each_bytes = _PROCESS_BYTES + 2 * _COPY_BYTES + _HOST_FOOTPRINT * largest
    return max(min(usable_cores(), int(free_memory_bytes() / 2 / each_bytes)), 1)


class Prober:
    """`steps` does the work. It pauses before each run of a kernel, so that a caller can watch it."""

    def __init__(
        self,
        device: Device,
        panel: Panel,
        time_limit_s: float,
        host_cores: int = 1,
        holders: Collection[int] = (),
    ) -> None:
        """`host_cores` may compute the references for a GPU. `holders` are idle processes on it."""
        self._device = device
        self._panel = panel
        self._holders = holders
        self.allow(time_limit_s)
        self._cores = device.cores or host_cores
        self._buffers: dict[str, DeviceBuffers] = {}  # by backend
        self._results: dict[Cell, Measurement] = {}
        self._checked: dict[Cell, _Checked] = {}
        self._copies_s: dict[tuple[int, ...], float] = {}  # by the arrays' bytes
        self._copiers: dict[tuple[int, ...], tuple[Cell, Callable[[], None]]] = {}  # those not timed yet
        self._readings: list[Reading] = []
        self._watching: Watching | None = None
        self._blas_spins = False
        self._health = Health()
        self._copy_rates = Bandwidths()

    def allow(self, time_limit_s: float) -> None:
        """Set the time limit, counted from now."""
        self._stop_at = time.monotonic() + time_limit_s

    def steps(self) -> Generator[Progress, None, DeviceReport]:
        yield Progress(0, "loading backends")
        plan = catalogue.plan(self._panel, self._device)
        self._interim_at = time.monotonic() + _INTERIM_S
        with ExitStack() as stack:
            if self._device.device_kind == "gpu":
                self._watching = stack.enter_context(closing(Watching(self._device.device_id)))
            for share, doing, stage in self._work([item for item in plan.todo if self._admit(item)]):
                interim = None
                if time.monotonic() >= self._interim_at:
                    interim, self._interim_at = self._report(plan), time.monotonic() + _INTERIM_S
                yield Progress(share, doing, stage, interim)
            return self._report(plan)

    def run(self) -> DeviceReport:
        return to_the_end(self.steps())

    @cached_property
    def _sampler(self) -> timing.Sampler:
        """Made only after this process has its GPU context, which would otherwise count as contention."""
        return timing.Sampler(contention_on(self._device))

    def _left_s(self) -> float:
        return self._stop_at - time.monotonic()

    def _work(self, todo: list[Planned]) -> _Steps:
        if not todo:
            return
        yield from self._test_memory()
        yield 0, "making inputs", Stage.PREPARING
        first = next(iter(self._buffers.values())).session
        timing_stage = Stage.TIMING_HOST if self._device.cores else Stage.TIMING_GPU
        room = min(free_memory_bytes(), first.free_bytes()) // 8
        # Large outputs last: their pages then add to no other problem's temporaries.
        waiting = deque(sorted(todo, key=lambda item: output_bytes(item.cell.problem) >= _COPY_BYTES))
        with ThreadPoolExecutor(min(self._cores, _MOST_HELPERS)) as helpers:
            problems = (item.cell.problem for item in todo)
            self._host = HostBuffers(problems, min(_COPY_BYTES, room // 4096 * 4096), helpers)
            # One pass, unless the device is so slow that checking would leave no time for timing.
            while waiting and self._left_s() > 0:
                timed = len(todo) - len(waiting)
                for doing in self._check_some(waiting, helpers):
                    yield (timed + len(todo) - len(waiting)) / 2 / len(todo), doing, Stage.PREPARING
                checked = len(todo) - len(waiting)
                yield (timed + checked) / 2 / len(todo), "timing", timing_stage  # it may have to wait here
                budget_s = 0 if waiting else min(self._panel.budget_s, self._left_s() / 2)
                for done, doing in self._time_all(todo, budget_s):
                    yield (timed + checked + done * (checked - timed)) / 2 / len(todo), doing, timing_stage
                yield from self._time_round_trips(checked / len(todo))
        if self._left_s() > 0:
            yield 1, "timing copies", Stage.TIMING_HOST
            self._copy_rates = self._bandwidths(first)
        if self._panel.core_test and self._device.cores and self._left_s() > 0:
            yield 1, "testing each core", Stage.TIMING_HOST
            self._readings += cores.examine()

    def _test_memory(self) -> _Steps:
        """This runs first, while the probe itself holds no GPU memory."""
        sessions = (buffers.session for buffers in self._buffers.values())
        test = next(filter(None, (getattr(each, "examine_memory", None) for each in sessions)), None)
        if self._panel.memory_test and test:
            yield 0, "testing memory", Stage.PREPARING
            # Another process would find no memory meanwhile.
            if gpus.processes(self._device.device_id, [os.getpid(), *self._holders]):
                self._readings.append(Reading("memory_untested", 1, note="another process holds the GPU"))
                return
            try:
                self._readings += test()
            except Exception as error:  # if the card broke, its cells will fail too
                self._readings.append(Reading("memory_untested", 1, note=describe_failure(error)))

    def _time_round_trips(self, share: float) -> _Steps:
        while self._copiers:
            sizes, (cell, copy) = self._copiers.popitem()
            yield share, f"timing the copies of {cell.problem}", Stage.TIMING_HOST
            with suppress(Exception):  # a device that broke under a kernel has that on record already
                self._copies_s[sizes] = sorted(timing.wall_time(copy, 1) for _ in range(3))[1]

    def _report(self, plan: catalogue.Plan) -> DeviceReport:
        if any(entry.series.turns for entry in self._checked.values()):
            self._sampler.settle()
        measurements = (*(self._result(item.cell) for item in plan.todo), *plan.gaps)
        status, reason = _verdict(measurements)
        if wrong := wrong_result(self._readings):
            status, reason = "wrong", wrong
        return DeviceReport(
            device=self._device,
            status=status,
            reason=reason,
            versions={k: v for b in self._buffers.values() for k, v in b.session.versions.items()},
            bandwidths=self._copy_rates,
            health=self._health,
            measurements=measurements,
            readings=(*self._readings, *(self._watching.readings() if self._watching else ())),
        )

    def _result(self, cell: Cell) -> Measurement:
        entry = self._checked.get(cell)
        if entry and entry.series.error:
            return Measurement(cell, "failed", describe_failure(entry.series.error))
        if entry and entry.series.kept:
            return _measured(entry, self._copies_s.get(entry.copied) if entry.copied else 0.0)
        return self._results.get(cell) or Measurement(cell, "timeout", "the sweep's deadline came first")

    def _bandwidths(self, session: Session) -> Bandwidths:
        try:
            return session.bandwidths(self._host.copy_source, self._host.copy_target)
        except Exception:  # a device that broke under a kernel has that on record already
            return Bandwidths()

    def _admit(self, item: Planned) -> bool:
        cell = item.cell
        try:
            if cell.backend not in self._buffers:
                self._buffers[cell.backend] = DeviceBuffers(item.backend.open(self._device))
            free_on_device = self._buffers[cell.backend].session.free_bytes()
        except Exception as error:
            status: Status = "not_probed" if isinstance(error, ImportError) else "failed"
            self._results[cell] = Measurement(cell, status, describe_failure(error))
            return False
        for where, factor, free in (
            ("device", _DEVICE_FOOTPRINT, free_on_device),
            ("host", _HOST_FOOTPRINT, free_memory_bytes()),
        ):
            if (needed := factor * data_bytes(cell.problem)) > free:
                reason = f"needs {needed / 2**20:.0f} MiB of {where} memory; {free / 2**20:.0f} MiB are free"
                self._results[cell] = Measurement(cell, "not_probed", reason)
                return False
        return True

    def _check_some(self, waiting: deque[Planned], helpers: ThreadPoolExecutor) -> Iterator[str]:
        """Takes cells from `waiting` for half of the time that is left, at most."""
        spare_s, problem, reference = self._left_s() / 2, None, None
        while waiting and self._left_s() > spare_s:
            yield label(waiting[0].cell)
            item = waiting.popleft()
            if item.cell.problem != problem:
                problem, reference = item.cell.problem, None
            try:
                reference = reference or Reference(problem, self._host.inputs(problem), helpers, self._cores)
                self._check(item, reference)
            except Exception as error:
                self._results[item.cell] = Measurement(item.cell, "failed", describe_failure(error))

    def _check(self, item: Planned, reference: Reference) -> None:
        """The first run of a cell: it compiles, warms up and is judged, and its time is not kept."""
        cell, buffers = item.cell, self._buffers[item.cell.backend]
        session = buffers.session
        host_out = self._host.output(cell.problem)
        inputs = [buffers.twin(array) for array in self._host.inputs(cell.problem)]
        call = Call(cell.problem, inputs, buffers.twin(host_out), cell.threads)
        session.use_threads(cell.threads)
        run = item.kernel.bind(call)
        call.out[...] = np.nan  # or a kernel that wrote nothing would pass on its sibling's answer
        error, bound = reference.judge(self._fetch(session, call, run))
        if not error <= bound:
            reason = f"error {error:.3g} exceeds the bound of {bound:.3g}"
            self._results[cell] = Measurement(cell, "wrong", reason, max_rel_error=error)
            return

        is_blas = bool(cell.problem.volume) and item.kernel.spec.family == "library"

        def timer(repeats: int) -> float:
            # BLAS's threads spin for a tenth of a second after their work. Another pool's would meanwhile
            # wait for their cores, and take up to a hundred times as long.
            if self._blas_spins and not is_blas:
                timing.wait_until_quiet()
            self._blas_spins = is_blas and (self._blas_spins or cell.threads > 1)
            session.use_threads(cell.threads)
            return session.time(run, repeats)

        def copy_both_ways() -> None:
            for array, twin in zip(self._host.inputs(cell.problem), inputs, strict=True):
                session.put(array, twin)
            session.get(call.out, host_out)

        sizes = tuple(array.nbytes for array in (*self._host.inputs(cell.problem), host_out))
        if session.shares_host_memory:
            sizes = ()
        elif sizes not in self._copies_s:
            self._copiers.setdefault(sizes, (cell, copy_both_ways))
        self._checked[cell] = _Checked(cell, error, timing.Series(label(cell), timer, cell.threads), sizes)

    def _fetch(self, session: Session, call: Call, run: Run) -> np.ndarray:
        own = run()
        if own is None or own is call.out:
            return session.get(call.out, self._host.output(call.problem))
        return np.asarray(session.get(own))

    def _time_all(self, todo: list[Planned], budget_s: float) -> Iterator[tuple[float, str]]:
        cells = [self._checked[item.cell].series for item in todo if item.cell in self._checked]
        for done, series in self._sampler.sample(cells, budget_s):
            if self._left_s() <= 0:
                break
            yield done, series.label
        self._sampler.settle()
        self._health = cpu_health() if self._device.cores else gpus.health(self._device.device_id)
        self._interim_at = 0.0  # the next step may be a long one


def cut_short(interim: DeviceReport, status: Status, reason: str) -> DeviceReport:
    """The report of a probe that did not finish. If it had a wrong result, its status stays `wrong`."""
    cells = tuple(
        m._replace(status=status, reason=reason) if m.status == "timeout" else m for m in interim.measurements
    )
    verdict = {} if interim.status == "wrong" else {"status": status, "reason": reason}
    return interim.model_copy(update={"measurements": cells, **verdict})


def _measured(entry: _Checked, copies_s: float | None) -> Measurement:
    problem, latency_s = entry.cell.problem, entry.series.median_s
    kernel_class, count = CLASSES[problem.kernel_class], len(entry.series.kept)
    return Measurement(
        entry.cell,
        "ok",
        latency_s=latency_s,
        round_trip_s=None if copies_s is None else latency_s + copies_s,
        spread_s=entry.series.spread_s if count > 1 else None,
        samples=count,
        throughput=kernel_class.work(problem) / latency_s,
        throughput_unit=kernel_class.throughput_unit,
        max_rel_error=entry.error,
        shared=entry.series.is_shared,
    )


def _verdict(measurements: tuple[Measurement, ...]) -> tuple[Status, str | None]:
    """A device's status is that of its worst cell. It is `not_probed` only if no cell was measured."""
    for status in _TROUBLES:
        if bad := [m for m in measurements if m.status == status]:
            where = "" if bad[0].cell.kernel == catalogue.NO_KERNEL else f"{label(bad[0].cell)}: "
            return status, f"{where}{bad[0].reason} ({len(bad)} of {len(measurements)} cells)"
    if measurements and not any(m.status == "ok" for m in measurements):
        return "not_probed", measurements[0].reason
    return "ok", None
