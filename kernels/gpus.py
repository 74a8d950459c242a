"""Discovering and watching NVIDIA GPUs through NVML, which opens no CUDA context and so disturbs nobody."""

import ctypes
import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pynvml as nvml

from passport.model.records import Device, Health

_THROTTLES = {
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
_BUSY_PERCENT = 10
_NO_GPU = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)


class Inventory(NamedTuple):
    visible: list[Device]  # in CUDA's order, which is the order of Ray's GPU ids
    faults: list[str]  # GPUs that cannot be described, or a driver that does not answer


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where the device does not tell."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None


def _handle(device_id: str) -> Any:
    nvml.nvmlInit()
    return nvml.nvmlDeviceGetHandleByUUID(device_id.partition("~")[0])


def by_token(visible: Sequence[Device]) -> dict[str, Device]:
    """By the words of CUDA_VISIBLE_DEVICES, which are also Ray's names for them."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    tokens = map(str.strip, wanted.split(",")) if wanted else map(str, range(len(visible)))
    return dict(zip(tokens, visible, strict=False))


def discover() -> Inventory:
    """The GPUs that this process may use."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is not None and wanted.strip() in ("", "-1", "NoDevFiles"):
        return Inventory([], [])
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        return Inventory([], [] if error.value in _NO_GPU else [f"NVML does not start: {error}"])
    cards, slices, faults = [], [], []
    for index in range(count):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            parts = [_describe(part, handle) for part in _mig_slices(handle)]
            slices += parts
            # CUDA's index gives the first slice.
            cards.append(parts[0] if parts else _describe(handle, handle))
        except nvml.NVMLError as error:
            faults.append(f"GPU {index} does not answer: {error}")
    # CUDA puts the fastest card first. Among equal cards that is NVML's order too.
    if len({card.device_model for card in cards}) > 1 and (buses := _cuda_buses()) is not None:
        by_bus = {card.pci_bus_id: card for card in cards}
        if wanted is None or "MIG-" not in wanted:
            return Inventory([by_bus[bus] for bus in buses if bus in by_bus], faults)
    return Inventory(select_visible(cards, slices, wanted), faults)


def select_visible(cards: Sequence[Device], slices: Sequence[Device], wanted: str | None) -> list[Device]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first invalid one."""
    if wanted is None:
        return list(cards)
    chosen: list[Device] = []
    for token in map(str.strip, wanted.split(",")):
        if token.isdigit():
            matches = set(cards[int(token) : int(token) + 1])
        else:
            matches = {d for d in (*cards, *slices) if token and d.device_id.startswith(token)}
        if len(matches) != 1 or matches & set(chosen):
            break
        chosen += matches
    return chosen


def _mig_slices(card: Any) -> list[Any]:
    if not (_ask(nvml.nvmlDeviceGetMigMode, card) or [0])[0]:
        return []
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(card))
    return [part for i in slots if (part := _ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, i))]


def _describe(handle: Any, card: Any) -> Device:
    capability = _ask(nvml.nvmlDeviceGetCudaComputeCapability, card)
    memory, pci = _ask(nvml.nvmlDeviceGetMemoryInfo, handle), _ask(nvml.nvmlDeviceGetPciInfo, card)
    return Device(
        device_id=nvml.nvmlDeviceGetUUID(handle),
        device_kind="gpu",
        device_model=nvml.nvmlDeviceGetName(handle),
        memory_bytes=memory.total if memory else None,
        compute_capability=capability[0] + capability[1] / 10 if capability else None,
        pci_bus_id=_bus(pci.busId) if pci else None,
        driver_version=_ask(nvml.nvmlSystemGetDriverVersion),
    )


def _bus(text: str) -> str:
    """NVML pads the domain to eight digits, CUDA to four."""
    return text.lower()[-12:]


def _cuda_buses() -> list[str] | None:
    """Asked of the driver itself, since CuPy may be absent."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    return [
        "" if cuda.cuDeviceGetPCIBusId(text, 32, i) else _bus(text.value.decode()) for i in range(count.value)
    ]


def cuda_version() -> int | None:
    """The newest major version of CUDA that the driver runs."""
    return (_ask(nvml.nvmlSystemGetCudaDriverVersion) or 0) // 1000 or None


def health(device_id: str) -> Health:
    gpu = _ask(_handle, device_id)
    if gpu is None:
        return Health()
    throttles = _ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu)
    power, limit = _ask(nvml.nvmlDeviceGetPowerUsage, gpu), _ask(nvml.nvmlDeviceGetEnforcedPowerLimit, gpu)
    rows = _ask(nvml.nvmlDeviceGetRemappedRows, gpu)
    corrected, uncorrected = (
        _ask(nvml.nvmlDeviceGetTotalEccErrors, gpu, kind, nvml.NVML_AGGREGATE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    return Health(
        clock_mhz=_ask(nvml.nvmlDeviceGetClockInfo, gpu, nvml.NVML_CLOCK_SM),
        max_clock_mhz=_ask(nvml.nvmlDeviceGetMaxClockInfo, gpu, nvml.NVML_CLOCK_SM),
        memory_clock_mhz=_ask(nvml.nvmlDeviceGetClockInfo, gpu, nvml.NVML_CLOCK_MEM),
        temperature_c=_ask(nvml.nvmlDeviceGetTemperature, gpu, nvml.NVML_TEMPERATURE_GPU),
        power_w=None if power is None else power / 1000,
        power_limit_w=None if limit is None else limit / 1000,
        throttle_reasons=None
        if throttles is None
        else tuple(v for b, v in _THROTTLES.items() if throttles & b),
        ecc_corrected=corrected,
        ecc_uncorrected=uncorrected,
        remapped_rows=rows[0] + rows[1] if rows else None,
        pcie_width=_ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, gpu),
        pcie_generation=_ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, gpu),
    )


def processes(device_id: str) -> list[int]:
    """Who holds a CUDA context there. In a container the ids may be the host's, so prefer to count them."""
    gpu = _ask(_handle, device_id)
    return [p.pid for p in (gpu and _ask(nvml.nvmlDeviceGetComputeRunningProcesses, gpu)) or ()]


def outside_use(device_id: str, excused: Collection[int] = (), patience_s: float = 1.5) -> str | None:
    """Evidence that someone else uses a GPU on which we hold no context yet.

    An `excused` process may hold a context, so long as it is idle. Patience lets a worker finish exiting.
    """
    give_up = time.monotonic() + patience_s
    while True:
        gpu = _ask(_handle, device_id)
        rates = gpu and _ask(nvml.nvmlDeviceGetUtilizationRates, gpu)
        evidence = None
        if others := [pid for pid in processes(device_id) if pid not in excused]:
            evidence = f"in use outside Ray by process {', '.join(map(str, others))}"
        elif rates and rates.gpu >= _BUSY_PERCENT:
            evidence = f"in use outside Ray: {rates.gpu}% utilisation"
        if evidence is None or time.monotonic() >= give_up:
            return evidence
        time.sleep(0.1)
