"""Whether another process uses a device while it is being timed."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from passport.kernels import gpus, host
from passport.model.records import Device

# Ray's own daemons take a little of every node.
_SLACK_CORES, _SLACK_SHARE = 0.3, 0.1
# Holds the id of the process that drives the probe. Its CPU time is ours, and not a disturbance.
AGENT_PID_VARIABLE = "PASSPORT_AGENT_PID"

Crowds = Callable[[int], bool]  # whether a cell of so many threads was disturbed


class Contention(Protocol):
    """Tells whether the device was disturbed, for one stretch of time after another."""

    window_s: float  # how long a stretch should be

    def begin(self) -> None:
        """What happened until now does not count."""

    def look(self) -> Crowds:
        """Ends a stretch, and begins the next."""


def contention_on(device: Device) -> Contention:
    return GpuContention(device) if device.device_kind == "gpu" else CpuContention(device)


class GpuContention:
    """A GPU is disturbed if it has more processes than when this object was made."""

    window_s = 0.1  # a query takes milliseconds

    def __init__(self, device: Device) -> None:
        self._device_id = device.device_id
        self._first = len(gpus.processes(self._device_id))

    def begin(self) -> None:
        """Nothing to reset: each look counts the processes anew."""

    def look(self) -> Crowds:
        came = len(gpus.processes(self._device_id)) > self._first
        return lambda threads: came


class _Reading(NamedTuple):
    at: float
    own_s: float  # processor time of this process and its agent
    all_s: float  # and of all processes, on the cores that this one may use
    quotas: dict[Path, host.QuotaUse]


class CpuContention:
    """Others can take a cell's cores, or use up a quota that it shares with them."""

    window_s = 0.25  # the system counts processor time in hundredths of a second

    def __init__(self, device: Device, root: Path = host.ROOT) -> None:
        self._described_quota = device.cpu_quota or math.inf
        self._root = root
        self._readings: list[_Reading] = []

    def begin(self) -> None:
        self._readings = [self._read()]

    def look(self) -> Crowds:
        now = self._read()
        # A stretch that is too short to judge is extended into the past.
        old = [reading for reading in self._readings if now.at - reading.at >= self.window_s]
        self._readings = [*self._readings[max(len(old) - 1, 0) :], now]
        return self._between(old[-1], now) if old else lambda threads: False

    def _between(self, then: _Reading, now: _Reading) -> Crowds:
        def others(used_s: float) -> float:
            """How many cores other processes kept busy, on average."""
            return (used_s - (now.own_s - then.own_s)) / (now.at - then.at)

        cores, load = len(host.affinity()), others(now.all_s - then.all_s)
        throttled = [
            (use.cores, others(use.used_s - before.used_s))
            for folder, use in now.quotas.items()
            if use.throttles > (before := then.quotas.get(folder, use)).throttles
        ]

        def crowds(threads: int) -> bool:
            slack = max(_SLACK_CORES, _SLACK_SHARE * threads)
            # Others on spare cores take none from a cell, but throttling stops every thread. A probe that
            # uses up its usual quota by itself shows the speed that the node really has.
            return load > cores - threads + slack or any(
                rivals > slack * min(quota, 1) or quota < self._described_quota for quota, rivals in throttled
            )

        return crowds

    def _read(self) -> _Reading:
        cores = psutil.cpu_times(percpu=True)
        ours = (cores[core] for core in host.affinity() if core < len(cores))
        all_s = sum(core.user + core.nice + core.system for core in ours)
        return _Reading(time.monotonic(), _own_s(), all_s, host.quota_use(self._root))


def _own_s() -> float:
    used_s = time.process_time()
    with suppress(KeyError, ValueError, psutil.Error):
        agent = psutil.Process(int(os.environ[AGENT_PID_VARIABLE])).cpu_times()
        used_s += agent.user + agent.system
    return used_s
