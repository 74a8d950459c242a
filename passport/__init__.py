"""Passport: measure every device of a Ray cluster, keep the record, and place work by it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from passport.cluster.benching.bench import bench as bench
    from passport.cluster.fleet.executor import Fleet as Fleet
    from passport.cluster.fleet.ray_options import label_selector as label_selector
    from passport.cluster.fleet.ray_options import ray_options as ray_options
    from passport.cluster.probing.check import check as check
    from passport.cluster.probing.sweep import sweep as sweep
    from passport.cluster.tasks.task import task as task
    from passport.estimates import estimate as estimate
    from passport.estimates import matmul_model as matmul_model
    from passport.kernels.declare import kernel as kernel
    from passport.kernels.declare import kernel_class as kernel_class
    from passport.kernels.workloads import Workload as Workload
    from passport.model.errors import PassportError as PassportError
    from passport.store import Store as Store

# Loaded on first use: Ray, numba and CuPy each take longer to import than a query takes to run.
_HOMES = {
    "Fleet": "cluster.fleet.executor",
    "PassportError": "model.errors",
    "Store": "store",
    "Workload": "kernels.workloads",
    "bench": "cluster.benching.bench",
    "check": "cluster.probing.check",
    "estimate": "estimates",
    "kernel": "kernels.declare",
    "kernel_class": "kernels.declare",
    "label_selector": "cluster.fleet.ray_options",
    "matmul_model": "estimates",
    "ray_options": "cluster.fleet.ray_options",
    "sweep": "cluster.probing.sweep",
    "task": "cluster.tasks.task",
}
_SUBPACKAGES = ("adapters", "cost", "drift", "kernels", "model", "placement")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("hardware-passport")
    if name in _SUBPACKAGES:
        return import_module(f"passport.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'passport' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"passport.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBPACKAGES]
