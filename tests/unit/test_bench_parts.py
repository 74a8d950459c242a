"""What a bench decides without a cluster: arguments, agreement, prices and the table."""

import copy
import dataclasses
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import passport
from passport.cli.functions import evaluate, load_function
from passport.cluster.benching import sources, voting
from passport.cluster.benching.agreement import difference
from passport.cluster.benching.node_bench import Trial
from passport.cluster.benching.timer import Answer
from passport.cluster.tasks.shipping import digest_of
from passport.cluster.tasks.sizing import identify
from passport.cluster.tasks.values import pack
from passport.cost import Estimator, Profile, Work
from passport.model.bench_table import bench_table
from passport.model.errors import UsageError
from passport.model.nodes import Node
from passport.model.prices import load_prices
from passport.model.records import Device


@dataclasses.dataclass
class Box:
    inside: object


WRAPPERS = [
    lambda x: x,
    lambda x: {"a": [1, (x, "text")], "b": {Decimal(1)}},
    Box,
    lambda x: pd.DataFrame({"x": x, "name": ["n"] * len(x), "time": 1e30}),
    lambda x: pa.table({"x": x}),
    lambda x: np.rec.fromarrays([x, x]),
    lambda x: np.ma.masked_array(x, np.zeros(len(x), bool)),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_results_agree_where_numpy_finds_them_close(wrap):
    random = np.random.default_rng(0)
    for _ in range(30):
        x = random.normal(size=50) * 10.0 ** random.integers(-20, 20)
        y = x + np.abs(x).max() * random.normal(size=50) * 10.0 ** random.integers(-7, -1)
        close = np.allclose(x, y, rtol=0, atol=1e-3 * max(np.abs(x).max(), np.abs(y).max()))
        assert (difference(wrap(x), wrap(y), 1e-3) is None) == close


def test_what_is_no_rounding_differs_and_cycles_end():
    cycle = []
    cycle.append(cycle)
    for value in (
        cycle,
        np.array([np.nan, np.inf]),
        np.zeros(0),
        None,
        10**40,
        len,
        ValueError("a"),
        range(3),
    ):
        assert difference(value, copy.deepcopy(value), 1e-3) is None
    unlike = [
        (10**9, 10**9 + 1),
        (10**40, 10**40 + 1),
        (np.array([1.0, np.nan]), np.array([np.nan, 1.0])),
        (np.array([np.inf, 1.0]), np.array([np.inf, 2.0])),
        (np.ones(2), np.ones((2, 1))),
        ([1], (1,)),
        ({"a": 1}, {"b": 1}),
        (np.array(["a"]), np.array(["b"])),
        (None, 0),
    ]
    assert [pair for pair in unlike if difference(*pair, 1e-3) is None] == []


@pytest.mark.parametrize(
    ("results", "varies", "expected"),
    [
        ([1.0, 1.0001, 2.0], "", "ok ok differs"),
        ([2.0, 1.0, 1.0001], "", "differs ok ok"),
        ([1.0, 2.0], "", "differs differs"),
        ([1.0, 1.0, 1.0], "0", "differs ok ok"),
        ([1.0, 2.0, 3.0], "012", "ok ok ok"),
        (list(range(12)), "", "differs " * 12),
    ],
)
def test_the_majority_is_believed(monkeypatch, results, varies, expected):
    monkeypatch.setattr(voting, "fetch", lambda held, timeout_s: held)
    node, trials = Node(name="n", ray_node_id="n", devices=()), []
    for index, result in enumerate(map(pack, results)):
        answer = Answer(digest_of(result), "1 against 2" if str(index) in varies else None)
        device = Device(device_id=str(index), device_kind="cpu", device_model="m")
        trials.append(Trial(node, device, answer=answer, result=result))
    voting.mark_disagreements(trials, 1e-3)
    assert [trial.status for trial in trials] == expected.split()
    assert all(trial.reason for trial in trials if trial.status == "differs" or varies == "012")


def test_the_table_by_instance_type_with_prices():
    def row(node, kind, seconds, status="ok", alike=1):
        who = {"node": node, "device_id": node, "instance_type": kind, "device_model": "m", "status": status}
        times = {"round_trip_s": seconds, "spread_s": 0.01, "runs_per_s": seconds and 1 / seconds}
        return who | times | {"alike_devices": alike}

    rows = [row("a", "small", 2), row("b", "small", 4), row("c", "Big", 1, alike=8), row("d", None, 1.01)]
    rows.append(row("e", "small", None, "failed"))
    table = bench_table(rows, "instance_type", load_prices({"small": 1, "big": 32})).to_arrow()
    names = "rank", "node", "devices", "round_trip_s", "runs_per_dollar"
    assert [tuple(each.values()) for each in table.select(names).to_pylist()] == [
        (1, "c", 1, 1, 900),
        (1, "d", 1, 1.01, None),
        (3, "a", 2, 3, 1350),
        (None, "e", 1, None, None),
    ]


def test_price_lists_as_people_save_them(tmp_path):
    path = tmp_path / "prices.csv"
    path.write_bytes('Type,$/hour\r\n"g5.xlarge", $1.006,\r\n\r\n café ,2\r\n'.encode("utf-8-sig"))
    assert load_prices(path) == {"g5.xlarge": 1.006, "café": 2}
    for text in ("a;1,5", "a,1,5", 'a,"1,5"', "a,0", "a,nan", "a,1\nA,2", "a,1\nb,", "", "a 1"):
        path.write_text(text)
        with pytest.raises(UsageError, match=r"line \d|empty"):
            load_prices(path)


def test_mistakes_are_named_before_a_cluster_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random.py").write_text("N = 3\ndef roll(x): return x")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    function, module = load_function("random.py:roll")
    assert evaluate(["N == 3", "k=np.ones(N).size"], module) == ([True], {"k": 3})
    for attempt, words in (
        (lambda: load_function("random.py"), "give FILE:FUNCTION"),
        (lambda: load_function("random.py:rol"), "Did you mean 'roll'"),
        (lambda: load_function("gone.py:f"), "no such file"),
        (lambda: load_function("broken.py:f"), "line 2 of .*ZeroDivisionError"),
        (lambda: evaluate(["hello"], module), "text needs quotes"),
        (lambda: passport.bench(function), "missing a required argument: 'x'"),
        (lambda: passport.bench(function, 1, by="nodes"), "unknown grouping"),
        (lambda: passport.bench(passport.task(function), 1, devices="gpu"), "not for 'gpu'"),
    ):
        with pytest.raises(UsageError, match=words):
            attempt()


def test_a_revision_lasts_from_run_to_run_until_the_code_changes(tmp_path):
    program = """
import sys, numpy
WORDS = set('abcdefgh')
from passport.cluster.benching.subject import subject_of, Task
class Model:
    def size(self): return STEPS, WORDS
def f(x): return Model().size()
for STEPS in 1, 2:
    columns = subject_of(Task(f), [numpy.random.rand(4)], {}).columns
    print(columns["revision"], columns["arguments_hash"])
"""
    runs = [subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split() for _ in range(2)]
    assert runs[0] == runs[1] and len(set(runs[0])) == 3


def test_a_device_that_joins_later_starts_from_its_bench_or_its_models():
    work, estimator = Work("__main__.f", "hash", size=8), Estimator()
    same = {"function": "work.f", "code_hash": "hash", "kernel_class": None, "dtype": "float32", "threads": 1}
    same |= {"device_model": "m", "size": 8, "output_bytes": 0}
    estimator.recall([], [same | {"device_id": id_, "latency_s": s} for id_, s in (("a", 1.0), ("b", 5.0))])
    for index, id_ in enumerate(("new", "b", "a")):
        estimator.set_profile(index, Profile(id_, device_model="m"))
        estimate = estimator.estimate(work)
    assert estimate.compute_s == pytest.approx([1, 5, 1]) and estimator.unsaved() == []


def without_wraps(function):
    return lambda *args: function(*args)


@without_wraps
def quick():
    return 1


@passport.task
@without_wraps
@without_wraps
def slow():
    return 2


def test_a_decorator_without_wraps_does_not_merge_functions():
    assert [identify(each)[0].rpartition(".")[2] for each in (quick, slow.function)] == ["quick", "slow"]


def test_modules_from_all_of_the_path_are_sent_and_old_copies_go(tmp_path, monkeypatch):
    for name, text in {"lib/far.py": "import near", "app/near.py": "", "app/unused.py": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "app"), str(tmp_path / "lib")])
    exec("def f(): import far", names := {})
    found = sources.sources_of([names["f"]])
    assert [list(each.files) for each in found] == [["near.py"], ["far.py"]]

    monkeypatch.setattr(sources, "scratch_path", lambda: tmp_path)
    (old := tmp_path / "sources-old").mkdir()
    os.utime(old, (0, 0))
    (tmp_path / "lib/far.py").write_text("another version")
    found[1].provide()
    assert Path(sys.path[0], "far.py").read_text() == "import near" and not old.exists()
