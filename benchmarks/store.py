"""The store at scale, on simulated history. FOLDER keeps the generated stores for the next run.

python -m benchmarks.store FOLDER [--sweeps 365] [large] [busy] [baseline]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from benchmarks import harness

PLAIN_FASTEST = """
    SELECT kernel_class, arg_min(device_id, latency_s) FROM (
        SELECT kernel_class, device_id, arg_max(latency_s, measured_at) AS latency_s FROM '{}/*.parquet'
        WHERE status = 'ok' AND dtype = 'float32' AND size IN (2048, 2 ** 14, 2 ** 22, 2 ** 26)
        GROUP BY kernel_class, device_id, op, size, kernel, threads
    ) GROUP BY ALL
"""


def process(*arguments, rounds=5):
    """Median seconds and peak gigabytes of a whole Python process."""
    times, peak = [], 0
    for _ in range(rounds):
        began = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert os.waitstatus_to_exitcode(status) in (0, 3)
        times.append(time.perf_counter() - began)
        peak = max(peak, usage.ru_maxrss / 1e6)
    return statistics.median(times), peak


def best_of(function, *arguments):
    return statistics.median(harness.timed(function, *arguments)[0] for _ in range(3))


def generated(path, nodes, *history):
    from benchmarks.fleet_store import Fleet, write_history
    from passport import Store

    store, fleet = Store(path), Fleet(nodes)
    if store.is_empty():
        print(f"generating: {harness.timed(write_history, store, fleet, *history)[0]:.0f} s", flush=True)
    return store, fleet


def judged_anew(store):
    from passport.store import summary

    summary.clear(store.folder)
    script = f"import passport.registry as r, passport; r.Registry(passport.Store({store.path!r})).judge()"
    return process("-c", script, rounds=1)


def large(folder, sweeps):
    from passport.cost import profiles_of
    from passport.registry import Registry

    store, fleet = generated(folder / f"large-{sweeps}", 1000, sweeps)
    seconds, gigabytes = judged_anew(store)
    harness.at_most("judging all history anew, s", seconds, 30)
    harness.at_most("... GB", gigabytes, 2)
    ((rows,),) = store.rows("SELECT count(*) FROM measurements")[1]
    size = sum(path.stat().st_size for path in Path(store.path).rglob("*.parquet"))
    harness.at_most(f"bytes a row, of {rows:,}", size / rows, 24)
    for command in (["fastest"], ["sql", "FROM fastest"]):
        harness.at_most(
            f"passport {' '.join(command)}, s",
            process("-m", "passport", *command, "--store", store.path)[0],
            0.5,
        )
    harness.at_most("passport --help, s", process("-m", "passport", "--help")[0], 0.2)
    device_id = fleet.nodes[500][1][2][0].device_id
    for columns in ("measured_at, kernel_class, size, latency_s", "*"):
        query = f"SELECT {columns} FROM measurements WHERE device_id = '{device_id}'"
        harness.at_most(f"one device's year ({columns}), s", best_of(store.sql, query), 0.3)
    harness.at_most(
        "loading a Fleet's passports, s", best_of(lambda: profiles_of(*store.profile_tables())), 1
    )

    registry = Registry(store)
    open_s, sweep = harness.timed(lambda: registry.open("quick", whole_cluster=True))
    passports = list(fleet.passports(sweep.sweep_id))
    push_s, _ = harness.timed(lambda: list(map(registry.push, passports)))
    publish_s, _ = harness.timed(registry.publish, sweep.sweep_id)
    harness.at_most(
        f"taking in 1,000 passports ({push_s:.1f} s of it pushing), s", open_s + push_s + publish_s, 5
    )
    harness.at_most("judging after that sweep, s", harness.timed(registry.judge)[0], 5)


def busy(folder, sweeps):
    store, _ = generated(folder / "busy", 20, 24 * 365, timedelta(hours=1), 10_000)
    print("judging all history anew: {:.1f} s, {:.2f} GB".format(*judged_anew(store)))
    seconds, _ = process("-m", "passport", "fastest", "--store", store.path)
    harness.at_most("fastest, on 20 nodes after 8,760 sweeps and 10,000 checks, s", seconds, 0.5)


def baseline(folder, sweeps):
    """Plain DuckDB over one file for each passport, at a tenth of the history."""
    store, fleet = generated(folder / f"large-{sweeps}", 1000, sweeps)
    plain = folder / f"plain-{sweeps}"
    if not plain.exists():
        plain.mkdir()
        for path in sorted(Path(store.path, "measurements").iterdir())[: sweeps // 10]:
            table = pq.read_table(path).sort_by("node")
            for start in range(0, len(table), 320):
                pq.write_table(table.slice(start, 320), plain / f"{path.stem}-{start}.parquet")
    year = f"FROM '{plain}/*.parquet' WHERE device_id = '{fleet.nodes[500][1][2][0].device_id}'"
    connection = duckdb.connect(config={"memory_limit": "2GB"})
    for name, query in (("fastest", PLAIN_FASTEST.format(plain)), ("one device", year)):
        seconds, _ = harness.timed(lambda text: connection.sql(text).fetchall(), query)
        print(f"plain DuckDB, {sweeps // 10} sweeps, {name}: {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=["large", "busy", "baseline"])
    parser.add_argument("--sweeps", type=int, default=365)
    options = parser.parse_intermixed_args()
    harness.start()
    for case in options.cases:
        {"large": large, "busy": busy, "baseline": baseline}[case](options.folder.absolute(), options.sweeps)
