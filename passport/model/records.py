"""What a sweep finds out, from one measurement up to the sweep's own summary."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from passport.model.classes import Problem
from passport.model.errors import UsageError
from passport.model.html_table import html_table
from passport.model.soak import SoakSample

MAX_DEVICES, MAX_CELLS, MAX_TEXT = 256, 200_000, 1024  # in one passport
_TROUBLES_SHOWN = 10  # in a sweep's repr

DeviceKind = Literal["cpu", "gpu"]
Status = Literal["ok", "not_probed", "busy", "wrong", "failed", "timeout"]
Unwell = Literal["slowed", "degraded", "failing", "quarantined"]  # the states that a sweep reports
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
SweepId = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def record_of[R: Record](kind: type[R], row: Mapping[str, Any]) -> R:
    """From a row that has other columns too."""
    return kind.model_validate({name: row[name] for name in kind.model_fields if row.get(name) is not None})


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


class Reading(NamedTuple):
    """A counter of a device, or the result of a test that is no cell. docs/reference/sql.md lists them."""

    reading: str
    value: float
    core: int | None = None
    note: str | None = None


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


class Fingerprint(NamedTuple):
    """All that a device's passport hangs on."""

    device: Device
    versions: dict[str, str]
    cells: list[Cell]  # that the panel would measure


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
    readings: tuple[Reading, ...] = ()
    soaks: tuple[SoakSample, ...] = ()


class Passport(Record):
    """One node in one sweep. It carries no time: the registry's clock orders history."""

    sweep_id: SweepId
    node: str
    ray_node_id: str | None = None
    namesake: bool = False  # shares its name with another live node
    labels: dict[str, str] = {}
    reports: tuple[DeviceReport, ...]


def check_limits(passport: Passport) -> None:
    """Refuse what would swamp the store, or make its views ambiguous."""
    reports, who = passport.reports, f"the passport of {passport.node[:80]!r}"
    cells = sum(len(report.measurements) + len(report.readings) + len(report.soaks) for report in reports)
    if len(reports) > MAX_DEVICES or cells > MAX_CELLS:
        raise UsageError(
            f"{who} has {len(reports)} devices and {cells} cells; at most {MAX_DEVICES} and {MAX_CELLS}"
        )
    texts = [passport.node, *passport.labels, *passport.labels.values()]
    for report in reports:
        texts += [report.device.device_id, report.device.device_model, *report.versions.values()]
        if len({m.cell for m in report.measurements}) < len(report.measurements):
            raise UsageError(f"{who} has a cell twice")
        if any(m.status == "ok" and not m.latency_s for m in report.measurements):
            raise UsageError(f"{who} has a cell that is ok, but has no latency")
    if max(map(len, texts)) > MAX_TEXT or len(texts) > MAX_CELLS:
        raise UsageError(f"{who} has a name or label of over {MAX_TEXT} characters, or far too many")
    if len({report.device.device_id for report in reports}) < len(reports):
        raise UsageError(f"{who} has a device twice")


class Trouble(Record):
    """A node, or one of its devices, that a sweep could not measure whole."""

    node: str
    device_id: str | None = None
    status: Status | Unwell
    reason: str

    def __str__(self) -> str:
        return f"{self.status}: {self.node}{f' ({self.device_id})' if self.device_id else ''}: {self.reason}"


class OwnClass(Record):
    """A class that a plugin added, as far as the store must know it."""

    kernel_class: str
    op: str
    reference_size: int
    exponent: float


class Sweep(Record):
    sweep_id: SweepId
    panel: str
    whole_cluster: bool
    started_at: datetime
    finished_at: datetime | None = None
    nodes: int = 0
    troubles: tuple[Trouble, ...] = ()
    classes: tuple[OwnClass, ...] = ()


class SweepResult(Sweep):
    """What `passport.sweep` returns."""

    store_host: str
    store_path: str
    passports: tuple[Passport, ...] = Field(default=(), repr=False)

    @property
    def ok(self) -> bool:
        return not self.troubles

    def _headline(self) -> str:
        devices = sum(len(passport.reports) for passport in self.passports)
        counts = f"nodes: {self.nodes:,}, devices: {devices:,}, troubles: {len(self.troubles):,}"
        return f"{self.sweep_id}, panel {self.panel}, {counts}"

    def __repr__(self) -> str:
        lines = [f"  {str(trouble)[:200]}" for trouble in self.troubles[:_TROUBLES_SHOWN]]
        lines += [f"  and {len(self.troubles) - len(lines):,} more"] * (len(self.troubles) > len(lines))
        return "\n".join([f"<Sweep {self._headline()}>", *lines])

    __str__ = __repr__

    def _repr_html_(self) -> str:
        """For notebooks. Devices in trouble come first, so that a large fleet's table still shows them."""
        states = {trouble.device_id: trouble.status for trouble in self.troubles}
        devices = [
            (
                passport.node,
                report.device.device_id,
                report.device.device_model,
                states.get(report.device.device_id, report.status),
                sum(measurement.status == "ok" for measurement in report.measurements),
                (speed := report.bandwidths.copy_bytes_per_s) and speed / 1e9,
            )
            for passport in self.passports
            for report in passport.reports
        ]
        devices.sort(key=lambda row: (row[3] == "ok", *row[:2]))
        headers = "node", "device", "model", "status", "measurements", "memory copy (GB/s)"
        troubles = [(each.node, each.device_id, each.status, each.reason) for each in self.troubles]
        html = html_table(headers, devices, f"Sweep {self._headline()}")
        return html + (
            html_table(("node", "device", "status", "reason"), troubles, "Troubles") if troubles else ""
        )
