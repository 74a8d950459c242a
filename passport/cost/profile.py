"""What the passports say about one device's speed."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from passport.cost.curve import Curve
from passport.model.classes import CLASSES, ITEM_BYTES, make_problem

if TYPE_CHECKING:
    import pyarrow as pa

Basis = Literal["measured", "fitted", "borrowed", "roofline", "doubtful"]
Curves = Mapping[tuple[str, int], Curve]  # by dtype and threads

# Assumed where no copy was timed: PCIe 3 as the link; one DDR4 channel or a small card's GDDR6 as memory.
_LINK_BYTES_PER_S, _MEMORY_BYTES_PER_S = 6e9, {"cpu": 2e10, "gpu": 3e11}
# Assumed where no matrix product was timed: GFLOP/s for each GB/s of memory bandwidth.
_BALANCE = {"cpu": 2.0, "gpu": 15.0}
# Floating-point operations in a unit of a class's work, in billions. Memory bounds the other classes.
_GIGAFLOPS = {"dense_linear": 1.0, "fft": 1.0, "all_pairs": 16.0, "divergent": 0.3}
_LAUNCH_S = {"cpu": 1e-6, "gpu": 3e-6}


class Latency(NamedTuple):
    seconds: float
    basis: Basis


@dataclass(eq=False)
class Profile:
    device_id: str
    device_kind: str = "cpu"
    device_model: str = ""
    node: str = ""
    ray_node_id: str = ""
    state: str = "healthy"
    live_state: str = "healthy"  # the state to use if a device that is on record as absent is there after all
    cores: int = 1
    memory_bytes: float = math.inf
    driver_version: str | None = None
    has_cupy: bool = True
    measured_at: float = 0.0
    copy_bytes_per_s: float | None = None
    to_device_bytes_per_s: float = _LINK_BYTES_PER_S
    to_host_bytes_per_s: float = _LINK_BYTES_PER_S
    wrong_classes: frozenset[str] = frozenset()
    load_curves: Callable[[str], Curves] = lambda kernel_class: {}
    lenders: Sequence["Profile"] = ()  # devices of its model and driver, whose curves it may borrow
    beside: str | None = None  # if this stands for a GPU's extra processes in map_batches: that GPU's id
    _curves: dict[str, Curves] = field(default_factory=dict, repr=False)

    def latency(self, kernel_class: str, dtype: str, size: float, threads: int = 1) -> Latency:
        """Measured if this very problem was; else from a curve, a like device's curve, or a roofline."""
        if own := self._from_curves(kernel_class, dtype, size, threads):
            return own
        for lender in self.lenders:
            if lender is not self and (lent := lender._from_curves(kernel_class, dtype, size, threads)):
                return lent if lent.basis == "doubtful" else Latency(lent.seconds, "borrowed")
        return self._roofline(kernel_class, dtype, size, threads)

    @property
    def is_guessed(self) -> bool:
        """Neither it nor a device like it has been measured."""
        return self.state == "unmeasured" and not self.lenders

    def curves(self, kernel_class: str) -> Curves:
        if kernel_class not in self._curves:
            self._curves[kernel_class] = self.load_curves(kernel_class)
        return self._curves[kernel_class]

    def _from_curves(self, kernel_class: str, dtype: str, size: float, threads: int) -> Latency | None:
        curves = self.curves(kernel_class)
        measured = dtype if any(key[0] == dtype for key in curves) else "float32"
        counts = sorted(count for name, count in curves if name == measured)
        if not counts:
            return None
        # Amdahl's law, through the nearest two thread counts that were measured.
        threads = min(max(threads, counts[0]), counts[-1])
        fewer, more = max(n for n in counts if n <= threads), min(n for n in counts if n >= threads)
        few, many = curves[measured, fewer], curves[measured, more]
        share = 0.0 if few is many else (1 / fewer - 1 / threads) / (1 / fewer - 1 / more)
        seconds = few(size) + share * (many(size) - few(size)) if share else few(size)
        if measured != dtype:
            seconds *= max(ITEM_BYTES[dtype] / 4, 1)
        if few.is_doubtful(size) or many.is_doubtful(size):
            return Latency(seconds, "doubtful")
        exact = measured == dtype and threads in counts and size in curves[dtype, threads].points
        return Latency(seconds, "measured" if exact else "fitted")

    def _roofline(self, kernel_class: str, dtype: str, size: float, threads: int) -> Latency:
        entry = CLASSES[kernel_class]
        gigabytes_per_s = (self.copy_bytes_per_s or _MEMORY_BYTES_PER_S[self.device_kind]) / 1e9
        work = entry.work(make_problem(kernel_class, entry.ops[0], dtype, max(round(size), 1)))
        if entry.throughput_unit == "GB/s":
            return Latency(_LAUNCH_S[self.device_kind] + work / gigabytes_per_s, "roofline")
        peak = _BALANCE[self.device_kind] * gigabytes_per_s * threads
        if gemm := self._from_curves("dense_linear", "float32", 2048, threads):
            peak = 2 * 2048**3 / 1e9 / gemm.seconds
        moved = 2 * size ** (2 if kernel_class == "dense_linear" else 1) * ITEM_BYTES[dtype] / 1e9
        flops = work * _GIGAFLOPS.get(kernel_class, 1.0) * max(ITEM_BYTES[dtype] / 4, 1)
        seconds = _LAUNCH_S[self.device_kind] + max(flops / peak, moved / gigabytes_per_s)
        return Latency(seconds, "doubtful" if gemm and gemm.basis == "doubtful" else "roofline")


def profiles_of(devices: Sequence[Mapping[str, Any]], points: "pa.Table | None" = None) -> dict[str, Profile]:
    """From the store's queries `profile_devices` and `profile_points`. Without points they have no curves."""
    load = _curve_loader(points) if points else lambda device_id, kernel_class: {}
    profiles: dict[str, Profile] = {}
    alike: dict[tuple[str, str | None], list[Profile]] = {}
    for row in devices:
        facts = {name: value for name, value in row.items() if value is not None}
        facts["wrong_classes"] = frozenset(facts.get("wrong_classes", ()))
        lenders = alike.setdefault((row["device_model"], row["driver_version"]), [])
        profiles[row["device_id"]] = profile = Profile(
            **facts, load_curves=partial(load, row["device_id"]), lenders=lenders
        )
        if profile.state in ("healthy", "slowed"):
            lenders.append(profile)
    return profiles


def _curve_loader(points: "pa.Table") -> Callable[[str, str], Curves]:
    """Curves are built when first asked for: a large fleet has a hundred thousand."""
    # Not `to_numpy`, which imports pandas: that takes a third of a second.
    kinds = {"threads": "int64", "size": "int64", "latency_s": "float64", "doubtful": "int8"}
    columns = {name: np.from_dlpack(points[name].combine_chunks().cast(kind)) for name, kind in kinds.items()}
    names = {}
    for name in ("device_id", "kernel_class", "dtype"):
        encoded = points[name].combine_chunks().dictionary_encode()
        columns[name], names[name] = np.from_dlpack(encoded.indices), encoded.dictionary.to_pylist()
    edges = np.searchsorted(columns["device_id"], np.arange(len(names["device_id"]) + 1)).tolist()
    spans = {device_id: slice(edges[i], edges[i + 1]) for i, device_id in enumerate(names["device_id"])}

    def load(device_id: str, kernel_class: str) -> Curves:
        if kernel_class not in names["kernel_class"]:
            return {}
        span = spans.get(device_id, slice(0, 0))
        rows = span.start + np.flatnonzero(
            columns["kernel_class"][span] == names["kernel_class"].index(kernel_class)
        )
        grouped: dict[tuple[str, int], dict[int, float]] = {}
        doubtful: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        fields = ("dtype", "threads", "size", "latency_s", "doubtful")
        for dtype, threads, size, latency_s, doubt in zip(
            *(columns[f][rows].tolist() for f in fields), strict=True
        ):
            key = names["dtype"][dtype], threads
            grouped.setdefault(key, {})[size] = latency_s
            doubtful[key] += [size] * doubt
        exponent = CLASSES[kernel_class].exponent
        return {key: Curve(group, exponent, doubtful[key]) for key, group in grouped.items()}

    return load
