"""What each of the planner's mechanisms gains, on simulated workloads: how much worse they get without it.

python -m benchmarks.mechanisms FOLDER [--seeds N] [--only NAME ...]    FOLDER holds starpu.csv and gavel.csv
"""

import argparse
import math
from pathlib import Path

import numpy as np

from benchmarks.simulated_scenarios import scenarios
from passport.placement import Planner
from passport.placement.tuning import Tuning

WITHOUT = {
    "prices": Tuning(least_priced_s=math.inf),
    "long first": Tuning(long_first=0),
    "short first": Tuning(short_first=-Tuning().long_first),
    "tolls": Tuning(most_crowded=0),
    "declining": Tuning(declines=False),
    "lateness": Tuning(lateness=0),
    "trials": Tuning(trial_share=0),
    "aging": Tuning(least_round=10**9),
    "exploring": Tuning(explore_queue=0),
    "batching": Tuning(most_batched=1),
    "fair batches": Tuning(fair_share=1e9),
    "prefetching": Tuning(cpu_runs=1, gpu_runs=1),
    "opening share": Tuning(opening_share=1),
    "forgone time": Tuning(remembers_forgone=False),
    "sending ahead": Tuning(runs_ahead=0),
    "urgency": Tuning(urgency=0),
    "slack": Tuning(slack_share=1e9),
    "leeway": Tuning(keeps_leeway=False),
    "doubt": Tuning(doubt=1),
    "the reader's cost": Tuning(counts_reader=False),
    "consumers first": Tuning(consumer_first=0),
}


def measure(found, tuning, seeds):
    return {
        name: np.mean([run(Planner(tuning=tuning), np.random.default_rng(seed)) for seed in range(seeds)])
        for name, run in found.items()
    }


def main(folder, seeds, names):
    found = scenarios(folder)
    usual = measure(found, Tuning(), seeds)
    for name in names:
        changed = measure(found, WITHOUT[name], seeds)
        changes = sorted(((changed[key] / usual[key] - 1, key) for key in found), reverse=True)
        listed = "; ".join(f"{key} {change:+.0%}" for change, key in changes if abs(change) >= 0.02)
        print(f"simulated, without {name}: {listed or 'no change of 2%'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--only", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    options = parser.parse_args()
    main(options.folder, options.seeds, options.only)
