"""The planner on simulated fleets. Every figure from here is simulated, but for the planner's own time.

python -m benchmarks.simulation FOLDER [--seeds N ...]    FOLDER holds starpu.csv and gavel.csv
python -m benchmarks.simulation --scale
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
import psutil
from scipy.optimize import linprog

from benchmarks import harness
from benchmarks.simulated_peers import PEERS
from passport.cost import Work
from passport.placement import Planner
from passport.placement import messages as m
from passport.placement.simulation import device, simulate

TASKS = 3000


def fleets(folder):
    """Name, lanes by device, and by kind of task and device its mean seconds and relative deviation."""
    rows = list(csv.DictReader((folder / "starpu.csv").read_text().splitlines()))
    tables = {}
    for r in rows:
        lanes, times = tables.setdefault(r["fleet"], ({}, {}))
        lanes[r["device"]] = int(r["lanes"])
        mean_s = float(r["mean_s"])
        times.setdefault((r["task"], r["size_bytes"]), {})[r["device"]] = mean_s, float(r["stdev_s"]) / mean_s
    tables["gavel"] = {"v100": 4, "p100": 4, "k80": 8}, {}
    for r in csv.DictReader((folder / "gavel.csv").read_text().splitlines()):
        if float(r["steps_per_s"]):
            tables["gavel"][1].setdefault(r["task"], {})[r["device"]] = 100 / float(r["steps_per_s"]), 0.03
    for name, (lanes, times) in tables.items():
        table = np.array([[by[d] for d in lanes] for by in times.values() if by.keys() >= lanes.keys()])
        order = np.argsort(table[..., 0].sum(axis=0))  # peers try the fast devices first
        yield name, np.array(list(lanes.values()))[order], table[:, order, 0], table[:, order, 1]


def bound_s(counts, lanes, mean_s):
    """The least makespan if tasks could be cut into pieces."""
    kinds, devices = mean_s.shape
    loads = np.hstack([np.hstack([np.diag(row) for row in mean_s]), -lanes[:, None]])
    shares = np.hstack([np.kron(np.eye(kinds), np.ones(devices)), np.zeros((kinds, 1))])
    return linprog([0] * mean_s.size + [1], loads, np.zeros(devices), shares, counts).fun


def ours(arrivals, kinds, lanes, real_s, guess_s):
    devices = [
        (device(str(d), {str(kind): s for kind, s in enumerate(guess_s[:, d])}), int(count))
        for d, count in enumerate(np.bincount(lanes))
    ]
    tasks = [(at, Work(str(kind), "", str(kind), size=1)) for at, kind in zip(arrivals, kinds, strict=True)]
    return np.array(simulate(Planner(), devices, tasks, lambda n, on, now: real_s[n, int(on)]).ends)


def trial(lanes, mean_s, deviation, error, load, seed):
    """By scheduler: a batch's makespan over the bound; or with a `load`, mean latency."""
    random = np.random.default_rng(seed)
    kinds = random.integers(len(mean_s), size=TASKS)
    real_s = mean_s[kinds] * np.exp(
        deviation[kinds] * random.normal(size=(TASKS, 1)) - deviation[kinds] ** 2 / 2
    )
    guess_s = mean_s * (1 + error) ** random.uniform(-1, 1, mean_s.shape)
    least_s = bound_s(np.bincount(kinds, minlength=len(mean_s)), lanes, mean_s)
    arrivals = np.cumsum(random.exponential(least_s / TASKS / load, TASKS)) if load else np.zeros(TASKS)
    given = arrivals.tolist(), kinds, np.repeat(np.arange(len(lanes)), lanes), real_s, guess_s
    ends = {name: run(*given) for name, run in ({"Passport": ours} | PEERS).items()}
    return {name: (end - arrivals).mean() if load else end.max() / least_s for name, end in ends.items()}


def quality(folder, seeds):
    for name, *fleet in fleets(folder):
        for load in (None, 0.5, 0.8):
            for error in (0, 0.2, 1):
                trials = [trial(*fleet, error, load, seed) for seed in seeds]
                means = {key: np.mean([each[key] for each in trials]) for key in trials[0]}
                own = means.pop("Passport")
                peers = ", ".join(f"{key} {value / (own if load else 1):.2f}" for key, value in means.items())
                what = f"simulated {name}, estimates off by {error:.0%}"
                if load:
                    harness.at_most(
                        f"{what}, load {load}: latency / best peer's ({peers})", own / min(means.values()), 1
                    )
                else:
                    harness.at_most(f"{what}, batch: makespan / bound ({peers})", own, 1.1 if error else 1.05)


def scale(decisions=100_000):
    """10,000 lanes on 1,000 devices of 8 models. A decision is one finished run and the start of the next."""
    random, process = np.random.default_rng(0), psutil.Process()
    speeds = random.uniform(0.2, 2, (8, 20))
    works = [Work(str(kind), "", str(kind), size=1) for kind in range(20)]
    planner, events = Planner(), []
    for number in range(1000):
        latencies = {str(kind): s for kind, s in enumerate(speeds[number % 8])}
        events.append(m.DeviceUp(device(str(number), latencies, device_model=str(number % 8)), 10, 0))
        events += [m.LaneChanged((str(number), n), m.LaneState.READY) for n in range(10)]
    planner.handle(events, 0)
    kinds, runs, sizes = random.integers(20, size=10**6).tolist(), [], []
    began = time.perf_counter()
    for start in range(0, len(kinds), 4000):
        runs += planner.handle([m.Submitted(n, works[kinds[n]]) for n in range(start, start + 4000)], 0)
        sizes.append(process.memory_info().rss)
    print(f"submitting: {(time.perf_counter() - began):.1f} µs a task")
    quarter = len(sizes) // 4
    print(
        "bytes a task, by quarter:",
        *((sizes[i + quarter - 1] - sizes[i]) // (4000 * quarter) for i in range(0, 4 * quarter, quarter)),
    )
    began = time.perf_counter()
    for number in range(decisions):
        run = runs[number]
        kind = kinds[run.tickets[0]]
        timing = m.Timing(works[kind], speeds[int(run.lane[0]) % 8, kind])
        runs += planner.handle([m.Finished(run, (timing,))], 1 + number * 1e-4)
    assert len(runs) >= decisions + 9900
    harness.at_most("µs a decision, simulated lanes", (time.perf_counter() - began) / decisions * 1e6, 50)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--scale", action="store_true")
    options = parser.parse_args()
    scale() if options.scale else quality(options.folder, options.seeds)
