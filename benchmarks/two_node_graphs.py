"""Task graphs on two real Ray nodes of one core each, on this machine.

python -m benchmarks.two_node_graphs [unlike] [longer] [pairs] [many]

unlike: the head has an old instruction set. longer: the same, with fewer tasks of eight times the work.
pairs: large results must not spill. many: 100,000 tasks.
"""

import sys
import time
from functools import partial

import numpy as np
import psutil

from benchmarks import graph_shapes, harness
from benchmarks.two_nodes import dask_workers, on_free_cores
from benchmarks.workloads import branchy
from tests.clusters import OLD_ISA, Cluster

SIDE, STEPS = 1024, 150_000


def parse(seed):
    """Plain Python, and then a matrix."""
    return np.random.default_rng(branchy(STEPS, seed)).random((SIDE, SIDE), np.float32) / SIDE


def square(a):
    return a @ a


def score(a):
    return float(a.sum()) + branchy(STEPS, 0) / STEPS


def pipelines(submit, count):
    return [
        submit(
            graph_shapes.add_up,
            *(submit(score, submit(square, submit(square, submit(parse, seed)))) for seed in range(count)),
        )
    ]


def tile(i, j):
    a = np.random.default_rng((i, j)).random((SIDE, SIDE), np.float32) - 0.5
    return a + a.T + 200 * np.eye(SIDE, dtype=np.float32) if i == j else a


def cholesky(submit, count):
    return graph_shapes.cholesky(
        submit, [submit(tile, i, j) for i in range(count) for j in range(i + 1)], count
    )


def unlike(nodes, counts=(24, 6)):
    import ray

    import passport

    classes = graph_shapes.CLASS_OF | {square: "dense_linear"}
    declared = {body: passport.task(name)(body) for body, name in classes.items()}
    remote = {}

    def on_ray(body, *args):
        return (remote.get(body) or remote.setdefault(body, ray.remote(body))).remote(*args)

    with passport.Fleet() as fleet, dask_workers(nodes) as dask:
        for build, count in zip((pipelines, cholesky), counts, strict=True):
            print(build.__name__)
            graph = partial(build, count=count)
            expected = graph(lambda body, *args: body(*args))

            def checked(submit, read, graph=graph, expected=expected):
                seconds, results = harness.timed(lambda: read(graph(submit)))
                np.testing.assert_allclose(results, expected, rtol=1e-3)
                return seconds

            sides = {
                "Passport": (
                    lambda body, *args: fleet.submit(declared.get(body, body), *args),
                    lambda futures: [future.result() for future in futures],
                ),
                "Ray tasks": (on_ray, ray.get),
                "Dask": (partial(dask.submit, pure=False), dask.gather),
            }
            contenders = {
                name: partial(on_free_cores, partial(checked, *side)) for name, side in sides.items()
            }
            first = {name: run() for name, run in contenders.items()}
            print(f"  Passport's first run: {first['Passport']:.2f} s")
            times = harness.side_by_side(contenders)
            harness.at_least("over Ray tasks", times["Ray tasks"] / times["Passport"], 2)
            harness.at_least("over Dask", times["Dask"] / times["Passport"], 1.35)


def longer(nodes):
    global SIDE, STEPS
    SIDE, STEPS = 2 * SIDE, 8 * STEPS
    unlike(nodes, (10, 4))


def pairs(nodes):
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    import passport

    def make(seed):
        return np.full(6_000_000, float(seed))

    with passport.Fleet() as fleet:
        for order in ("pair by pair", "all makers first"):
            began, made = time.perf_counter(), (fleet.submit(make, seed) for seed in range(120))
            sums = [fleet.submit(np.sum, x) for x in (made if order == "pair by pair" else list(made))]
            assert [future.result() for future in sums] == [6e6 * seed for seed in range(120)]
            print(f"  {order}: {time.perf_counter() - began:.2f} s")
            spilled = get_memory_info_reply(get_state_from_address()).store_stats.spilled_bytes_total
            harness.at_most("MB spilled", spilled / 1e6, 0)


def chain(submit, count):
    last = 0
    for _ in range(count):
        last = submit(graph_shapes.add_up, last, 1)
    return last


def tree(submit, count):
    level = [submit(graph_shapes.add_up, 2) for _ in range(count // 2)]
    while len(level) > 1:
        level = [submit(graph_shapes.add_up, *level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0]


def fan(submit, count):
    root = submit(graph_shapes.add_up, 1)
    return submit(graph_shapes.add_up, *[submit(graph_shapes.add_up, root) for _ in range(count)])


def many(nodes):
    import passport

    with passport.Fleet() as fleet:
        for graph in (chain, tree, fan):
            assert graph(fleet.submit, 1000).result() == 1000
            each_s = []
            for count in (10_000, 100_000):
                before, began = psutil.Process().memory_info().rss, time.process_time()
                seconds, total = harness.timed(lambda g=graph, n=count: g(fleet.submit, n).result())
                assert total == count
                each_s.append((time.process_time() - began) / count)
                grown = (psutil.Process().memory_info().rss - before) / count
                cost = f"{each_s[-1] * 1e6:.0f} µs and {grown:.0f} bytes a task"
                print(f"  {graph.__name__} of {count}: {seconds:.2f} s; the caller took {cost}")
            harness.at_most("the caller's time for a task, large / small", each_s[1] / each_s[0], 1.5)


if __name__ == "__main__":
    harness.start()
    import passport

    for case in sys.argv[1:] or ("unlike", "longer", "pairs", "many"):
        print(f"\n{case}")
        nodes = {"old": OLD_ISA, "new": {}}
        with Cluster() as cluster:
            for core, (name, environment) in enumerate(nodes.items()):
                cluster.add(name, "--object-store-memory=1000000000", cores=[core], env=environment)
            cluster.connect()
            passport.sweep("quick")
            {"unlike": unlike, "longer": longer, "pairs": pairs, "many": many}[case](nodes)
