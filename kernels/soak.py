"""Loading one device for minutes, and sampling what it does meanwhile."""

import math
import threading
import time
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from passport.kernels import gpus
from passport.kernels.contention import contention_on
from passport.kernels.energy import EnergyMeter
from passport.kernels.host import cpu_health
from passport.kernels.soak_load import Load
from passport.model.errors import PassportError, UsageError
from passport.model.records import Device
from passport.model.soak import SoakSample

_BURST_S = 0.25  # the first sample: a GPU meets its power cap within a second
_SAMPLE_S = 1.0
_ROUND_S = 0.05  # of work between two looks at its results
_STALL_S = 60.0
_ENDING_S = 2.0
_KEPT_WHOLE, _KEPT_MERGED = 10, 290
_SHARED_SHARE = 0.2  # of a merged sample's time, so that brief disturbances do not spoil a long soak


class _Tally(NamedTuple):
    at: float  # when its last round ended
    products: int = 0  # how many were right
    wrong: int = 0


class _Schedule:
    """Workers end by the clock too, so that a caller who stops asking leaves no load behind."""

    def __init__(self) -> None:
        self.begun = threading.Event()
        self.end_at = 0.0

    def run_until(self, end_at: float) -> None:
        self.end_at = end_at
        self.begun.set()


class _Worker(threading.Thread):
    """Keeps the load going between samples. A daemon thread, since a call into a hung GPU never returns."""

    def __init__(self, load: Load, schedule: _Schedule) -> None:
        super().__init__(name="passport-soak", daemon=True)
        self._load, self._schedule = load, schedule
        self.ready = threading.Event()
        self.tally = _Tally(0.0)
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            rounds = self._load.rounds()
            repeats = 1
            self.tally = _Tally(0.0, wrong=not rounds.is_right(repeats))  # it compiles, so it is not timed
            self.ready.set()
            self._schedule.begun.wait()
            while (began := time.monotonic()) < self._schedule.end_at:
                right = rounds.is_right(repeats)
                now, (_, products, wrong) = time.monotonic(), self.tally
                self.tally = _Tally(now, products + right * repeats, wrong + (not right))
                repeats = math.ceil(repeats * _ROUND_S / (now - began)) if right else 1
        except Exception as error:
            self.error = error
        finally:
            self.ready.set()


def soak(device: Device, seconds: float, threads: int) -> Generator[SoakSample, None, None]:
    """Yields about once a second. Closing it ends the load.

    A CPU is loaded on `threads` threads. A GPU's reference may use as many, and feeding it takes one core.
    If the device fails or stalls, the error follows the last sample.
    """
    if not 0 < seconds < math.inf or (threads < 1 and device.device_kind == "cpu"):
        raise UsageError(f"a soak needs a time above 0 and a thread, not {seconds:g} s and {threads}")
    schedule, workers = _Schedule(), list[_Worker]()

    def end() -> None:
        schedule.run_until(0)
        give_up = time.monotonic() + _ENDING_S
        for worker in filter(_Worker.is_alive, workers):
            worker.join(max(give_up - time.monotonic(), 0))

    with ExitStack() as stack:
        load = Load(device, max(threads, 1), stack.enter_context(ThreadPoolExecutor(max(threads, 1))))
        # Each thread multiplies on its own, so that no core waits for another.
        stack.enter_context(threadpool_limits(1, "blas"))
        stack.callback(end)
        workers += [_Worker(load, schedule) for _ in range(load.threads or 1)]
        for worker in workers:
            worker.start()
        for worker in workers:
            if not worker.ready.wait(_STALL_S):
                raise PassportError(f"the soak did not start within {_STALL_S:g} s")
            if worker.error:
                raise worker.error
        yield from _samples(device, load, workers, seconds, schedule)


def _samples(
    device: Device, load: Load, workers: list[_Worker], seconds: float, schedule: _Schedule
) -> Generator[SoakSample, None, None]:
    # Made only after this process has its GPU context, which would otherwise count as contention.
    contention, meter = contention_on(device), EnergyMeter(device)
    contention.begin()
    began, elapsed_s = time.monotonic(), 0.0
    before = [_Tally(began)] * len(workers)
    schedule.run_until(began + seconds)
    while elapsed_s < seconds:
        due_s = elapsed_s + (_SAMPLE_S if elapsed_s else _BURST_S)
        due_s = seconds if seconds - due_s < _BURST_S else due_s
        time.sleep(max(began + due_s - time.monotonic(), 0))
        reached_s = min(max(time.monotonic() - began, due_s), seconds)
        span_s, elapsed_s = reached_s - elapsed_s, reached_s
        tallies = [worker.tally._replace(at=max(worker.tally.at, began)) for worker in workers]
        energy_j = meter.joules()
        health = cpu_health() if load.threads else gpus.health(device.device_id)
        shared = contention.look()(load.threads)
        pairs = list(zip(before, tallies, strict=True))
        before = tallies
        # Timed from round to round, since a sample's edges cut through rounds.
        rate = sum((new.products - old.products) / (new.at - old.at) for old, new in pairs if new.at > old.at)
        yield SoakSample(
            elapsed_s=elapsed_s,
            throughput=rate * load.gflop,
            wrong=sum(new.wrong - old.wrong for old, new in pairs),
            span_s=span_s,
            load=load.name,
            threads=load.threads,
            shared=shared,
            clock_mhz=health.clock_mhz,
            memory_clock_mhz=health.memory_clock_mhz,
            temperature_c=health.temperature_c,
            power_w=health.power_w or (energy_j and energy_j / span_s),
            energy_j=energy_j,
            throttle_reasons=health.throttle_reasons,
        )
        for worker in workers:
            if worker.error:
                raise worker.error
            if worker.is_alive() and time.monotonic() - max(worker.tally.at, began) > _STALL_S:
                raise PassportError(f"the soak stalled: no result for {_STALL_S:g} s")


def thin(samples: Iterable[SoakSample]) -> tuple[SoakSample, ...]:
    """Reduce to at most 300 samples. The first few stay, and the rest merge into equal stretches."""
    every = tuple(samples)
    if len(every) <= _KEPT_WHOLE + _KEPT_MERGED:
        return every
    stretch_s = every[-1].elapsed_s / _KEPT_MERGED
    stretches = groupby(every[_KEPT_WHOLE:], lambda s: min(s.elapsed_s // stretch_s, _KEPT_MERGED - 1))
    return (*every[:_KEPT_WHOLE], *(_merged(list(own)) for _, own in stretches))


def _merged(samples: Sequence[SoakSample]) -> SoakSample:
    def told(field: str) -> list[tuple[float, float]]:
        return [(value, s.span_s) for s in samples if (value := getattr(s, field)) is not None]

    def mean(field: str) -> float | None:
        pairs = told(field)
        return sum(value * span for value, span in pairs) / sum(span for _, span in pairs) if pairs else None

    def whole(value: float | None) -> int | None:
        return None if value is None else round(value)

    span_s, energies = sum(s.span_s for s in samples), told("energy_j")
    reasons = [s.throttle_reasons for s in samples if s.throttle_reasons is not None]
    return samples[-1]._replace(
        throughput=mean("throughput") or 0.0,
        wrong=sum(s.wrong for s in samples),
        span_s=span_s,
        shared=(mean("shared") or 0) > _SHARED_SHARE,
        clock_mhz=whole(mean("clock_mhz")),
        memory_clock_mhz=whole(mean("memory_clock_mhz")),
        temperature_c=max((value for value, _ in told("temperature_c")), default=None),
        power_w=mean("power_w"),
        # A missed reading is filled in at the others' rate, or its work would seem to have cost nothing.
        energy_j=span_s * sum(j for j, _ in energies) / sum(s for _, s in energies) if energies else None,
        throttle_reasons=tuple(sorted({name for own in reasons for name in own})) if reasons else None,
    )
