"""How long `sweep` and `check` take as whole commands on this machine, with Ray running.

python -m benchmarks.sweep_time [SWEEPS]
"""

import os
import statistics
import subprocess
import sys
from collections import defaultdict

from benchmarks import harness
from tests.clusters import Cluster


def command(*words):
    """Its seconds, and whether it raised an alarm."""
    seconds, done = harness.timed(
        lambda: subprocess.run([sys.executable, "-m", "passport", *words], capture_output=True, text=True)
    )
    assert done.returncode in (0, 3), done.stderr
    print(
        f"  {words[0]}: {seconds:.3g} s", *done.stderr.splitlines()[-1:] * bool(done.returncode), flush=True
    )
    return seconds, done.returncode == 3


def compare_with_turns(store, sweep, devices, rounds=3):
    """Sweeps take turns with probes of each device that have nothing beside them."""
    from passport.kernels import subprocess_probe
    from passport.model.panel import load_panel

    query = "SELECT op, dtype, size, threads, latency_s FROM latest WHERE device_id = ?"
    ratios = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        command(*sweep)
        for device in devices:
            swept = {row[:4]: row[4] for row in store.rows(query, [device.device_id])[1]}
            for m in subprocess_probe.probe(device, load_panel("quick")).measurements:
                if m.latency_s:
                    cell = *m.cell.problem[1:4], m.cell.threads
                    ratios[device.device_kind][cell].append(swept[cell] / m.latency_s)
    for kind, cells in ratios.items():
        quartiles = statistics.quantiles(map(statistics.median, cells.values()))
        by_round = map(statistics.median, zip(*cells.values(), strict=True))
        print(f"  {kind} latencies over those taken alone, quartiles:", *(f"{q:.3f}" for q in quartiles))
        print("    each round's median:", *(f"{ratio:.3f}" for ratio in by_round))


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    harness.start()
    import passport
    from passport.kernels import gpus, host

    cards, store, cores = gpus.discover().visible, passport.Store(), len(os.sched_getaffinity(0))
    with Cluster() as cluster:
        cluster.add(host.node_name(), cpus=cores, gpus=len(cards))
        sweep = "sweep", "--panel", "quick", "--address", cluster.address
        print("  The first, which compiles:")
        runs = [command(*sweep) for _ in range(1 + count)][1:]
        harness.at_most("seconds for a quick sweep", statistics.median(seconds for seconds, _ in runs), 8)
        alarms = store.rows("SELECT kind, cause FROM drift WHERE kind <> 'speedup'")[1]
        harness.at_most(f"findings in {count} untouched sweeps {alarms}", len(alarms), 0)
        compare_with_turns(store, sweep, [host.describe_cpu(host.node_name()), *cards])
    harness.at_most("seconds for a check", statistics.median(command("check")[0] for _ in range(3)), 5)
    if cards:
        query = "SELECT median(value) FROM readings WHERE reading = ?"
        size, seconds = (
            store.rows(query, [name])[1][0][0] for name in ("memory_tested_bytes", "memory_test_s")
        )
        harness.at_most(f"seconds to test {size / 1e9:.4g} GB of GPU memory", seconds, 2)


if __name__ == "__main__":
    main()
