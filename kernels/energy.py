"""The energy that a device uses, from NVML's counter or from RAPL, the counters of x86 processors."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path

import pynvml as nvml

from passport.kernels.driver import DriverCall
from passport.kernels.host import ROOT
from passport.model.records import Device

_Counters = dict[str, tuple[float, float]]  # by name: joules, and where the count starts again


class EnergyMeter:
    def __init__(self, device: Device, root: Path = ROOT) -> None:
        """`root` is where /sys is."""
        is_gpu = device.device_kind == "gpu"
        self._read = partial(_of_gpu, device.device_id) if is_gpu else partial(_of_packages, root)
        self._last = self._read()

    def joules(self) -> float | None:
        """The energy used since the last call. None if the device does not report it."""
        before, self._last = self._last, self._read()
        if not before or before.keys() != self._last.keys():
            return None
        used = sum((count - before[name][0]) % limit for name, (count, limit) in self._last.items())
        return used if 0 < used < math.inf else None  # a virtual machine's counter may stand still


def _of_gpu(device_id: str) -> _Counters:
    def ask() -> _Counters:
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            gpu = nvml.nvmlDeviceGetHandleByUUID(device_id.partition("~")[0])
            return {device_id: (nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1e3, math.inf)}
        return {}

    return DriverCall(device_id, ask).result()


def _of_packages(root: Path) -> _Counters:
    """RAPL's counters of whole processors. Its other counters overlap those. Most systems require root."""
    counters = {}
    with suppress(OSError, ValueError):
        for zone in root.glob("sys/class/powercap/intel-rapl:*"):
            if (zone / "name").read_bytes().startswith(b"package"):
                count, limit = (int((zone / n).read_bytes()) for n in ("energy_uj", "max_energy_range_uj"))
                counters[zone.name] = (count / 1e6, limit / 1e6 or math.inf)
        return counters
    return {}
