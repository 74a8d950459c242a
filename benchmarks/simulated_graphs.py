"""Tiled Cholesky and LU on simulated machines, against HEFT, dmdas, HeteroPrio and a lower bound.

python -m benchmarks.simulated_graphs FOLDER [--seeds N ...] [--tiles N ...]    FOLDER holds starpu.csv

No scheduler is charged for deciding or for messages. Each knows the mean times, and none the real ones.
"""

import argparse
import csv
import math
from pathlib import Path

import numpy as np
from scipy.optimize import linprog

from benchmarks import harness
from benchmarks.simulated_fleet import SimulatedFleet
from benchmarks.simulated_graph_peers import PEERS
from benchmarks.simulated_machine import Device, Machine, Step, readers_of

BUS_BYTES_PER_S = {"attila": 6e9, "sirocco": 10e9}
TILES_READ = {"gemm": 3, "syrk": 2, "trsm": 2, "trsm_ll": 2, "trsm_ru": 2, "potrf": 1, "getrf": 1}


class Tiles:
    """A matrix whose tiles are replaced, each by a task that reads it and others."""

    def __init__(self, size_bytes):
        self.steps, self._size_bytes, self._latest = [], size_bytes, {}

    def update(self, kind, *places):
        for place in places:
            if place not in self._latest:
                self._add(place, None, ())
        self._add(places[0], kind, tuple(self._latest[place] for place in places))

    def _add(self, place, kind, inputs):
        self._latest[place] = len(self.steps)
        self.steps.append(Step(kind, inputs, self._size_bytes))


def cholesky(count, size_bytes):
    a = Tiles(size_bytes)
    for k in range(count):
        a.update("potrf", (k, k))
        for i in range(k + 1, count):
            a.update("trsm", (i, k), (k, k))
        for j in range(k + 1, count):
            a.update("syrk", (j, j), (j, k))
            for i in range(j + 1, count):
                a.update("gemm", (i, j), (i, k), (j, k))
    return a.steps


def lu(count, size_bytes):
    a = Tiles(size_bytes)
    for k in range(count):
        a.update("getrf", (k, k))
        for i in range(k + 1, count):
            a.update("trsm_ll", (k, i), (k, k))
            a.update("trsm_ru", (i, k), (k, k))
        for i in range(k + 1, count):
            for j in range(k + 1, count):
                a.update("gemm", (i, j), (i, k), (k, j))
    return a.steps


GRAPHS = {"cholesky": cholesky, "lu": lu}


def machines(folder):
    """Machine, graph and bytes of a tile; the devices; and by device each kind's relative deviation."""
    tables = {}
    for r in csv.DictReader((folder / "starpu.csv").read_text().splitlines()):
        graph, _, kind = r["task"].partition("_")
        if graph in GRAPHS:
            table = tables.setdefault((r["fleet"], graph, int(r["size_bytes"]) // TILES_READ[kind]), {})
            bus = None if r["device"] == "cpu" else BUS_BYTES_PER_S[r["fleet"]]
            each, spread = table.setdefault(r["device"], (Device(r["device"], int(r["lanes"]), {}, bus), {}))
            each.times_s[kind], spread[kind] = float(r["mean_s"]), float(r["stdev_s"]) / float(r["mean_s"])
    for key, table in sorted(tables.items()):
        for each, spread in table.values():
            if key[1] == "cholesky" and "syrk" not in spread:  # it has half of a gemm's operations
                each.times_s["syrk"], spread["syrk"] = each.times_s["gemm"] / 2, spread["gemm"]
        yield key, *map(list, zip(*table.values(), strict=True))


def draw(devices, spreads, steps, seed):
    """Real seconds by task and device."""
    mean_s = np.array([[each.times_s.get(step.kind, 0) for each in devices] for step in steps])
    spread = np.array([[by.get(step.kind, 0) for by in spreads] for step in steps])
    return mean_s * np.exp(spread * np.random.default_rng(seed).normal(size=(len(steps), 1)) - spread**2 / 2)


def lower_bound_s(devices, steps, real_s):
    """No schedule is shorter than its longest path. Nor than h + t + the time for the tasks that cannot start
    before h and are followed by a path of t, if they could be cut into pieces. Transfers are free."""
    least_s, lanes = real_s.min(axis=1), np.array([each.lanes for each in devices])
    heads_s, tails_s = np.zeros(len(steps)), np.zeros(len(steps))
    for task, step in enumerate(steps):
        heads_s[task] = max((heads_s[v] + least_s[v] for v in step.inputs), default=0)
    for task, readers in reversed(list(enumerate(readers_of(steps)))):
        tails_s[task] = max((tails_s[r] + least_s[r] for r in readers), default=0)
    # Any prices give a bound. These are the best for the whole graph's mean times.
    kinds = sorted({step.kind for step in steps} - {None})
    limits = [
        [-(d == i) * each.times_s[kind] for i in range(len(devices))] + [kind == k for k in kinds]
        for kind in kinds
        for d, each in enumerate(devices)
    ]
    gains = [0] * len(devices) + [-sum(step.kind == kind for step in steps) for kind in kinds]
    prices = linprog(gains, limits, [0] * len(limits), [[*lanes, *[0] * len(kinds)]], [1]).x[: len(devices)]
    shares_s = (real_s * prices).min(axis=1) / (prices @ lanes)
    bound_s, order = (heads_s + least_s + tails_s).max(), np.argsort(-tails_s)
    for head_s in np.quantile(heads_s[least_s > 0], np.linspace(0, 1, 200) ** 2, method="lower"):
        late = order[(heads_s[order] >= head_s) & (least_s[order] > 0)]
        bound_s = max(bound_s, head_s + (np.cumsum(shares_s[late]) + tails_s[late]).max())
    return float(bound_s)


def makespan_s(scheduler, devices, steps, real_s):
    machine = Machine(devices, steps, real_s.tolist())
    return machine.run(scheduler(machine))


def trial(devices, spreads, steps, seeds):
    """By scheduler, its mean makespan over the bound."""
    draws = [draw(devices, spreads, steps, seed) for seed in seeds]
    bound_s = sum(lower_bound_s(devices, steps, real_s) for real_s in draws)
    return {
        name: min(sum(makespan_s(v, devices, steps, real_s) for real_s in draws) for v in variants) / bound_s
        for name, variants in ({"Passport": [SimulatedFleet]} | PEERS).items()
    }


def main(folder, seeds, counts):
    distances = []
    for (name, graph, size_bytes), devices, spreads in machines(folder):
        for count in counts:
            ratios = trial(devices, spreads, GRAPHS[graph](count, size_bytes), seeds)
            listed = ", ".join(f"{key} {value:.3f}" for key, value in ratios.items())
            own, best = ratios.pop("Passport"), min(ratios.values())
            what = f"simulated {name}, {graph} of {count}² tiles of {math.isqrt(size_bytes // 4)}²"
            harness.at_most(f"{what} (÷ bound: {listed}): makespan / best peer's", own / best, 1)
            distances.append((own - 1, best - 1))
    own, best = np.mean(distances, axis=0)
    harness.at_most(f"mean distance to the bound / the best peer's ({own:.1%}, {best:.1%})", own / best, 0.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--tiles", nargs="+", type=int, default=[8, 16, 24], help="along one side")
    options = parser.parse_args()
    main(options.folder, options.seeds, options.tiles)
