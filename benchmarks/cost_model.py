"""How well costs are predicted, and whether a passport says the same twice.

python -m benchmarks.cost_model matmul FOLDER    FOLDER holds one CSV of timings for each core
python -m benchmarks.cost_model sweeps           real sweeps of this machine
"""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
from pyarrow import csv
from scipy.optimize import nnls

from benchmarks import harness


def baseline(train):
    """Unweighted non-negative least squares on padded multiply-adds, tiles and a constant."""

    def terms(r):
        tiles = -(-r["m"] // r["mr"]) * -(-r["n"] // r["nr"])
        return [tiles * r["mr"] * r["nr"] * r["k"], tiles, 1]

    rows, weights = train.to_pylist(), {}
    for name in {r["kernel"] for r in rows}:
        own = [r for r in rows if r["kernel"] == name]
        weights[name] = nnls([terms(r) for r in own], [r["seconds"] for r in own])[0]
    return lambda r: weights[r["kernel"]] @ terms(r)


def ours(train):
    from passport.cost import MatmulModel

    model = MatmulModel.fit(train)
    return lambda r: model.predict(r["kernel"], r["m"], r["k"], r["n"])


def cross_validate(table, fit):
    """Mean regret and median relative error, in five folds over the sorted shapes."""
    shapes = np.unique([table[d].to_numpy() for d in "mkn"], axis=1, return_inverse=True)[1]
    regrets, errors = [], []
    for fold in range(5):
        predict = fit(table.filter(shapes % 5 != fold))
        for shape in range(fold, shapes.max() + 1, 5):
            rows = table.filter(shapes == shape).to_pylist()
            errors += [abs(predict(r) / r["seconds"] - 1) for r in rows]
            if rivals := [r for r in rows if r["nr"] != 1 or r["n"] == 1]:
                regrets.append(min(rivals, key=predict)["seconds"] / min(r["seconds"] for r in rivals))
    return np.mean(regrets), np.median(errors)


def matmul(folder):
    for path in sorted(Path(folder).glob("*.csv")):
        (theirs, _), (regret, error) = (cross_validate(csv.read_csv(path), fit) for fit in (baseline, ours))
        harness.at_most(f"{path.stem}: regret (the baseline's is {theirs:.4f})", regret, (1 + theirs) / 2)
        harness.at_most(f"{path.stem}: median error", error, 0.05)


def peak_bytes(work):
    """The most that a sweep's actors held together. Polling disturbs the timings, so this run is apart."""
    done, peaks = threading.Event(), [0]

    def watch():
        while not done.wait(0.2):
            try:
                family = psutil.Process().children(recursive=True)
                peaks.append(
                    sum(p.memory_info().rss for p in family if "ray::Passport" in "".join(p.cmdline()))
                )
            except psutil.Error:
                pass

    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return max(peaks)


def sweeps(home):
    os.environ |= {"TMPDIR": str(home), "CUPY_CACHE_DIR": str(home / "cupy")}  # no kernel is compiled yet
    import passport
    from passport.cluster.runtime.connect import connect
    from passport.cost import Curve
    from passport.model.classes import CLASSES

    connect()
    store = passport.Store()
    cold_s, _ = harness.timed(passport.sweep, "quick")
    harness.at_most("quick, GB", peak_bytes(lambda: passport.sweep("quick")) / 1e9, 2)
    (first_s, first), (second_s, second) = (harness.timed(passport.sweep, "quick") for _ in range(2))
    print(*(r.device.device_model for r in first.passports[0].reports), *first.troubles, sep="; ")
    harness.at_most("quick, s", min(first_s, second_s), 10)
    harness.at_most("first-time compilation, s", cold_s - min(first_s, second_s), 30)
    for a, b in zip(first.passports[0].reports, second.passports[0].reports, strict=True):
        pairs = zip(a.measurements, b.measurements, strict=True)
        change = np.median(
            [abs(x.latency_s / y.latency_s - 1) for x, y in pairs if x.latency_s and y.latency_s]
        )
        kind = a.device.device_kind
        harness.at_most(
            f"{kind}: median cell's change between sweeps", change, 0.01 if kind == "gpu" else 0.03
        )
    harness.at_most("standard, with its own compilation, s", harness.timed(passport.sweep, "standard")[0], 60)
    curves, errors = {}, {}
    for r in store.named_records("profile_points"):
        curves.setdefault((r["device_id"], r["kernel_class"], r["dtype"], r["threads"]), {})[r["size"]] = r[
            "latency_s"
        ]
    for (device_id, name, *_), points in curves.items():
        for size in sorted(points)[1:-1]:
            rest = Curve({n: s for n, s in points.items() if n != size}, CLASSES[name].exponent)
            errors.setdefault(device_id, []).append(abs(rest(size) / points[size] - 1))
    for device_id, values in errors.items():
        harness.at_most(f"{device_id}: median error on sizes left out", np.median(values), 0.1)


if __name__ == "__main__":
    folder = harness.start()
    matmul(sys.argv[2]) if sys.argv[1] == "matmul" else sweeps(folder)
