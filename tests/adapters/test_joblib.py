import multiprocessing
import os
import time
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import ray
from joblib import Parallel, delayed

import passport


@pytest.fixture(autouse=True)
def backend(fleet):
    passport.adapters.joblib.register(fleet)
    with joblib.parallel_config(backend="passport"):
        yield


def test_results_generators_and_errors():
    assert Parallel()(delayed(pow)(n, exp=2) for n in range(3000)) == [n * n for n in range(3000)]
    assert Parallel()([]) == []
    assert set(Parallel(return_as="generator_unordered")(delayed(abs)(-n) for n in range(50))) == set(
        range(50)
    )
    inner = Parallel(return_as="generator")(delayed(abs)(-n) for n in range(50))
    assert list(Parallel(return_as="generator")(delayed(str)(n) for n in inner)) == list(map(str, range(50)))
    with Parallel() as parallel:
        with pytest.raises(ZeroDivisionError):
            parallel(delayed(divmod)(1, n - 30) for n in range(60))
        assert parallel(delayed(abs)(-n) for n in range(3)) == [0, 1, 2]


def test_n_jobs_and_nested_calls():
    def nested():
        time.sleep(0.05)
        return os.environ["PASSPORT_NODE_NAME"], set(Parallel(2)(delayed(os.getpid)() for _ in range(4))) == {
            os.getpid()
        }

    assert joblib.effective_n_jobs(-1) == 2
    assert set(Parallel()(delayed(nested)() for _ in range(60))) == {("old", True), ("new", True)}
    assert Parallel(1)([delayed(os.getpid)()]) == [os.getpid()]


def test_a_timeout_stops_the_calls(fleet):
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.5)(delayed(time.sleep)(600) for _ in range(9))
    assert fleet.submit(abs, -1).result(60) == 1


def test_a_large_argument_is_stored_once_unless_it_changes(monkeypatch):
    puts, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: puts.append(1) or put(value))
    frame, columns = pd.DataFrame({"a": np.ones(10**5), "b": "x"}), np.ones((500, 500), order="F")
    total = lambda frame, columns: time.sleep(0.06) or frame.a.sum() + columns.sum()  # noqa: E731
    assert Parallel()(delayed(total)(frame, columns=columns) for _ in range(12)) == [350_000] * 12
    assert len(puts) == 2

    def calls():
        yield from [delayed(total)(frame, columns)] * 2
        frame.iloc[5, 0], columns[7, 3] = 2, 3
        yield from [delayed(total)(frame, columns)] * 2

    assert Parallel(batch_size=1)(calls()) == [350_000] * 2 + [350_003] * 2


def test_small_arrays_are_writable_as_in_joblib():
    flags = lambda a, b: (a.flags.writeable, b[0].flags.writeable)  # noqa: E731
    calls = [delayed(flags)(np.ones(n), [np.ones(n)]) for n in (10, 50_000, 500_000)]
    assert Parallel()(calls) == [(True, True), (True, True), (False, False)]


@pytest.mark.slow
def test_a_grid_search_gives_the_same_scores_and_costs_go_by_the_users_function(swept):
    from sklearn.datasets import make_classification
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import GridSearchCV

    def scores():
        search = GridSearchCV(RidgeClassifier(), {"alpha": [0.1, 100, 10_000]}, n_jobs=-1)
        return search.fit(*make_classification(1000, random_state=0)).cv_results_["mean_test_score"].tolist()

    with passport.Fleet() as fleet, joblib.parallel_config(backend="passport", fleet=fleet):
        ours = scores()
    with joblib.parallel_config(backend="sequential"):
        assert ours == scores()
    assert {row["function"].rpartition(".")[2] for row in swept.records("FROM task_runs")} == {
        "_fit_and_score"
    }


def test_arrays_of_any_dtype_can_be_shared():
    for array in (np.array(["cat", "dog"] * 20_000), np.zeros(40_000, "i1,f8"), np.zeros(40_000, "M8[s]")):
        assert Parallel()(delayed(len)(array) for _ in range(4)) == [40_000] * 4


def test_a_write_to_a_memmap_fails_and_is_not_lost(tmp_path):
    for length in (6, 60_000):
        mapped = np.memmap(tmp_path / str(length), "f8", "w+", shape=length)
        assert Parallel()(delayed(np.sum)(mapped) for _ in range(2)) == [0, 0]
        with pytest.raises(ValueError, match="read-only"):
            Parallel()(delayed(lambda out, i: out.put(i, 1))(mapped, i) for i in range(6))
        for write in (
            delayed(lambda box: box.out.put(0, 1))(SimpleNamespace(out=mapped)),
            delayed(lambda out: out.put(0, 1))(np.asarray(mapped)),
            delayed(lambda box: box.out[0].put(0, 1))(SimpleNamespace(out=[np.asarray(mapped)[2:]])),
            delayed(lambda out=mapped: out.put(0, 1))(),
        ):
            with pytest.raises(ValueError, match="read-only"):
                Parallel()([write])
