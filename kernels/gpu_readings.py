"""What a GPU's driver says of its faults: Xid events, row remaps and the PCIe link.

An Xid is NVIDIA's numbered report of an error. The newest event of each number is a reading such as `xid_79`,
whose value is its age in seconds. Every probe that finds an event in the kernel's log gives it the same note.
"""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pynvml as nvml

from passport.kernels.driver import DriverCall, DriverHangError
from passport.kernels.gpus import about, ask, bus_id
from passport.model.records import Reading

_KERNEL_LOG = "/dev/kmsg"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# Priority, record number, microseconds since boot; then the driver's words, with the bus and the Xid.
_LOGGED = re.compile(rb"^\d+,(\d+),(\d+),[^;\n]*;NVRM: Xid \((?:PCI:)?([\da-fA-F:]+)[^)\n]*\): (\d+)", re.M)
_MOST_EVENTS = 1000  # in one look: a broken card may report without end


class _Event(NamedTuple):
    at: float  # by time.monotonic
    note: str


class Watching:
    """Collects a GPU's fault readings. Create it before the load begins. Unreported ones are left out.

    A driver that hangs raises DriverHangError, except in `close`.
    """

    def __init__(self, device_id: str) -> None:
        self._device_id = device_id
        self._card: Any = None
        self._events: Any = None
        self._bus = ""
        self._log: int | None = None
        self._newest: dict[int, _Event] = {}  # by Xid
        self._logged: set[int] = set()  # the Xids that the log has shown since this began
        self._began = time.monotonic()
        about(device_id, self._subscribe)
        if self._bus:
            with contextlib.suppress(OSError):  # most systems let only root read it
                self._boot = _BOOT_ID.read_text("ascii")[:8]
                self._log = os.open(_KERNEL_LOG, os.O_RDONLY | os.O_NONBLOCK)
            self._newest.update(self._read_log())

    def readings(self) -> list[Reading]:
        """All that is known so far, so a later answer replaces an earlier one."""
        if self._card is None:
            return []
        counters, heard = DriverCall(self._device_id, lambda: (self._counters(), self._hear())).result()
        for xid, event in self._read_log():
            # The log's clock drifts from ours.
            self._newest[xid] = event._replace(at=max(event.at, self._began))
            self._logged.add(xid)
        now = time.monotonic()
        for xid in heard - self._logged:
            self._newest[xid] = _Event(now, f"NVML event {secrets.token_hex(4)}")
        return counters + [
            Reading(f"xid_{xid}", max(now - event.at, 0.0), note=event.note)
            for xid, event in sorted(self._newest.items())
        ]

    def close(self) -> None:
        events, log = self._events, self._log
        self._events = self._log = None
        if log is not None:
            os.close(log)
        if events is not None:
            with contextlib.suppress(DriverHangError):
                DriverCall(self._device_id, lambda: ask(nvml.nvmlEventSetFree, events)).result()

    def _subscribe(self, gpu: Any) -> None:
        is_slice = self._device_id.startswith("MIG-")
        self._card = ask(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, gpu) if is_slice else gpu
        if self._card is None:
            return
        if pci := ask(nvml.nvmlDeviceGetPciInfo, self._card):
            self._bus = bus_id(pci.busId).partition(".")[0]
        if (events := ask(nvml.nvmlEventSetCreate)) is not None:
            try:
                nvml.nvmlDeviceRegisterEvents(self._card, nvml.nvmlEventTypeXidCriticalError, events)
                self._events = events
            except nvml.NVMLError:
                ask(nvml.nvmlEventSetFree, events)

    def _counters(self) -> list[Reading]:
        _, _, pending, failed = ask(nvml.nvmlDeviceGetRemappedRows, self._card) or [None] * 4
        values = {
            "remap_pending": pending,
            "remap_failed": failed,
            "pcie_replays": ask(nvml.nvmlDeviceGetPcieReplayCounter, self._card),
            "pcie_full_width": ask(nvml.nvmlDeviceGetMaxPcieLinkWidth, self._card),
            "pcie_full_generation": ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration, self._card),
        }
        return [Reading(name, float(value)) for name, value in values.items() if value is not None]

    def _hear(self) -> set[int]:
        """The Xids that NVML has queued. An empty queue is an error to it."""
        heard = set()
        for _ in range(0 if self._events is None else _MOST_EVENTS):
            if (event := ask(nvml.nvmlEventSetWait_v2, self._events, 0)) is None:
                break
            if event.eventType == nvml.nvmlEventTypeXidCriticalError:
                heard.add(event.eventData)
        return heard

    def _read_log(self) -> Iterator[tuple[int, _Event]]:
        """This card's Xids in the records not yet read."""
        records = []
        while self._log is not None:
            try:
                records.append(os.read(self._log, 8192))
            except BrokenPipeError:  # unread records were overwritten; the next read goes on after them
                continue
            except OSError:
                break
            if not records[-1]:
                break
        for number, stamp, bus, xid in _LOGGED.findall(b"".join(records)):
            if bus_id(bus.decode()) == self._bus:
                yield (
                    int(xid),
                    _Event(int(stamp) / 1e6, f"kernel log, boot {self._boot}, record {int(number)}"),
                )
