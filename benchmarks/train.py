"""Ray Train on two real nodes of one core each: stock placement against `label_selector`.

python -m benchmarks.train [slow-head] [fast-head] [equal] [--smoke]

Two workers of half a core each take NumPy steps, with a barrier after each. One node is enough for both, and
Train packs them onto a node of its own choice. `--smoke` runs each contender once, on a few small steps.
The case fast-head runs only if it is named.
"""

import os
import statistics
import sys
import time
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.two_nodes import CASES
from tests.clusters import Cluster

SMOKE = "--smoke" in sys.argv
N, STEPS, ROUNDS = (128, 3, 1) if SMOKE else (1024, 20, 3)


def descend():
    """Least squares. Returns the seconds in steps, the loss, and the node."""
    from ray.train.collective import barrier

    x, y = np.random.default_rng(0).standard_normal((2, N, N), np.float32)
    weights = np.zeros_like(x)
    barrier()
    began = time.perf_counter()
    for _ in range(STEPS):
        error = x @ weights - y
        weights -= 0.2 / N * (x.T @ error)
        barrier()
    return time.perf_counter() - began, float(np.mean(error**2)), os.environ["PASSPORT_NODE_NAME"]


def fit(home, selector=None, health_config=None):
    """Seconds in all, with choosing the nodes; then what `descend` returns."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    began = time.perf_counter()
    scaling = ScalingConfig(
        num_workers=2, resources_per_worker={"CPU": 0.5}, label_selector=selector and selector()
    )
    run = RunConfig(storage_path=str(home / "runs"), health_config=health_config)
    result = DataParallelTrainer(descend, scaling_config=scaling, run_config=run).fit()
    return time.perf_counter() - began, *result.return_value


def compare(home, case, store):
    import passport

    best = partial(passport.label_selector, "dense_linear", N, nodes=1, store=store)
    print(f"  the first label_selector: {harness.timed(best)[0]:.2f} s")
    runs = {"stock": [], "label_selector": []}
    for _ in range(ROUNDS):
        runs["stock"].append(fit(home))
        runs["label_selector"].append(fit(home, best))
    if case == "equal":
        runs["and health_config"] = [fit(home, best, passport.adapters.train.health_config(store=store))]

    whole_s, steps_s = {}, {}
    for name, own in runs.items():
        wholes, steps, losses, nodes = zip(*own, strict=True)
        np.testing.assert_allclose(losses, runs["stock"][0][2], rtol=1e-4)
        whole_s[name], steps_s[name] = statistics.median(wholes), statistics.median(steps)
        print(
            f"  {name:20} steps {steps_s[name]:6.3g} s, in all {whole_s[name]:6.3g} s, on {', '.join(nodes)}"
        )
    for what, seconds in (("steps", steps_s), ("the whole run", whole_s)):
        ratio = seconds["label_selector"] / seconds["stock"]
        if case == "equal":
            harness.at_most(f"{what}, time / stock", ratio, 1.05)
        else:
            print(f"  {what}: {1 / ratio:.2f}× as fast as stock")
    if case == "equal":
        before_s = {name: whole_s[name] - steps_s[name] for name in runs}
        print(f"  health_config adds {before_s['and health_config'] - before_s['label_selector']:.1f} s")


if __name__ == "__main__":
    home = harness.start()
    # Train notices the end of a run at its next poll. Every 2 s, as by default, would hide 5% of a run.
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"
    os.environ["RAY_LOG_TO_DRIVER"] = "0"  # Train's log would bury the results
    import passport
    import passport.adapters.train
    from tests.panels import panel

    for case in [word for word in sys.argv[1:] if word != "--smoke"] or ("slow-head", "equal"):
        print(f"\n{case}")
        with Cluster() as cluster:
            for core, (name, environment) in enumerate(CASES[case].items()):
                cluster.add(name, cores=[core], env=environment)
            cluster.connect()
            gemm = panel({"class": "dense_linear", "sizes": [N]}, siblings=False, budget_s=0.2)
            passport.sweep(gemm, store=home / case)
            compare(home, case, home / case)
