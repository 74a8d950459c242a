"""Whether another process uses a device while it is being timed."""

import time

import psutil

from passport.kernels import gpus
from passport.kernels.host import affinity
from passport.model.records import Device

_GLANCE_S = 0.1
_LEAST_S = 0.25  # the system counts processor time in hundredths of a second
# Ray's own daemons take a little of every node.
_SLACK_CORES, _SLACK_SHARE = 0.3, 0.1


class Contention:
    """Make one when timing starts, and have it `glance` now and then."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._began = self._glanced = time.monotonic()
        self._first = self._most = self._reading()

    def glance(self) -> None:
        if self._device.device_kind == "gpu" and time.monotonic() - self._glanced > _GLANCE_S:
            self._most, self._glanced = max(self._most, self._reading()), time.monotonic()

    def outside_load(self) -> float:
        """On a CPU, the cores that others kept busy; on a GPU, how many processes came."""
        rise = max(self._most, self._reading()) - self._first
        if self._device.device_kind == "gpu":
            return rise
        seconds = time.monotonic() - self._began
        return rise / seconds if seconds >= _LEAST_S else 0.0

    def crowds(self, load: float, threads: int) -> bool:
        """Others on spare cores take none from a cell."""
        return load > (
            len(affinity()) - threads + max(_SLACK_CORES, _SLACK_SHARE * threads) if threads else 0
        )

    def _reading(self) -> float:
        if self._device.device_kind == "gpu":
            return len(gpus.processes(self._device.device_id))
        cores = psutil.cpu_times(percpu=True)
        ours = (cores[core] for core in affinity() if core < len(cores))
        return sum(core.user + core.nice + core.system for core in ours) - time.process_time()
