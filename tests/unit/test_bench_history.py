"""Benches in the store, and the findings that they give."""

import shutil

from passport import Store
from passport.registry import Registry
from passport.store import summary
from tests.clusters import ROOT
from tests.passports import column, record, record_bench, views

ACTIVE = "SELECT cause FROM drift WHERE active AND kind = 'bench'"


def test_a_function_that_is_slow_twice_is_a_finding_and_leaves_the_device_healthy(store):
    record(store, {"a": 1.0, "b": 1.0})
    assert record_bench(store, {"a": 1.0, "b": 1.0}) == []
    assert [row["times"] for row in record_bench(store, {"a": 2.0, "b": 1.2})] == [1]
    assert record_bench(store, {"a": 9.0, "b": "busy"}, shared=True) == []
    assert column(store, ACTIVE) == []
    record_bench(store, {"a": 3.0})
    assert column(store, ACTIVE) == ["work.step(float32[8]) is 3.00× slower than in its best bench"]
    assert column(store, "SELECT state FROM devices") == ["healthy"] * 2
    assert [row["alarm"] for row in store.named_records("attention", [False])] == [False]
    assert column(store, "SELECT slowdown FROM latest_benches") == [1.2, 3.0]

    record_bench(store, {"a": 1.1})
    assert column(store, ACTIVE) == []
    for _ in range(2):
        record_bench(store, {"a": 3.0})
    assert len(column(store, ACTIVE)) == 1
    Registry(store).act("accept", "a")
    assert column(store, ACTIVE) == []
    assert record_bench(store, {"a": 3.0}) == []
    # Other code, or other arguments, make another series.
    assert record_bench(store, {"a": 30.0}, revision="r2") == []
    assert record_bench(store, {"a": 300.0}, revision="r2", arguments_hash="b") == []
    assert column(store, "SELECT latency_s FROM latest_benches") == [30.0, 300.0]


def test_one_lambda_does_not_replace_another(store):
    for seconds, code, revision in ((1.0, "f", "r1"), (2.0, "g", "r2"), (3.0, "g", "r3")):
        record_bench(store, {"a": seconds}, function="work.<lambda>", code_hash=code, revision=revision)
    assert column(store, "SELECT latency_s FROM latest_benches") == [1.0, 3.0]
    shown = store.named_records("report_benches", [10])
    assert [(row["code"], row["latency_s"]) for row in shown] == [("g", 3.0), ("f", 1.0)]
    assert shown[0]["bench"] != shown[1]["bench"]


def test_a_released_store_takes_benches_with_or_without_its_summary(tmp_path, monkeypatch):
    store = Store(shutil.copytree(ROOT / "tests/stores/format-1/store", tmp_path / "store"))
    for due, seconds in ((False, 1.0), (True, 2.0), (False, 3.0)):
        monkeypatch.setattr(summary, "is_due", lambda database, due=due: due)
        record_bench(store, {"a": seconds})
        Registry(store).judge()
    names = "benches", "latest_benches"
    summed = views(store, names)
    assert sorted(row["latency_s"] for row in summed["benches"]) == [1.0, 2.0, 3.0]
    summary.clear(store.folder)
    assert views(store, names) == summed


def test_a_fleet_gets_no_bench_of_other_arguments_or_from_before_a_slowdown(store):
    record_bench(store, {"a": 1.0, "b": 2.0}, arguments_hash="small")
    record_bench(store, {"b": 20.0, "c": 30.0}, arguments_hash="large")
    assert [row["latency_s"] for row in store.benched_times()] == [20.0, 30.0]
    for seconds in (1.0, 5.0, 5.0):
        record(store, {"b": seconds})
    assert [row["latency_s"] for row in store.benched_times()] == [30.0]
