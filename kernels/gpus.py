"""Discovering and watching NVIDIA GPUs through NVML, which opens no CUDA context and so disturbs nobody.

Every question has a deadline. `discover` reports a missed one as a fault; the others raise DriverHangError.
"""

import ctypes
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pynvml as nvml

from passport.kernels.driver import DriverCall, DriverHangError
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
_MPS_SERVER = "nvidia-cuda-mps-server"
_PROC = Path("/proc")


class Inventory(NamedTuple):
    visible: list[Device]  # in CUDA's order, which is the order of Ray's GPU ids
    faults: list[str]  # GPUs that cannot be described, or a driver that does not answer
    named: frozenset[str] = frozenset()  # the ids of all that can be told apart, visible or not


def ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Call an NVML function. None if the device does not support it."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None


def _handle(device_id: str) -> Any:
    nvml.nvmlInit()
    return nvml.nvmlDeviceGetHandleByUUID(device_id.partition("~")[0])


def about[T](device_id: str, question: Callable[[Any], T]) -> T | None:
    """Call a function with the GPU's NVML handle. None if the driver does not know that GPU."""

    def put() -> T | None:
        gpu = ask(_handle, device_id)
        return None if gpu is None else question(gpu)

    return DriverCall(device_id, put).result()


def _tokens() -> Iterator[str]:
    """Ray's names for the GPUs: the parts of CUDA_VISIBLE_DEVICES, with any spaces left in."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    return iter(wanted.split(",")) if wanted else map(str, itertools.count())


def by_token(visible: Sequence[Device]) -> dict[str, Device]:
    return dict(zip(_tokens(), visible, strict=False))


def token_at(place: int) -> str:
    return next(itertools.islice(_tokens(), place, None))


def confine_to(token: str) -> None:
    """Show CUDA only this GPU. Ray can be told not to do so itself."""
    os.environ["CUDA_VISIBLE_DEVICES"] = token.strip()


def discover() -> Inventory:
    """The GPUs that this process may use."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is not None and wanted.strip() in ("", "-1", "NoDevFiles"):
        return Inventory([], [])
    try:
        count = DriverCall("its GPUs", _count).result()
    except nvml.NVMLError as error:
        return Inventory([], [] if error.value in _NO_GPU else [f"NVML does not start: {error}"])
    except DriverHangError as error:
        return Inventory([], [str(error)])
    cards, slices, faults = _survey(count)
    named = frozenset(device.device_id for device in (*cards, *slices))
    # CUDA puts the fastest card first. Among equal cards that is NVML's order too.
    if len({card.device_model for card in cards}) > 1 and "MIG-" not in (wanted or ""):
        try:
            buses = DriverCall("the order of its GPUs", _cuda_buses).result()
        except DriverHangError as error:
            return Inventory([], [*faults, str(error)])
        if buses is not None:
            by_bus = {card.pci_bus_id: card for card in cards}
            # Leaving a card out would give its number to the next.
            return Inventory([by_bus[bus] for bus in takewhile(by_bus.__contains__, buses)], faults, named)
    return Inventory(select_visible(cards, slices, wanted), faults, named)


def _count() -> int:
    nvml.nvmlInit()
    return nvml.nvmlDeviceGetCount()


def _survey(count: int) -> tuple[list[Device], list[Device], list[str]]:
    """The cards, all MIG slices, and the faults. Cards are asked at once, so that hangs do not add up."""
    told: list[list[Device]] = [[] for _ in range(count)]
    calls = [DriverCall(f"GPU {i}", partial(_read_card, i, told[i])) for i in range(count)]
    cards, slices, faults = [], [], []
    for index, call in enumerate(calls):
        try:
            call.result()
        except nvml.NVMLError as error:
            faults.append(f"GPU {index} does not answer: {error}")
            continue
        except DriverHangError as error:
            faults.append(str(error))
            if not told[index]:  # the cards after it would be taken for their neighbours
                faults[-1] += ", so the GPUs after it are left out too" * (index + 1 < count)
                break
        cards.append(told[index][0])  # CUDA's index gives the first slice
        slices += [part for part in told[index] if part.device_id.startswith("MIG-")]
    return cards, slices, faults


def _read_card(index: int, told: list[Device]) -> None:
    """Fills `told` with the card or its slices. Ids are read first, so a later hang can name its device."""
    card = nvml.nvmlDeviceGetHandleByIndex(index)
    parts = _mig_slices(card) or [card]
    told[:] = [
        Device(
            device_id=nvml.nvmlDeviceGetUUID(part),
            device_kind="gpu",
            device_model=nvml.nvmlDeviceGetName(part),
        )
        for part in parts
    ]
    told[:] = [
        Device(**named.model_dump(exclude_unset=True), **_facts(part, card))
        for named, part in zip(told, parts, strict=True)
    ]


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
    if not (ask(nvml.nvmlDeviceGetMigMode, card) or [0])[0]:
        return []
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(card))
    return [part for i in slots if (part := ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, i))]


def _facts(handle: Any, card: Any) -> dict[str, Any]:
    capability = ask(nvml.nvmlDeviceGetCudaComputeCapability, card)
    memory, pci = ask(nvml.nvmlDeviceGetMemoryInfo, handle), ask(nvml.nvmlDeviceGetPciInfo, card)
    return {
        "memory_bytes": memory.total if memory else None,
        "compute_capability": capability[0] + capability[1] / 10 if capability else None,
        "pci_bus_id": bus_id(pci.busId) if pci else None,
        "driver_version": ask(nvml.nvmlSystemGetDriverVersion),
    }


def bus_id(text: str) -> str:
    """NVML pads the domain to eight digits, CUDA to four."""
    return text.lower()[-12:]


def _cuda_buses() -> list[str] | None:
    """The GPUs' PCI bus ids in CUDA's order. The driver is asked directly, since CuPy may be absent."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    return [
        "" if cuda.cuDeviceGetPCIBusId(text, 32, i) else bus_id(text.value.decode())
        for i in range(count.value)
    ]


def cuda_version() -> int | None:
    """The newest major version of CUDA that the driver runs."""
    version = DriverCall("its version", partial(ask, nvml.nvmlSystemGetCudaDriverVersion)).result()
    return (version or 0) // 1000 or None


def health(device_id: str) -> Health:
    return about(device_id, _health) or Health()


def _health(gpu: Any) -> Health:
    throttles = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu)
    power, limit = ask(nvml.nvmlDeviceGetPowerUsage, gpu), ask(nvml.nvmlDeviceGetEnforcedPowerLimit, gpu)
    rows = ask(nvml.nvmlDeviceGetRemappedRows, gpu)
    corrected, uncorrected = (
        ask(nvml.nvmlDeviceGetTotalEccErrors, gpu, kind, nvml.NVML_AGGREGATE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    return Health(
        clock_mhz=ask(nvml.nvmlDeviceGetClockInfo, gpu, nvml.NVML_CLOCK_SM),
        max_clock_mhz=ask(nvml.nvmlDeviceGetMaxClockInfo, gpu, nvml.NVML_CLOCK_SM),
        memory_clock_mhz=ask(nvml.nvmlDeviceGetClockInfo, gpu, nvml.NVML_CLOCK_MEM),
        temperature_c=ask(nvml.nvmlDeviceGetTemperature, gpu, nvml.NVML_TEMPERATURE_GPU),
        power_w=None if power is None else power / 1000,
        power_limit_w=None if limit is None else limit / 1000,
        throttle_reasons=None
        if throttles is None
        else tuple(v for b, v in _THROTTLES.items() if throttles & b),
        ecc_corrected=corrected,
        ecc_uncorrected=uncorrected,
        remapped_rows=rows[0] + rows[1] if rows else None,
        pcie_width=ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, gpu),
        pcie_generation=ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, gpu),
    )


def usage(device_id: str) -> tuple[float, float] | None:
    """The share of the last moments in which it computed, and the share of its memory that is taken."""
    rates = about(device_id, partial(ask, nvml.nvmlDeviceGetUtilizationRates))
    memory = about(device_id, partial(ask, nvml.nvmlDeviceGetMemoryInfo))
    return (rates.gpu / 100, memory.used / memory.total) if rates and memory else None


def processes(device_id: str, excused: Collection[int] = ()) -> list[int]:
    """The processes with a CUDA context on the GPU, except the MPS server and the `excused` ones.

    In a container the ids may be the host's, so prefer to count them.
    """
    return about(device_id, partial(_others, excused)) or []


def _others(excused: Collection[int], gpu: Any) -> list[int]:
    users = _users(gpu)
    others = [pid for pid in users if pid not in excused]
    if others and (unlisted := set(excused) - set(users)):
        # In a container, NVML may list an excused process under its id on the host. Find and drop those.
        minor = ask(nvml.nvmlDeviceGetMinorNumber, gpu)
        disguised = sum(bool(_has_context(pid, minor)) for pid in unlisted)
        for pid in [pid for pid in others if _has_context(pid, minor) is False][:disguised]:
            others.remove(pid)
    return others


def _users(gpu: Any) -> list[int]:
    """The server of MPS, NVIDIA's Multi-Process Service, holds a context but only works for its clients."""
    listed = [p.pid for p in ask(nvml.nvmlDeviceGetComputeRunningProcesses, gpu) or ()]
    clients = [p.pid for p in ask(nvml.nvmlDeviceGetMPSComputeRunningProcesses, gpu) or ()]
    names = {pid: ask(nvml.nvmlSystemGetProcessName, pid) for pid in listed if pid not in clients}
    servers = [pid for pid, name in names.items() if name and _MPS_SERVER in name]
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    if not servers and (clients or os.path.exists(f"{pipes}/control")):
        servers = [pid for pid, name in names.items() if not name][:1]  # a container cannot read its name
    return [pid for pid in listed if pid not in servers] + [pid for pid in clients if pid not in listed]


def _has_context(pid: int, minor: int | None) -> bool | None:
    """Whether a process maps the device files of a context on /dev/nvidia`minor`. None if that is hidden."""
    try:
        mapped = set((_PROC / str(pid) / "maps").read_text("utf-8", "replace").split())
    except PermissionError:
        return None
    except OSError:
        return False
    return "/dev/nvidia-uvm" in mapped and (minor is None or f"/dev/nvidia{minor}" in mapped)


def outside_use(device_id: str, excused: Collection[int] = (), patience_s: float = 1.5) -> str | None:
    """Evidence that someone else uses a GPU on which we hold no context yet.

    An `excused` process may hold a context, so long as it is idle. `patience_s` lets a worker exit.
    """
    # Every probe and lane starts here, so a card that hung while it was described hangs for them too.
    about(device_id, lambda gpu: _facts(gpu, gpu))
    give_up = time.monotonic() + patience_s
    while True:
        rates = about(device_id, partial(ask, nvml.nvmlDeviceGetUtilizationRates))
        evidence = None
        if others := processes(device_id, excused):
            evidence = f"in use outside Ray by process {', '.join(map(str, others))}"
        elif rates and rates.gpu >= _BUSY_PERCENT:
            evidence = f"in use outside Ray: {rates.gpu}% utilisation"
        if evidence is None or time.monotonic() >= give_up:
            return evidence
        time.sleep(0.1)
