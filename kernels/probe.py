"""Measuring one device: check every cell's answer, then time them all."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from passport.kernels import catalogue, gpus, timing
from passport.kernels.backend import Call, Run, Session
from passport.kernels.buffers import DeviceBuffers, HostBuffers, data_bytes, output_bytes
from passport.kernels.catalogue import Planned, describe_failure
from passport.kernels.contention import contention_on
from passport.kernels.host import cpu_health, free_memory_bytes
from passport.kernels.verify import Reference
from passport.model.classes import CLASSES
from passport.model.panel import Panel
from passport.model.records import Bandwidths, Cell, Device, DeviceReport, Health, Measurement, Status

_COPY_BYTES = 2**28  # the size of the streaming references, and well past any cache
# A problem's data, its float64 reference and a library's temporaries, against the data alone.
_HOST_FOOTPRINT, _DEVICE_FOOTPRINT = 2.5, 2.0
_MOST_HELPERS = 8  # threads for the references. More would only queue for the GIL
_TROUBLES: tuple[Status, ...] = ("wrong", "failed", "timeout")
_INTERIM_S = 1.0  # between interim reports, which take milliseconds to make and send

_Steps = Iterator[tuple[float, str]]


class Progress(NamedTuple):
    share: float  # that is done
    doing: str  # next
    interim: DeviceReport | None = None  # now and then: what stands if no further step ends


@dataclass
class _Checked:
    cell: Cell
    error: float
    series: timing.Series
    copies_s: float  # of its inputs from ordinary host memory, and of its output back


def label(cell: Cell) -> str:
    return f"{cell.problem} ({cell.backend} {cell.kernel})"


class Prober:
    """`steps` does the work. It pauses before each run of a kernel, so that a caller can watch it."""

    def __init__(self, device: Device, panel: Panel, time_limit_s: float, host_cores: int = 1) -> None:
        """`host_cores` may compute the references for a GPU."""
        self._device = device
        self._panel = panel
        self._stop_at = time.monotonic() + time_limit_s
        self._cores = device.cores or host_cores
        self._buffers: dict[str, DeviceBuffers] = {}  # by backend
        self._results: dict[Cell, Measurement] = {}
        self._checked: dict[Cell, _Checked] = {}
        self._copies_s: dict[tuple[int, ...], float] = {}  # by the arrays' bytes
        self._blas_spins = False
        self._health = Health()
        self._copy_rates = Bandwidths()

    def steps(self) -> Generator[Progress, None, DeviceReport]:
        yield Progress(0, "loading backends")
        plan = catalogue.plan(self._panel, self._device)
        self._interim_at = time.monotonic() + _INTERIM_S
        for share, doing in self._work([item for item in plan.todo if self._admit(item)]):
            interim = None
            if time.monotonic() >= self._interim_at:
                interim, self._interim_at = self._report(plan), time.monotonic() + _INTERIM_S
            yield Progress(share, doing, interim)
        return self._report(plan)

    def run(self) -> DeviceReport:
        steps = self.steps()
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return end.value

    @cached_property
    def _sampler(self) -> timing.Sampler:
        """Made late, so that this process's own context on a GPU is not taken for a newcomer's."""
        return timing.Sampler(contention_on(self._device))

    def _left_s(self) -> float:
        return self._stop_at - time.monotonic()

    def _work(self, todo: list[Planned]) -> _Steps:
        if not todo:
            return
        yield 0, "making inputs"
        first = next(iter(self._buffers.values())).session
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
                    yield (timed + len(todo) - len(waiting)) / 2 / len(todo), doing
                checked = len(todo) - len(waiting)
                budget_s = 0 if waiting else min(self._panel.budget_s, self._left_s() / 2)
                for done, doing in self._time_all(todo, budget_s):
                    yield (timed + checked + done * (checked - timed)) / 2 / len(todo), doing
        if self._left_s() > 0:
            yield 1, "timing copies"
            self._copy_rates = self._bandwidths(first)

    def _report(self, plan: catalogue.Plan) -> DeviceReport:
        if any(entry.series.turns for entry in self._checked.values()):
            self._sampler.settle()
        measurements = (*(self._result(item.cell) for item in plan.todo), *plan.gaps)
        status, reason = _verdict(measurements)
        return DeviceReport(
            device=self._device,
            status=status,
            reason=reason,
            versions={k: v for b in self._buffers.values() for k, v in b.session.versions.items()},
            bandwidths=self._copy_rates,
            health=self._health,
            measurements=measurements,
        )

    def _result(self, cell: Cell) -> Measurement:
        entry = self._checked.get(cell)
        if entry and entry.series.error:
            return Measurement(cell, "failed", describe_failure(entry.series.error))
        if entry and entry.series.kept:
            return _measured(entry)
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
        if not session.shares_host_memory and sizes not in self._copies_s:
            self._copies_s[sizes] = sorted(timing.wall_time(copy_both_ways, 1) for _ in range(3))[1]
        copies_s = 0.0 if session.shares_host_memory else self._copies_s[sizes]
        self._checked[cell] = _Checked(cell, error, timing.Series(label(cell), timer, cell.threads), copies_s)

    def _fetch(self, session: Session, call: Call, run: Run) -> np.ndarray:
        own = run()
        if own is None or own is call.out:
            return session.get(call.out, self._host.output(call.problem))
        return np.asarray(session.get(own))

    def _time_all(self, todo: list[Planned], budget_s: float) -> _Steps:
        cells = [self._checked[item.cell].series for item in todo if item.cell in self._checked]
        for done, series in self._sampler.sample(cells, budget_s):
            if self._left_s() <= 0:
                break
            yield done, series.label
        self._sampler.settle()
        self._health = cpu_health() if self._device.cores else gpus.health(self._device.device_id)
        self._interim_at = 0.0  # the next step may be a long one


def cut_short(interim: DeviceReport, status: Status, reason: str) -> DeviceReport:
    """The report of a probe that did not end. A wrong result stays its worst news."""
    cells = tuple(
        m._replace(status=status, reason=reason) if m.status == "timeout" else m for m in interim.measurements
    )
    verdict = {} if interim.status == "wrong" else {"status": status, "reason": reason}
    return interim.model_copy(update={"measurements": cells, **verdict})


def _measured(entry: _Checked) -> Measurement:
    problem, latency_s = entry.cell.problem, entry.series.median_s
    kernel_class, count = CLASSES[problem.kernel_class], len(entry.series.kept)
    return Measurement(
        entry.cell,
        "ok",
        latency_s=latency_s,
        round_trip_s=latency_s + entry.copies_s,
        spread_s=entry.series.spread_s if count > 1 else None,
        samples=count,
        throughput=kernel_class.work(problem) / latency_s,
        throughput_unit=kernel_class.throughput_unit,
        max_rel_error=entry.error,
        shared=entry.series.is_shared,
    )


def _verdict(measurements: tuple[Measurement, ...]) -> tuple[Status, str | None]:
    """A device's status is that of its worst cell. A gap counts only if nothing was measured."""
    for status in _TROUBLES:
        if bad := [m for m in measurements if m.status == status]:
            where = "" if bad[0].cell.kernel == catalogue.NO_KERNEL else f"{label(bad[0].cell)}: "
            return status, f"{where}{bad[0].reason} ({len(bad)} of {len(measurements)} cells)"
    if measurements and not any(m.status == "ok" for m in measurements):
        return "not_probed", measurements[0].reason
    return "ok", None
