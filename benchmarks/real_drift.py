"""Real devices, really slowed: what is reported, where the work goes, and the recovery.

python -m benchmarks.real_drift cpu [SWEEPS]    two nodes; the quota needs root and cgroup version 1
python -m benchmarks.real_drift gpu [SWEEPS]
"""

import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.workloads import product
from tests.clusters import Cluster

LOAD_GPU = "import cupy\nx = cupy.ones((4096, 4096), 'f')\nwhile True: (x @ x).sum().get()"


@contextmanager
def rival(*command):
    with subprocess.Popen(command) as process:
        try:
            time.sleep(3)
            yield
        finally:
            process.kill()


@contextmanager
def quota(node):
    group = Path(f"/sys/fs/cgroup/cpu/passport-{os.getpid()}")
    group.mkdir()
    try:
        (group / "cpu.cfs_period_us").write_text("10000")
        (group / "cpu.cfs_quota_us").write_text("4000")
        for process in node.processes():
            (group / "cgroup.procs").write_text(str(process.pid))
        yield
    finally:
        while pids := (group / "cgroup.procs").read_text().split():  # the node may be starting more
            with suppress(ProcessLookupError):
                (group.parent / "cgroup.procs").write_text(pids[0])
        group.rmdir()


def stage(fleet, task, size, name, sweeps, classes=()):
    import passport

    for _ in range(sweeps):
        passport.sweep("quick", classes=classes)
    store = passport.Store()
    print(f"\n{name}:", dict(store.rows("SELECT device_id, state FROM devices")[1]))
    for row in store.rows(
        "SELECT device_id, kind, kernel_class, round(ratio, 2), cause FROM drift WHERE active"
    )[1]:
        print("  ", *row)
    time.sleep(4)
    futures = [fleet.submit(task, size, seed) for seed in range(80)]
    print("   tasks:", dict(Counter(f.exception() or f.placement.device_id for f in futures)), flush=True)
    time.sleep(2.5)  # for the lanes to go back


def untouched(sweeps, classes=()):
    import passport

    for _ in range(sweeps):
        passport.sweep("quick", classes=classes)
    store = passport.Store()
    ((again,),) = store.rows("SELECT count(*) FROM sweeps WHERE panel = 'confirm'")[1]
    alarms = store.rows("SELECT device_id, kind, kernel_class, ratio FROM drift WHERE kind <> 'speedup'")[1]
    harness.at_most(f"alarms in {sweeps} untouched sweeps ({again} probed again) {alarms}", len(alarms), 0)


def main(kind, sweeps):
    import passport

    with Cluster() as cluster:
        if kind == "gpu":
            cluster.add("box", cpus=len(os.sched_getaffinity(0)), gpus=1)
        else:
            cluster.add("a", cores=[0])
            cluster.add("b", cores=[1])
        cluster.connect()
        few = ("dense_linear", "elementwise")
        untouched(sweeps, few if kind == "gpu" else ())
        task = passport.task("dense_linear", size=lambda n, seed: n)(product)
        if kind == "gpu":
            task.gpu(lambda n, seed: float(((a := __import__("cupy").ones((n, n), "f")) @ a)[0, 0]))
            faults = {"a second process on the GPU": lambda: rival(sys.executable, "-c", LOAD_GPU)}
        else:
            core = str(sorted(os.sched_getaffinity(0))[1])
            faults = {
                "a quota of 0.4 cores on b": lambda: quota(cluster.nodes["b"]),
                "a competing process on b": lambda: rival(
                    "taskset", "-c", core, sys.executable, "-c", "while 1: 0"
                ),
            }
        with passport.Fleet(idle_s=1) as fleet:
            # On a GPU, enough work to be worth opening its lane.
            show = partial(stage, fleet, task, 4096 if kind == "gpu" else 1024)
            fleet.warm()
            show("before", 0)
            for name, fault in faults.items():
                with fault():
                    show(name, 1 if "quota" in name else 2, few)
                show("afterwards", 1, few)


if __name__ == "__main__":
    harness.start()
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 20)
