"""`passport bench` on two unlike nodes, against a hand-written script that times a task on each.

python -m benchmarks.bench
"""

import json
import os
import statistics
import subprocess
import sys

from benchmarks import harness
from tests.clusters import OLD_ISA, Cluster

WORK = "def square(x):\n    return x @ x\n"
PEER = """
import json, statistics, sys, time
import numpy as np, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

@ray.remote
def timed(x):
    x @ x
    times, end = [], time.perf_counter() + 1
    while len(times) < 3 or (time.perf_counter() < end and len(times) < 75):
        began = time.perf_counter()
        x @ x
        times.append(time.perf_counter() - began)
    return statistics.median(times)

ray.init(logging_level="ERROR")
x = ray.put(np.random.rand(*[int(sys.argv[1])] * 2))
on = lambda node: timed.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False))
refs = {node["Labels"]["name"]: on(node).remote(x) for node in ray.nodes()}
print(json.dumps([{"node": name, "latency_s": ray.get(ref)} for name, ref in refs.items()]))
"""


def compare(size, home, address):
    ours = ["-m", "passport", "bench", "work.py:square", f"np.random.rand({size}, {size})", "--format=json"]
    programs = {"passport bench": ours, "a script": ["-c", PEER, str(size)]}
    found = {name: {} for name in programs}

    def run(name):
        options = {"cwd": home, "env": os.environ | {"RAY_ADDRESS": address}, "stderr": subprocess.DEVNULL}
        seconds, said = harness.timed(
            lambda: subprocess.check_output([sys.executable, *programs[name]], **options)
        )
        for row in json.loads(said):
            found[name].setdefault(row["node"], []).append(row["latency_s"])
        return seconds

    print(f"{size} x {size}")
    harness.side_by_side({name: lambda name=name: run(name) for name in programs})
    for node in ("old", "new"):
        ours_s, theirs_s = (statistics.median(each[node]) for each in found.values())
        print(f"  on {node}: {ours_s:.3g} s a run, and {theirs_s:.3g} s by the script")


def main():
    home = harness.start()
    (home / "work.py").write_text(WORK)
    with Cluster() as cluster:
        cluster.add("old", cores=[0], env=OLD_ISA)
        cluster.add("new", cores=[1])
        for size in (64, 1500):
            compare(size, home, cluster.address)


if __name__ == "__main__":
    main()
