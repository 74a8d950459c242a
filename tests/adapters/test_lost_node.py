"""One node dies under all of these at once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import joblib
import numpy as np
import pytest
import ray

import passport
from tests.clusters import eventually


@pytest.mark.slow
@pytest.mark.timeout(480)
def test_work_on_a_node_that_dies_is_redone(swept, doomed, tmp_path):
    def step(name, value):
        """Slow until the node has died."""
        if os.environ["PASSPORT_NODE_NAME"] == "doomed":
            with (tmp_path / name).open("a") as runs:
                runs.write("x")
        time.sleep(0.001 if (tmp_path / "dead").exists() else 0.05)
        return value

    def on_joblib():
        with joblib.parallel_config(backend="passport", fleet=fleet):
            return joblib.Parallel()(joblib.delayed(step)("joblib", n) for n in range(1000))

    def on_dask():
        arrays = [dask.delayed(step)("dask", dask.delayed(np.full)(13_000, n)) for n in range(1000)]
        with dask.config.set({"dataframe.shuffle.method": "tasks"}):
            return dask.delayed(lambda *a: [x[0] for x in a])(*arrays).compute(
                scheduler=passport.adapters.dask.scheduler(fleet)
            )

    def on_dataset():
        def widen(batch):
            return {
                "id": [step("dataset", n) for n in batch["id"]],
                "wide": np.ones((len(batch["id"]), 15_000)),
            }

        return fleet.map_batches(widen, data).select_columns("id").take_batch(1001)["id"].tolist()

    works = {
        "joblib": on_joblib,
        "dask": on_dask,
        "list": lambda: fleet.map_batches(lambda rows: [step("list", n) for n in rows], range(1000)),
        "dataset": on_dataset,
    }
    passport.adapters.joblib.register()
    data = ray.data.from_numpy(np.arange(1000)).rename_columns({"data": "id"}).materialize()
    with passport.Fleet() as fleet, ThreadPoolExecutor(len(works)) as threads:
        results = {name: threads.submit(work) for name, work in works.items()}
        try:
            eventually(
                lambda: all(
                    (tmp_path / name).exists() and (tmp_path / name).stat().st_size > 2 for name in works
                ),
                120,
            )
        finally:
            doomed.kill()
            (tmp_path / "dead").touch()
        for name, result in results.items():
            assert result.result(300) == list(range(1000)), name
