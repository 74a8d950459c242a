"""joblib, Dask and a Dataset's `map_batches` on two real nodes of one core each, against the stock ways.

python -m benchmarks.adapters [slow-head] [fast-head] [equal] [joblib] [dask] [dataset]
"""

import contextlib
import logging
import sys
import warnings
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.two_nodes import dask_workers, on_free_cores
from tests.clusters import OLD_ISA, Cluster

CLUSTERS = {
    "slow-head": {"old": OLD_ISA, "new": {}},
    "fast-head": {"new": {}, "old": OLD_ISA},
    "equal": {"one": {}, "two": {}},
}


def compare(title, runs, targets):
    """Each run returns numbers, which must agree. `targets` are the least speed-ups, by peer."""
    expected = []

    def checked(run):
        seconds, values = harness.timed(run)
        expected[:] = expected or [values]
        np.testing.assert_allclose(values, expected[0], rtol=1e-3, equal_nan=False)
        return seconds

    print(f"\n{title}")
    contenders = {name: partial(on_free_cores, partial(checked, run)) for name, run in runs.items()}
    print("  first runs:", ", ".join(f"{name} {run():.3g} s" for name, run in contenders.items()))
    times = harness.side_by_side(contenders)
    for peer, target in targets.items():
        harness.at_least(f"over {peer}", times[peer] / times["Passport"], target)


def on_joblib(fleet, nodes, is_equal):
    import joblib
    from ray.util.joblib import register_ray
    from sklearn.datasets import make_regression
    from sklearn.model_selection import GridSearchCV
    from sklearn.neural_network import MLPRegressor

    import passport

    register_ray()
    passport.adapters.joblib.register(fleet)
    x, y = (each.astype(np.float32) for each in make_regression(3000, 400, random_state=0))
    grid = {"hidden_layer_sizes": [(256, 256), (512, 512), (768, 768)], "alpha": [1e-4, 1e-2, 1]}
    model = MLPRegressor(max_iter=2, batch_size=500, random_state=0)

    def search():
        found = GridSearchCV(model, grid, cv=3, n_jobs=-1, refit=False, scoring="neg_mean_squared_error")
        return found.fit(x, y).cv_results_["mean_test_score"]

    def tiny():
        return joblib.Parallel(n_jobs=-1)(joblib.delayed(abs)(-n) for n in range(100_000))

    def using(backend, work):
        with joblib.parallel_config(backend=backend):
            return work()

    with dask_workers(nodes):
        backends = {"Passport": "passport", "Ray's backend": "ray", "Dask's backend": "dask"}
        targets = {"Ray's backend": 0.95} if is_equal else {"Ray's backend": 2, "Dask's backend": 1}
        compare("Grid search", {name: partial(using, b, search) for name, b in backends.items()}, targets)
    if is_equal:
        del backends["Dask's backend"]
        compare(
            "100,000 tiny calls", {name: partial(using, b, tiny) for name, b in backends.items()}, targets
        )


def on_dask(fleet, nodes, is_equal):
    import dask.array as da
    from ray.util.dask import ray_dask_get

    import passport

    def random(shape, chunks):
        return da.random.default_rng(0).random(shape, chunks=chunks, dtype=np.float32)

    square, tall, wide = (
        random((4500, 4500), 1500),
        random((80_000, 800), (4000, 800)),
        random((6000, 6000), 300),
    )
    graphs = {
        "A product of matrices": ((square @ square.T).mean(axis=0), 1.35),
        "A Gram matrix": (da.diagonal(tall.T @ tall), 1.35),
        "Anomalies in 400 small chunks": ((wide - wide.mean(axis=0)).std(axis=1), 1),
    }
    schedulers = {"Passport": passport.adapters.dask.scheduler(fleet), "Dask-on-Ray": ray_dask_get}
    for title, (graph, target) in graphs.items():
        runs = {name: partial(graph.compute, scheduler=get) for name, get in schedulers.items()}
        compare(title, runs, {"Dask-on-Ray": 0.95 if is_equal else target})


def on_dataset(fleet, nodes, is_equal):
    import ray

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    weights = np.random.default_rng(0).standard_normal((512, 512), np.float32) / 23

    def layers(batch):
        x = batch["data"]
        for _ in range(24):
            x = np.clip(x @ weights, -1, 1)
        return {"score": np.abs(x).mean(axis=1)}

    class Layers:
        def __call__(self, batch):
            return layers(batch)

    pool = {"compute": ray.data.ActorPoolStrategy(size=2), "num_cpus": 1}
    # With stored blocks, Ray Data's tasks are the blocks; 40 let it give more to the faster node.
    rows = np.random.default_rng(1).random((24_000, 512), np.float32)
    data = ray.data.from_numpy(np.array_split(rows, 40))

    def scores(dataset):
        return np.sort(np.concatenate([batch["score"] for batch in dataset.iter_batches(batch_size=None)]))

    runs = {
        "Passport": lambda: scores(fleet.map_batches(layers, data)),
        "Ray Data's defaults": lambda: scores(data.map_batches(layers)),
        "Ray Data's tasks, given a batch size": lambda: scores(data.map_batches(layers, batch_size=600)),
        "Ray Data's actors": lambda: scores(data.map_batches(Layers, batch_size=600, **pool)),
    }
    targets = dict.fromkeys(list(runs)[1:], 0.95 if is_equal else 1.4)
    compare("A Dataset of 40 blocks", runs, targets)


def main():
    libraries = {"joblib": on_joblib, "dask": on_dask, "dataset": on_dataset}
    home = harness.start()
    warnings.simplefilter("ignore")
    import passport

    for name in [name for name in CLUSTERS if name in sys.argv] or CLUSTERS:
        print(f"\n== {name}")
        with Cluster() as cluster, contextlib.ExitStack() as stack:
            for core, (node, env) in enumerate(CLUSTERS[name].items()):
                cluster.add(node, "--object-store-memory=2000000000", cores=[core], env=env)
            cluster.connect()
            passport.sweep("quick", classes="dense_linear", store=home / name)
            fleet = stack.enter_context(passport.Fleet(store=home / name))
            for library in [library for library in libraries if library in sys.argv] or libraries:
                libraries[library](fleet, CLUSTERS[name], name == "equal")


if __name__ == "__main__":
    main()
