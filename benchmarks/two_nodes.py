"""Two real Ray nodes of one core each, on this machine.

python -m benchmarks.two_nodes [slow-head] [fast-head] [equal]
"""

import os
import sys
import time
from contextlib import contextmanager
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.workloads import branchy, gemm_and_branchy, product
from tests.clusters import OLD_ISA, Cluster

N = 1280


class Worker:
    def run(self, body, *arguments):
        return body(*arguments)


@contextmanager
def dask_workers(nodes):
    """One single-threaded worker for each node, with its core and its environment."""
    import subprocess

    from distributed import Client, LocalCluster

    cores = sorted(os.sched_getaffinity(0))
    with LocalCluster(n_workers=0, dashboard_address=None, host="127.0.0.1") as hub, Client(hub) as client:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", hub.scheduler_address]
        command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        workers = [
            subprocess.Popen(
                ["taskset", "-c", str(cores[i]), *command], env=os.environ | env, stderr=subprocess.DEVNULL
            )
            for i, env in enumerate(nodes.values())
        ]
        try:
            client.wait_for_workers(2)
            yield client
        finally:
            for worker in workers:
                worker.kill()


def on_free_cores(run):
    """A Fleet keeps idle cores for a second, and so do Ray's tasks: neither is to wait for the other."""
    import ray

    while ray.available_resources().get("CPU", 0) < 2:
        time.sleep(0.1)
    return run()


def unlike(nodes, slow_head):
    import ray

    import passport

    pinned = {name: {"label_selector": {"name": name}} for name in nodes}
    actors = [ray.remote(Worker).options(num_cpus=0, **pinned[name]).remote() for name in nodes]
    fast, slow = actors[::-1] if slow_head else actors

    def each_s(actor, body, size):
        return min(harness.timed(ray.get, actor.run.remote(body, size, 0))[0] for _ in range(5))

    # Equal work: both sorts take as long on the fast node.
    steps = int(10**6 * each_s(fast, product, N) / each_s(fast, branchy, 10**6))
    print(f"  GEMM is {each_s(slow, product, N) / each_s(fast, product, N):.1f}× slower on the old node")
    tasks = gemm_and_branchy(N, steps)
    expected = [body(size, seed) for body, size, seed in tasks]
    remote = {body: ray.remote(body) for body in (product, branchy)}
    declared = {
        product: passport.task("dense_linear", size=lambda n, seed: n)(product),
        branchy: passport.task("divergent", size=lambda steps, seed: steps)(branchy),
    }

    def checked(run):
        seconds, results = harness.timed(run)
        np.testing.assert_allclose(results, expected[: len(results)], rtol=1e-4)
        return seconds

    def pool():
        futures = ray.util.ActorPool(actors).map(lambda actor, task: actor.run.remote(*task), tasks)
        return list(futures)

    def gather(submit):
        return lambda: [future.result() for future in [submit(*task) for task in tasks]]

    with passport.Fleet() as fleet, dask_workers(nodes) as dask:
        runs = {
            "Passport": gather(lambda body, *a: fleet.submit(declared[body], *a)),
            "Ray tasks": lambda: ray.get([remote[body].remote(*a) for body, *a in tasks]),
            "actor pool": pool,
            "Dask": gather(partial(dask.submit, pure=False)),
            "by hand": lambda: ray.get([(fast if t[0] is product else slow).run.remote(*t) for t in tasks]),
        }
        contenders = {name: partial(on_free_cores, partial(checked, run)) for name, run in runs.items()}
        first = {name: run() for name, run in contenders.items()}
        print(f"  Passport's first run: {first['Passport']:.2f} s")
        times = harness.side_by_side(contenders)
        harness.at_least("over Ray tasks", times["Ray tasks"] / times["Passport"], 2 if slow_head else 1.35)
        for peer in ("actor pool", "Dask"):
            harness.at_least(f"over {peer}", times[peer] / times["Passport"], 1.35)
        harness.at_most("time / placing by hand", times["Passport"] / times["by hand"], 1.1)
        if slow_head:
            one_by_one = {
                "Passport": lambda: [fleet.submit(declared[product], 2048, i).result() for i in range(5)],
                "Ray tasks": lambda: [ray.get(remote[product].remote(2048, i)) for i in range(5)],
            }
            np.testing.assert_allclose(*(run() for run in one_by_one.values()), rtol=1e-4)
            harness.at_least("one GEMM at a time, over Ray tasks", speed_up(*one_by_one.values()), 3.5)


def speed_up(ours, rays):
    times = harness.side_by_side(
        {
            "Passport": partial(on_free_cores, lambda: harness.timed(ours)[0]),
            "Ray tasks": partial(on_free_cores, lambda: harness.timed(rays)[0]),
        },
        3,
    )
    return times["Ray tasks"] / times["Passport"]


def equal():
    import ray

    import passport

    def spin(seed):
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        return seed

    def nothing(seed):
        return seed

    def all_at_once(body, count):
        remote, expected = ray.remote(body), list(range(count))

        def ours():
            assert [future.result() for future in [fleet.submit(body, i) for i in expected]] == expected

        def rays():
            assert ray.get([remote.remote(i) for i in expected]) == expected

        return speed_up(ours, rays)

    with passport.Fleet() as fleet:
        harness.at_most("50 ms tasks, time / Ray's", 1 / all_at_once(spin, 100), 1.03)
        harness.at_least("no-op tasks, throughput over Ray's", all_at_once(nothing, 5000), 5)
        remote = ray.remote(nothing)
        ratio = speed_up(
            lambda: [fleet.submit(nothing, i).result() for i in range(1000)],
            lambda: [ray.get(remote.remote(i)) for i in range(1000)],
        )
        harness.at_most("no-op round trip / Ray's", 1 / ratio, 1)


CASES = {
    "slow-head": {"old": OLD_ISA, "new": {}},
    "fast-head": {"new": {}, "old": OLD_ISA},
    "equal": {"a": {}, "b": {}},
}

if __name__ == "__main__":
    harness.start()
    import passport

    for case in sys.argv[1:] or CASES:
        print(f"\n{case}")
        with Cluster() as cluster:
            for core, (name, environment) in enumerate(CASES[case].items()):
                cluster.add(name, cores=[core], env=environment)
            cluster.connect()
            assert passport.sweep("quick").ok
            equal() if case == "equal" else unlike(CASES[case], case == "slow-head")
