"""A simulated fleet on real noise, and the speed of `find_changes`.

python -m benchmarks.drift NOISE.parquet [--seed N]

The file's columns are series (MACHINE/BENCHMARK), sweep and latency.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import harness
from passport.drift import find_changes, tracks
from passport.drift.signals import CELL, read_signals

DEVICES, CELLS, LENGTH = 1000, 64, 120


def steady_windows(path):
    """By machine and benchmark: stretches of log noise without a level shift of their own, which is drift."""
    table = pq.read_table(path).sort_by([("series", "ascending"), ("sweep", "ascending")])
    names, logs, machines = np.array(table["series"].to_pylist()), np.log(table["latency"].to_numpy()), {}
    for name in np.unique(names):
        windows = sliding_window_view(logs[names == name], LENGTH)[::3]
        level = np.median(sliding_window_view(windows, 15, axis=1), axis=2)
        deviation = 1.4826 * np.median(np.abs(windows[:, 7:-7] - level), axis=1)
        kept = windows[np.ptp(level, axis=1) <= np.maximum(0.015, 2 * deviation)]
        if len(kept):
            machines.setdefault(name.rpartition("/")[0], []).append(
                kept - np.median(kept, axis=1, keepdims=True)
            )
    return list(machines.values())


def draw(machines, random):
    """Noise by device, cell and measurement. A device's cells all come from one machine."""
    noise = np.empty((DEVICES, CELLS, LENGTH), np.float32)
    for device in range(DEVICES):
        series = machines[device % len(machines)]
        for cell in range(CELLS):
            windows = series[cell % len(series)]
            noise[device, cell] = windows[random.integers(len(windows))]
    return noise


def run(noise, slowed=None, start=None):
    """By sweep, which devices are degraded. A suspect is measured again, with the next value of its noise."""
    cells = np.zeros(DEVICES * CELLS, CELL)
    cells["key"], cells["device"], cells["kernel_class"] = (
        np.arange(len(cells)),
        np.arange(len(cells)) // CELLS,
        np.arange(len(cells)) % 8,
    )
    cells["peers"], cells["threads"] = cells["key"] % CELLS, 1
    state, taken, degraded, again = np.zeros(0, tracks.TRACK), np.zeros(DEVICES, int), [], 0
    for sweep in range(start + 2 if start else 100):
        probed = np.arange(DEVICES)
        for turn in (0, 1):
            values = noise[probed, :, np.minimum(taken[probed], LENGTH - 1)]
            values = (values + np.log(1.1) * slowed[probed] if start and sweep >= start else values).ravel()
            keys, zeros = cells["key"].reshape(DEVICES, -1)[probed].ravel(), np.zeros(values.size)
            readings = tracks.Readings(
                keys, zeros + 1 + sweep + turn / 2, values, zeros + tracks.assumed_noise(1), zeros
            )
            state, taken[probed] = tracks.advance(state, readings), taken[probed] + 1
            signals = read_signals(state, cells, np.zeros(DEVICES))[0] if not start or sweep >= start else {}
            bad = {i for i, s in signals.items() if s.confirmed or (s.behind and s.behind_twice)}
            probed = np.array([i for i, s in signals.items() if i not in bad and (s.slow or s.behind)], int)
            again += len(probed) * (turn == 0)
            if not len(probed):
                break
        degraded.append(np.isin(np.arange(DEVICES), list(bad)))
    return np.array(degraded), again


def main(path, seed):
    random = np.random.default_rng(seed)
    noise = draw(steady_windows(path), random)
    degraded, again = run(noise)
    alarms = (np.diff(degraded.astype(int), axis=0) > 0).sum()
    print(f"simulated: {again / degraded.size:.2%} of device-sweeps were probed again")
    harness.at_most("simulated: false `degraded` per 10,000 device-sweeps", 1e4 * alarms / degraded.size, 1)
    order = np.median(np.abs(noise), axis=2).argsort(axis=1).argsort(axis=1)
    cases = {
        "all of the quieter half": order < CELLS // 2,
        "one cell of the quieter half": order == random.integers(CELLS // 2, size=(DEVICES, 1)),
    }
    for name, slowed in cases.items():
        for start in (20, 60):
            caught = run(noise, slowed, start)[0][start:].any(axis=0).mean()
            harness.at_least(f"simulated: 10% on {name} after {start} sweeps, caught within 2", caught, 0.95)

    def year(series):
        return sum(
            len(find_changes(x))
            for x in np.exp(np.resize(noise[series % DEVICES], (CELLS, 365)), dtype=float)
        )

    year(0)
    with ThreadPoolExecutor(2) as threads:
        seconds, _ = harness.timed(lambda: sum(threads.map(year, range(5000))))
    harness.at_most("find_changes on 320,000 series of 365, two threads, s", seconds, 30)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noise")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    main(options.noise, options.seed)
