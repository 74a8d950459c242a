"""What a sweep finds out, from one measurement up to the sweep's own summary."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from passport.model.classes import Problem

DeviceKind = Literal["cpu", "gpu"]
Status = Literal["ok", "not_probed", "busy", "wrong", "failed", "timeout"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Device(Record):
    """A node's CPU, or one GPU. A field that the device does not tell is None."""

    device_id: str
    device_kind: DeviceKind
    device_model: str
    memory_bytes: int | None = None
    # CPU
    arch: str | None = None
    isa: tuple[str, ...] = ()
    cores: int | None = None  # usable: the least of affinity, cgroup quota and Ray's count
    logical_cores: int | None = None
    efficiency_cores: int | None = None
    cpu_quota: float | None = None
    numa_nodes: int | None = None
    cache_bytes: tuple[int, ...] = ()  # data caches, from level 1
    # GPU
    compute_capability: float | None = None
    pci_bus_id: str | None = None
    driver_version: str | None = None


class Health(Record):
    """Readings taken right after probing, while the device is still warm."""

    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    throttle_reasons: tuple[str, ...] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remapped_rows: int | None = None
    pcie_width: int | None = None
    pcie_generation: int | None = None


class Bandwidths(Record):
    """Bytes per second. A copy on the device counts bytes read plus bytes written."""

    copy_bytes_per_s: Positive | None = None
    copy_one_thread_bytes_per_s: Positive | None = None
    to_device_bytes_per_s: Positive | None = None
    to_host_bytes_per_s: Positive | None = None
    pinned_to_device_bytes_per_s: Positive | None = None
    pinned_to_host_bytes_per_s: Positive | None = None


class Cell(NamedTuple):
    """A problem, and the code that solves it. A GPU's cells have 0 threads."""

    problem: Problem
    backend: str
    kernel: str
    revision: str
    threads: int


class Measurement(NamedTuple):
    """Cells and measurements come by the hundred thousand, so they are tuples. Their passport checks them."""

    cell: Cell
    status: Status
    reason: str | None = None
    latency_s: Positive | None = None
    round_trip_s: Positive | None = None
    spread_s: float | None = None
    samples: int = 0
    throughput: float | None = None
    throughput_unit: str | None = None
    max_rel_error: float | None = None
    shared: bool = False  # another process used the device meanwhile


class DeviceReport(Record):
    """One device's page of a passport."""

    device: Device
    status: Status = "ok"
    reason: str | None = None
    present: bool = True  # False when the device or its node went away
    versions: dict[str, str] = {}
    bandwidths: Bandwidths = Bandwidths()
    health: Health = Health()
    measurements: tuple[Measurement, ...] = ()


class Passport(Record):
    """One node in one sweep. It carries no time: the registry's clock orders history."""

    sweep_id: str = Field(pattern=r"^[\w-]{1,64}$")
    node: str
    ray_node_id: str | None = None
    namesake: bool = False  # shares its name with another live node
    labels: dict[str, str] = {}
    reports: tuple[DeviceReport, ...]


class Trouble(Record):
    """A node, or one of its devices, that a sweep could not measure whole."""

    node: str
    device_id: str | None = None
    status: Status
    reason: str

    def __str__(self) -> str:
        return f"{self.status}: {self.node}{f' ({self.device_id})' if self.device_id else ''}: {self.reason}"


class Sweep(Record):
    sweep_id: str
    panel: str
    whole_cluster: bool
    started_at: datetime
    finished_at: datetime | None = None
    nodes: int = 0
    troubles: tuple[Trouble, ...] = ()


class SweepResult(Sweep):
    """What `passport.sweep` returns."""

    store_host: str
    store_path: str
    passports: tuple[Passport, ...] = Field(default=(), repr=False)

    @property
    def ok(self) -> bool:
        return not self.troubles
