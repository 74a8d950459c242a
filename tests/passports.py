"""Made-up passports, for tests of what happens after measuring."""

import functools
import json
import shutil
import tempfile
from datetime import datetime
from pathlib import Path

from passport import Store
from passport.kernels.host import describe_cpu
from passport.model.classes import CLASSES, make_problem
from passport.model.records import Cell, Device, DeviceReport, Health, Measurement, Passport
from passport.registry import Registry
from passport.store.database import PUBLIC_VIEWS


def cell(kernel_class="fft", size=None, kernel="k", revision="r1", threads=1, dtype="float32"):
    entry = CLASSES[kernel_class]
    problem = make_problem(kernel_class, entry.ops[0], dtype, size or entry.reference_size)
    return Cell(problem, "cpu", kernel, revision, threads)


def measured(latency_s, *key, spread_s=0.0, error=0.0, shared=False, **named):
    """`latency_s` may be a status instead."""
    if isinstance(latency_s, str):
        return Measurement(cell(*key, **named), latency_s, "made up")
    return Measurement(
        cell(*key, **named),
        "ok",
        None,
        latency_s,
        latency_s,
        spread_s,
        5,
        1 / latency_s,
        "GB/s",
        error,
        shared,
    )


def report(device_id, *measurements, kind="cpu", model="m", health=None, versions=None, **facts):
    facts = ({"cores": 1} if kind == "cpu" else {}) | facts
    worst = next((m.status for m in measurements if m.status != "ok"), "ok")
    return DeviceReport(
        device=Device(device_id=device_id, device_kind=kind, device_model=model, **facts),
        status=worst,
        reason=None if worst == "ok" else "made up",
        measurements=measurements,
        health=Health(**health or {}),
        versions=versions or {},
    )


def passport(sweep, node, *reports, **facts):
    return Passport(
        sweep_id=sweep.sweep_id, node=node, reports=reports, **{"ray_node_id": f"id-{node}"} | facts
    )


def record(store, nodes, whole=True, registry=None):
    """One sweep. `nodes` maps a name to its reports, or to the FFT latency of its one device."""
    registry = registry or Registry(store)
    sweep = registry.open("made-up", whole_cluster=whole)
    for name, given in nodes.items():
        reports = given if isinstance(given, list) else [report(f"{name}/cpu", measured(given))]
        registry.push(passport(sweep, name, *reports))
    return registry.close(sweep.sweep_id)[0]


def record_bench(store, seconds, function="work.step", **named):
    """One bench. `seconds` maps a node to the time on its CPU, or to a status. `named` are other columns."""

    def row(node, given):
        who = {"node": node, "device_id": f"{node}/cpu", "device_kind": "cpu", "device_model": "m"}
        what = {"function": function, "code_hash": "c", "revision": "r1", "dtype": "float32", "threads": 1}
        what |= {"arguments": "float32[8]", "arguments_hash": "a", "shared": False, "output_bytes": 0}
        if isinstance(given, str):
            return who | what | {"status": given, "reason": "made up"} | named
        times = {"latency_s": given, "round_trip_s": given, "spread_s": 0, "samples": 5}
        return who | what | {"status": "ok"} | times | named

    return Registry(store).record_bench([row(*each) for each in seconds.items()])


def built_once(fill):
    """`fill(store)` runs once. Each call then copies what it made, as every sweep takes a second."""

    @functools.cache
    def original():
        fill(store := Store(tempfile.mkdtemp(dir=Path.home())))
        return store.path

    def copy_to(store):
        shutil.copytree(original(), store.path)
        return store

    return functools.wraps(fill)(copy_to)


def vouch_for(store, node, cpus=1, kernel_class="dense_linear"):
    """A passport for a real node of a test's cluster, so that no Fleet probes it. A sweep takes seconds."""
    device = describe_cpu(node, cpus)
    reading = measured(0.1, kernel_class)
    record(store, {node: [DeviceReport(device=device, status="ok", measurements=[reading])]}, whole=False)


def column(store, query, *parameters):
    return [row[0] for row in store.rows(query, parameters)[1]]


def views(store, names=PUBLIC_VIEWS):
    """Every view's rows as JSON would have them, less what depends on the present time and place."""

    def plain(row):
        kept = {name: value for name, value in row.items() if name != "age_s"}
        return json.loads(json.dumps(kept, default=datetime.timestamp))

    return {name: sorted(map(plain, store.records(f"FROM {name}")), key=repr) for name in names}
