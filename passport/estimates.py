"""The cost model, fed from a store."""

import numpy as np

from passport.cost import MatmulModel, Profile, profiles_of
from passport.cost.profile import Latency
from passport.model.classes import CLASSES, KernelClass, add_class, class_key, find_class, find_dtype
from passport.model.errors import UsageError
from passport.model.nodes import find_device
from passport.model.units import parse_size
from passport.store import Store


def stored_class(name: str, store: Store) -> KernelClass:
    """A built-in class, or one that a plugin measured into the store and that need not be loaded here."""
    for row in () if class_key(name) in CLASSES else store.records("FROM classes"):
        if row["kernel_class"] not in CLASSES:
            size, exponent = row["reference_size"], row["exponent"]
            add_class(
                KernelClass(row["kernel_class"], (row["op"],), "", size, "", lambda p: p.size / 1e9, exponent)
            )
    return find_class(name)


def estimate(
    kernel_class: str,
    size: int | str,
    *,
    dtype: str = "float32",
    threads: int = 1,
    store: Store | None = None,
) -> dict[str, Latency]:
    """By device: the class's kernel's seconds at any size, and whether they are "measured", "fitted",
    "borrowed" from a like device, a "roofline", or "doubtful"."""
    store = store or Store()
    problem = stored_class(kernel_class, store).name, find_dtype(dtype), parse_size(size), threads
    return {id_: profile.latency(*problem) for id_, profile in _profiles(store).items()}


def matmul_model(device: str, dtype: str = "float32", *, store: Store | None = None) -> MatmulModel:
    """Fitted on a CPU's tiled kernels, which the `full` panel measures."""
    store = store or Store()
    device_id = find_device(device, _profiles(store).values()).device_id
    if model := matmul_models(store, [device_id], find_dtype(dtype)).get(device_id):
        return model
    raise UsageError(
        f"no tiled {dtype} kernel was measured on {device_id}: run `passport sweep --panel full`"
    )


def matmul_models(store: Store, device_ids: list[str], dtype: str) -> dict[str, MatmulModel]:
    if not device_ids:
        return {}
    timings = store.named("tiled_timings", [device_ids, dtype])
    owners = np.array(timings["device_id"].to_pylist(), object)
    return {id_: MatmulModel.fit(timings.filter(owners == id_)) for id_ in set(owners)}


def _profiles(store: Store) -> dict[str, Profile]:
    return profiles_of(*store.profile_tables())
