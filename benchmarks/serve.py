"""Ray Serve on two real nodes of one core each: Passport's router beside Serve's default.

python -m benchmarks.serve [unlike] [equal] [--smoke]
"""

import asyncio
import os
import random
import statistics
import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import harness
from benchmarks.workloads import product
from tests.clusters import OLD_ISA, Cluster

WORK_S = 0.06  # of a request on a fast node; well above Serve's own few milliseconds
SEEDS = 4
# The nodes; the shares of their capacity; the target for our latency over the default's; seconds a run.
CASES = {
    "unlike": ({"old": OLD_ISA, "new": {}}, (0.3, 0.6), 0.5, 9.0),
    "equal": ({"a": {}, "b": {}}, (0.6,), 1.05, 5.0),
}


class Product:
    def __init__(self, n):
        # Made once, so that a request is all GEMM.
        self.matrices = [np.random.default_rng(seed).random((n, n), np.float32) for seed in range(SEEDS)]

    def __call__(self, seed):
        began, a = time.thread_time(), self.matrices[seed]
        return float((a @ a)[0].mean()), os.environ["PASSPORT_NODE_NAME"], time.thread_time() - began


def rows_for(work_s, trial=1024):
    a = np.ones((trial, trial), np.float32)
    with threadpool_limits(1):
        trial_s = min(harness.timed(np.matmul, a, a)[0] for _ in range(5))
    return 64 * round(trial * (work_s / trial_s) ** (1 / 3) / 64)


def deploy(n):
    """Two deployments that differ only in their routers. Each has a replica on each node."""
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from passport.adapters.serve import Router

    common = serve.deployment(
        Product,
        num_replicas=2,
        max_replicas_per_node=1,
        ray_actor_options={"num_cpus": 0.4},
        logging_config={"log_level": "ERROR", "enable_access_log": False},
    )
    ours = common.options(request_router_config=RequestRouterConfig(request_router_class=Router))
    serve.start(proxy_location="Disabled")
    deployments = {"Passport": ours, "default": common}
    targets = [serve.RunTarget(each.bind(n), name, route_prefix=None) for name, each in deployments.items()]
    return dict(zip(deployments, serve.run_many(targets), strict=True))


def warm_up(handles):
    """Returns the seconds of work in a request, by node."""
    work_s = {}
    for handle in handles.values():
        for _ in range(3):
            for response in [handle.remote(0) for _ in range(8)]:
                _, node, seconds = response.result()
                work_s.setdefault(node, []).append(seconds)
    return {node: statistics.median(seconds) for node, seconds in work_s.items()}


async def latencies_s(handle, per_s, duration_s, seed, expected):
    """An open loop: a request is timed from when it was due, whatever became of the others."""
    rng, began = random.Random(seed), time.perf_counter()

    async def request(due_s, seed):
        await asyncio.sleep(began + due_s - time.perf_counter())
        value, _, _ = await handle.remote(seed)
        assert abs(value / expected[seed] - 1) < 1e-4
        return time.perf_counter() - began - due_s

    # Uniform times are Poisson arrivals whose number is given, so that every run has the stated load.
    times_s = sorted(rng.uniform(0, duration_s) for _ in range(max(round(per_s * duration_s), 2)))
    return await asyncio.gather(*(request(due_s, i % SEEDS) for i, due_s in enumerate(times_s)))


def compare(n, loads, target, duration_s, rounds):
    handles, expected = deploy(n), [product(n, seed) for seed in range(SEEDS)]
    work_s = warm_up(handles)
    print("  a request's work: " + ", ".join(f"{s * 1e3:.0f} ms on {node}" for node, s in work_s.items()))
    print(f"  slow node / fast: {max(work_s.values()) / min(work_s.values()):.1f}, which bounds the gain")
    for load in loads:
        per_s, pooled = load * sum(1 / s for s in work_s.values()), {name: [] for name in handles}
        for seed in range(rounds):
            for name, handle in handles.items():
                pooled[name] += asyncio.run(latencies_s(handle, per_s, duration_s, seed, expected))
        figures = {name: (np.mean(each), np.percentile(each, 95)) for name, each in pooled.items()}
        for name, (mean_s, p95_s) in figures.items():
            count = len(pooled[name])
            print(f"  {name:10} mean {mean_s * 1e3:6.1f} ms   p95 {p95_s * 1e3:6.1f} ms   ({count} requests)")
        for what, ours, default in zip(("mean", "95th percentile"), *figures.values(), strict=True):
            harness.at_most(f"{what} at {load:.0%} of capacity / the default's", ours / default, target)


if __name__ == "__main__":
    harness.start()
    from ray import serve

    import passport
    from tests.panels import panel

    n, smoke = rows_for(WORK_S), "--smoke" in sys.argv
    for case in [word for word in sys.argv[1:] if word != "--smoke"] or CASES:
        print(f"\n{case}")
        nodes, loads, target, duration_s = CASES[case]
        with Cluster() as cluster:
            for core, (name, environment) in enumerate(nodes.items()):
                cluster.add(name, cores=[core], env=environment)
            cluster.connect()
            passport.sweep(panel({"class": "dense_linear", "sizes": [512, 1024]}, siblings=False))
            compare(n, loads, target, *((1.0, 1) if smoke else (duration_s, 3)))
            serve.shutdown()
