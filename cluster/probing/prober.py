"""The actor that measures one device. A crash or a hang in it costs that device alone."""

from collections.abc import Collection, Generator

import ray

from passport.kernels import catalogue, gpus
from passport.kernels.catalogue import unmeasured
from passport.kernels.driver import DriverHangError
from passport.kernels.probe import Prober, Progress
from passport.model.panel import Panel
from passport.model.records import Device, DeviceReport


class DeviceProber:
    _steps: Generator[Progress, None, DeviceReport]

    def __init__(self, device_kind: str) -> None:
        if device_kind == "gpu":
            gpus.confine_to(self.gpu_token())
        catalogue.backends(device_kind)  # slow imports, while other devices have their turn

    def gpu_token(self) -> str:
        """Ray has no way to ask for one particular GPU, so each actor says which it got."""
        return str(ray.get_gpu_ids()[0])

    def begin(
        self, device: Device, panel: Panel, limit_s: float, host_cores: int, excused: Collection[int]
    ) -> None:
        self._steps = self._measure(device, panel, limit_s, host_cores, excused)

    def advance(self) -> Progress | DeviceReport:
        try:
            return next(self._steps)
        except StopIteration as end:
            return end.value

    def _measure(
        self, device: Device, panel: Panel, limit_s: float, host_cores: int, excused: Collection[int]
    ) -> Generator[Progress, None, DeviceReport]:
        try:
            if device.device_kind == "gpu" and (user := gpus.outside_use(device.device_id, excused)):
                report = unmeasured(device, panel, "busy", user)
                return report.model_copy(update={"health": gpus.health(device.device_id)})
            return (yield from Prober(device, panel, limit_s, host_cores).steps())
        except DriverHangError as error:
            return unmeasured(device, panel, "timeout", str(error))
