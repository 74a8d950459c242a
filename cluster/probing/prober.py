"""The actor that measures one device. A crash or a hang in it costs that device alone."""

import os
from collections.abc import Collection, Generator

from passport.cluster.runtime.ray_internals import reveal_gpus
from passport.cluster.runtime.remote import Remote
from passport.kernels import catalogue, gpus
from passport.kernels.catalogue import unmeasured
from passport.kernels.contention import AGENT_PID_VARIABLE
from passport.kernels.driver import DriverHangError
from passport.kernels.host import soak_threads
from passport.kernels.probe import Prober, Progress
from passport.kernels.soak_report import soak_steps
from passport.model.panel import Panel
from passport.model.records import Device, DeviceReport

type Place = int | None  # a GPU's index on its node, or None for the CPU


def start_prober(node_id: str, place: Place, cores: int) -> Remote:
    """The actor takes no resources, so that it can start before its device is reserved."""
    threads = cores if place is None else 1  # for users' kernels, as Ray would set it
    return Remote(DeviceProber, place, where=node_id, environment={"OMP_NUM_THREADS": str(threads)})


class DeviceProber:
    _steps: Generator[Progress, None, DeviceReport]

    def __init__(self, place: Place) -> None:
        """It does not touch its device before `begin`."""
        if place is not None:
            reveal_gpus()
            gpus.confine_to(gpus.token_at(place))
        catalogue.backends("cpu" if place is None else "gpu")  # slow imports

    def begin(
        self,
        device: Device,
        panel: Panel,
        host_cores: int,
        gpu_count: int,
        excused: Collection[int],
        agent_pid: int,
    ) -> None:
        """`gpu_count` is how many of the node's GPUs this sweep measures."""
        os.environ[AGENT_PID_VARIABLE] = str(agent_pid)
        self._prober: Prober | None = Prober(device, panel, 0, host_cores, excused)
        self._steps = self._measure_and_soak(device, panel, soak_threads(host_cores, gpu_count), excused)

    def advance(self, limit_s: float) -> Progress | DeviceReport:
        """Run the next step, which should end within `limit_s`. The last step returns the report."""
        self._limit_s = limit_s
        if self._prober:
            self._prober.allow(limit_s)
        try:
            return next(self._steps)
        except StopIteration as end:
            return end.value

    def _measure_and_soak(
        self, device: Device, panel: Panel, threads: int, excused: Collection[int]
    ) -> Generator[Progress, None, DeviceReport]:
        report = yield from self._measure(device, panel, excused)
        self._prober = None  # frees its buffers
        if not panel.soak_s or report.status != "ok":
            return report
        return (yield from soak_steps(report, panel.soak_s, threads, lambda: self._limit_s <= 0))

    def _measure(
        self, device: Device, panel: Panel, excused: Collection[int]
    ) -> Generator[Progress, None, DeviceReport]:
        assert self._prober
        try:
            if device.device_kind == "gpu" and (user := gpus.outside_use(device.device_id, excused)):
                report = unmeasured(device, panel, "busy", user)
                return report.model_copy(update={"health": gpus.health(device.device_id)})
            return (yield from self._prober.steps())
        except DriverHangError as error:
            return unmeasured(device, panel, "timeout", str(error))
