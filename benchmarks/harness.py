"""What all benchmarks share: a clean environment, and results printed beside their targets."""

import atexit
import os
import shutil
import statistics
import sys
import time

from tests.clusters import isolate


def start():
    """Call it first. Returns a folder that lasts until the program ends."""
    # They would hold BLAS to an older CPU's kernels. It reads them when it is loaded.
    if {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & os.environ.keys():
        clean = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        os.execve(sys.executable, sys.orig_argv, clean)
    home = isolate()
    os.environ["PASSPORT_STORE"] = str(home / "store")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    return home


def timed(function, *arguments):
    began = time.perf_counter()
    value = function(*arguments)
    return time.perf_counter() - began, value


def side_by_side(contenders, rounds=3):
    """Median seconds by name. Each contender returns its own time; they take turns, so noise hits all."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(run())
    for name, seconds in times.items():
        print(f"  {name:36} {statistics.median(seconds):8.4g} s   ({', '.join(f'{s:.3g}' for s in seconds)})")
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def at_least(what, value, target):
    _judge(what, value, f">= {target}", value >= target)


def at_most(what, value, target):
    _judge(what, value, f"<= {target}", value <= target)


def _judge(what, value, target, met):
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:.4g} (target {target})", flush=True)
