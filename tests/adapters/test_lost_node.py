"""A node dies in the middle of each kind of work."""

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

ROWS = 1000


def on_joblib(fleet, step):
    passport.adapters.joblib.register()
    with joblib.parallel_config(backend="passport", fleet=fleet):
        return joblib.Parallel()(joblib.delayed(step)(n) for n in range(ROWS))


def on_dask(fleet, step):
    arrays = [dask.delayed(step)(dask.delayed(np.full)(13_000, n)) for n in range(ROWS)]
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        return dask.delayed(lambda *a: [x[0] for x in a])(*arrays).compute(
            scheduler=passport.adapters.dask.scheduler(fleet)
        )


def on_list(fleet, step):
    return fleet.map_batches(lambda rows: [step(n) for n in rows], range(ROWS))


def on_dataset(fleet, step):
    def widen(batch):
        return {"id": [step(n) for n in batch["data"]], "wide": np.ones((len(batch["data"]), 15_000))}

    blocks = fleet.map_batches(widen, ray.data.from_numpy(np.arange(ROWS))).iter_batches()
    return [n for block in blocks for n in block["id"].tolist()]


# One kind at a time: among several, the planner may rightly keep one of them off the doomed node.
@pytest.mark.slow
@pytest.mark.parametrize("work", [on_joblib, on_dask, on_list, on_dataset])
def test_work_on_a_node_that_dies_is_redone(work, swept, doomed, tmp_path):
    runs, dead = tmp_path / "runs", tmp_path / "dead"

    def step(value):
        """Slow until the node has died."""
        if os.environ["PASSPORT_NODE_NAME"] == "doomed":
            with runs.open("a") as file:
                file.write("x")
        time.sleep(0.001 if dead.exists() else 0.2)
        return value

    runs.touch()
    with passport.Fleet() as fleet, ThreadPoolExecutor() as threads:
        result = threads.submit(work, fleet, step)
        try:
            eventually(lambda: result.done() or runs.stat().st_size > 4, 120)
            was_under_way = not result.done()
        finally:
            doomed.kill()
            dead.touch()
        assert result.result() == list(range(ROWS))
        assert was_under_way
