import itertools
import os
import time

import dask
import dask.array as da
import dask.bag
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import passport
from passport.model.errors import UsageError


@pytest.fixture
def get(fleet):
    with dask.config.set({"dataframe.shuffle.method": None}):
        yield passport.adapters.dask.scheduler(fleet)


def test_arrays_and_delayed_give_what_dask_gives(get):
    x = da.from_array(np.random.default_rng(0).random((600, 300)), chunks=(200, 150))
    kept = (x + 1).persist(scheduler=get)
    shared = dask.delayed(np.arange(50_000))
    total = dask.delayed(sum)([dask.delayed(np.dot)(shared, shared + n) for n in range(5)])
    work = (
        x @ x.T,
        kept.std(axis=0),
        x[::-3, 5].cumsum(0),
        da.linalg.qr(x.rechunk((300, -1)))[1],
        total,
        x,
        shared,
    )
    for ours, stock in zip(
        dask.compute(*work, scheduler=get), dask.compute(*work, scheduler="sync"), strict=True
    ):
        np.testing.assert_allclose(ours, stock, atol=1e-9)
    assert get({"a": 1, "b": "a", "c": (sum, ["a", "b"])}, [["a", "c"], "b"]) == ((1, 2), 1)


@pytest.mark.slow
def test_dataframes_and_xarray_give_what_dask_gives(get):
    frame = pd.DataFrame({"key": np.arange(4000) * 7 % 101, "value": np.arange(4000.0)})
    parts = dd.from_pandas(frame, npartitions=5)
    ours = parts.shuffle("key").compute(scheduler=get).sort_values("value")
    pd.testing.assert_frame_equal(ours, frame)
    means = parts.groupby("key").value.mean().compute(scheduler=get).sort_index()
    pd.testing.assert_series_equal(means, frame.groupby("key").value.mean())
    cube = xr.DataArray(np.arange(6000.0).reshape(60, 100), dims=("t", "x"))
    anomaly = lambda c: (c - c.mean("t")).rolling(t=3).sum()  # noqa: E731
    xr.testing.assert_allclose(anomaly(cube.chunk(t=20)).compute(scheduler=get), anomaly(cube))
    for on_disk in (
        parts.shuffle("key", shuffle_method="disk"),
        dask.bag.range(9, 3).groupby(abs, shuffle="disk"),
    ):
        with pytest.raises(UsageError, match="shuffle on disk"):
            on_disk.compute(scheduler=get)


def test_an_error_ends_the_rest_of_the_graph(get, fleet, tmp_path):
    def note(n):
        time.sleep(0.1)
        (tmp_path / str(n)).touch()
        return 1 / len(os.listdir(tmp_path)[:0] if len(os.listdir(tmp_path)) == 2 else "x")

    with pytest.raises(ZeroDivisionError):
        dask.delayed(sum)([dask.delayed(note)(n) for n in range(100)]).compute(scheduler=get)
    assert fleet.submit(passport.task(priority=-1)(lambda: len(os.listdir(tmp_path)))).result(60) < 50


def test_costs_are_learned_for_each_kind_of_key(swept):
    with passport.Fleet() as fleet, dask.config.set({"dataframe.shuffle.method": None}):
        naps = [dask.delayed(time.sleep)(0.02) for _ in range(8)] + [dask.delayed(abs)(n) for n in range(8)]
        dask.compute(naps, scheduler=passport.adapters.dask.scheduler(fleet))
    means = {row["function"]: row["mean_s"] for row in swept.records("FROM task_runs")}
    assert means["dask:sleep"] >= 0.02 > means["dask:abs"]


def test_keys_that_are_all_unlike_and_generators(get):
    names = ["".join(letters) for letters in itertools.product("klmnop", repeat=3)]
    assert (
        get(
            {name: (abs, -1) if not i else (sum, [names[i - 1], 1]) for i, name in enumerate(names)},
            names[-1],
        )
        == 216
    )
    bag = dask.bag.range(6, 3).map_partitions(lambda part: (n + 1 for n in part)).repartition(npartitions=2)
    assert bag.compute(scheduler=get) == [1, 2, 3, 4, 5, 6]


def test_storing_into_the_callers_memory_is_refused(get, tmp_path):
    for target in (np.zeros(10), np.zeros(10**6), np.memmap(tmp_path / "m", "f8", "w+", shape=10)):
        with pytest.raises(UsageError, match="cannot store"):
            da.store(da.ones(len(target), chunks=len(target) // 2) + 1, target, lock=False, scheduler=get)
