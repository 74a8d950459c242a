"""Made-up fleets for the report's tests. All their figures are simulated."""

from datetime import UTC, datetime, timedelta
from random import Random

from passport.model.classes import CLASSES
from passport.model.links import Link
from passport.model.soak import SoakSample
from passport.registry import Registry
from tests.passports import measured, passport, report

NASTY = '<script>window.hacked=1</script><b>"\\\n{{plotly}}%{x}&#'
SIZES = (2**10, 2**14, 2**18, 2**22)  # the last is the reference size of fft


def publish(store, nodes, days_ago=0, links=(), panel="made-up"):
    """One sweep, not judged, which is much quicker."""
    registry = Registry(store, lambda: datetime.now(UTC) - timedelta(days=days_ago))
    sweep = registry.open(panel, whole_cluster=False)
    for name, reports in nodes.items():
        registry.push(passport(sweep, name, *reports))
    registry.add_links(sweep.sweep_id, links)
    registry.publish(sweep.sweep_id)
    return registry


def cpu(name, cores, slowness=1, model="Zen", spread_s=0.0):
    """`slowness` applies only on all threads."""
    cells = [
        measured(
            (slowness if threads > 1 else 1) * size * 1e-7 / threads,
            size=size,
            threads=threads,
            spread_s=spread_s,
        )
        for size in SIZES
        for threads in (1, cores)
    ]
    scan = [measured((slowness if t > 1 else 1) * 0.8 / t, "scan", threads=t) for t in (1, cores)]
    return report(name, *cells, *scan, model=model, cores=cores, memory_bytes=2**36)


def gpu(name, slowness=1, soaks=()):
    """Faster than two cores from 2^14 elements on, but than 64 cores only at 2^22. Its copies take 10 ms."""
    cells = [measured(slowness * (5e-4 + size * 1e-10), size=size, threads=0) for size in SIZES]
    cells = [cell._replace(round_trip_s=cell.latency_s + 0.01) for cell in cells]
    return report(name, *cells, kind="gpu", model="Card").model_copy(update={"soaks": soaks})


def crashed(name):
    """A GPU whose probe died before its first cell."""
    return report(name, kind="gpu", model="Card").model_copy(
        update={"status": "failed", "reason": "no driver"}
    )


def mixed(store):
    """Three nodes of 2 cores and one of 64, of one model, and two GPUs. The last node becomes slow."""
    for days_ago, slowness in ((4, 1), (3, 1), (2, 3), (1, 3)):
        soaks = tuple(SoakSample(30.0 * i, 2000.0 if i < 3 else 1500.0, 0, 30.0) for i in range(1, 11))
        nodes = {
            name: [cpu(f"{name}/cpu", 2, spread_s=0.1 * (name == "worker-11"))]
            for name in ("worker-1", "worker-10", "worker-11")
        }
        nodes["big"] = [cpu("big/cpu", 64), gpu("GPU-a", soaks=soaks * (days_ago == 3))]
        nodes[NASTY] = [cpu(NASTY, 16, slowness, model=NASTY), gpu("GPU-b", 1.1 * slowness)]
        links = [Link("big", "worker-1", 1e8 * days_ago, 2e-4), Link("worker-10", "big", 1.25e9, 2e-4)]
        registry = publish(store, nodes, days_ago, links)
    registry.judge()


def generated(store, seed):
    """Unlike devices, of which some lack a size and one is quarantined. Each class is a case of its own."""
    random, nodes = Random(seed), {}
    for number in range(7):
        kind, cells = "gpu" if number > 3 else "cpu", []
        for name in CLASSES:
            start_s = 10 ** random.uniform(*(-5, -2) if kind == "gpu" else (-7, -4))
            each_s, copy_s = (
                10 ** random.uniform(*(-10, -7.5) if kind == "gpu" else (-9, -7)),
                10 ** random.uniform(-10, -8),
            )
            for size in (size for size in SIZES if random.random() < 0.8):
                cell = measured(start_s + size * each_s, name, size, threads=int(kind == "cpu"))
                cells.append(cell._replace(round_trip_s=cell.latency_s + size * copy_s * (kind == "gpu")))
        nodes[f"n{number}"] = [report(f"d{number}", *cells, kind=kind, model=kind)]
    publish(store, nodes).record("quarantine", store.find_devices(random.choice([*nodes])), None)


def slowed_together(store):
    """280 GPUs, slow in 8 classes: 2,240 findings."""
    for days_ago, slowness in ((4, 1), (3, 1), (2, 1.5), (1, 1.5)):
        cells = [measured(0.01 * slowness, name, threads=0) for name in CLASSES]
        nodes = {f"n{n}": [report(f"GPU-{n}-{i}", *cells, kind="gpu") for i in range(28)] for n in range(10)}
        registry = publish(store, nodes, days_ago)
    registry.judge()
