"""`passport compare` and `passport sweeps`."""

import json

import pytest

from passport.registry import Registry
from tests.passports import built_once, column, measured, passport, record, report
from tests.report_fleets import SIZES, crashed, publish
from tests.terminal import run as run
from tests.terminal import squeezed


def gpu(name, fft=1.0, scan=1.0, driver="1", **facts):
    cells = measured(fft, threads=0, **facts), measured(scan, "scan", threads=0)
    return [report(f"g-{name}", *cells, kind="gpu", driver_version=driver)]


@built_once
def upgraded(store):
    """Two sweeps of the cluster, then one of a single node."""
    rest = {f"n{i}": gpu(i) for i in range(10, 50)}
    record(store, {name: gpu(name) for name in ("fast", "broken", "busy", "gone", "noisy")} | rest)
    changed = {
        "fast": gpu("fast", fft=0.25),
        "broken": gpu("broken", scan="wrong"),
        "busy": gpu("busy", "busy", "busy"),
        "noisy": gpu("noisy", fft=1.05, shared=True),
        "new": gpu("new"),
    }
    record(store, rest | changed | {f"n{i}": gpu(i, fft=i / 5, driver="2") for i in range(10, 25)})
    record(store, {"n10": gpu(10, fft=3.0, driver="2")}, whole=False)


@pytest.fixture
def ids(store, monkeypatch):
    monkeypatch.setenv("PASSPORT_STORE", upgraded(store).path)
    return column(store, "SELECT sweep_id FROM sweeps ORDER BY started_at")


def rows(run, *words):
    return json.loads(run(*words, "--format", "json")[0])


def test_the_last_two_sweeps_of_the_cluster_are_summarised(run, ids):
    out, err = run("compare")
    lines = squeezed(out)
    assert ids[0] in lines[0] and ids[1] in lines[1] and "Passed over 1 newer sweep" in err
    assert {
        "43 devices compared: 1 failed, 15 slower, 1 faster, 26 within 10% in every class.",
        "m fft same 43 15 1",
        "broken g-broken failed in scan made up",
        "n24 g-24 slower in fft 4.8× slower driver 1 → 2",
        "... and 7 more, which --all shows",
        "driver 1 → 2 15 15",
        "not in the new sweep 1 g-gone",
        "not in the old sweep 1 g-new",
        "not measured in the new sweep: busy 1 g-busy",
    } <= set(lines)
    assert "g-fast" not in out and "fast g-fast faster in fft 4× faster" in squeezed(
        run("compare", "--all")[0]
    )


def test_rows_filters_and_threshold(run, ids):
    found = rows(run, "compare")
    assert len(found) == 86 and found == rows(run, "show", "--diff", *ids[:2])
    noisy = "compare", "--node", "noisy", "--class", "fft"
    assert [(r["outcome"], r["doubt"]) for r in rows(run, *noisy)] == [("same", "shared")]
    assert [r["outcome"] for r in rows(run, *noisy, "--threshold", "4")] == ["slower"]
    assert {r["kernel_class"] for r in rows(run, "compare", "--class", "prefix_sum")} == {"scan"}
    assert [r["ratio"] for r in rows(run, "compare", ids[1][:-2], ids[2])] == [1.5, 1]
    assert {r["new_sweep"] for r in rows(run, "compare", ids[1])} == {ids[2]}


def test_the_default_passes_over_open_and_unlike_sweeps(run, store):
    first, _, last = (
        record(store, {"a": [report("a", measured(s, name))]}).sweep_id
        for s, name in ((1.0, "fft"), (1.0, "scan"), (2.0, "fft"))
    )
    registry = Registry(store)
    registry.push(passport(registry.open("made-up", whole_cluster=True), "a", report("a", measured(9.0))))
    (row,) = rows(run, "compare", "--store", store.path)
    assert (row["old_sweep"], row["new_sweep"], row["ratio"]) == (first, last, 2)


def test_crashed_probes_are_told_of(run, store, monkeypatch):
    monkeypatch.setenv("PASSPORT_STORE", store.path)
    for nodes in [{"a": gpu("a")}] * 2 + [{"a": [crashed("g-a")], "b": [crashed("g-b")]}]:
        publish(store, nodes)
    out, err = run("compare")
    assert {"2 devices compared: 2 failed.", "a g-a its probe failed no driver"} <= {
        line.replace(" driver 1 → none", "") for line in squeezed(out)
    }
    assert "Passed over" not in err

    publish(store, {"a": gpu("a", "busy", "busy")})  # which clears nothing
    err = run("drift")[1]
    assert "The newest probe of g-a, g-b failed: no driver" in err and "Nothing is wrong" not in err
    for command in ("fastest", "show"):
        assert "The newest probe of g-a" in run(command)[1], command


def test_a_slowdown_of_some_cells_is_not_diluted(run, store, monkeypatch):
    changes = {
        "large": lambda size, threads: 3 if threads > 1 and size >= 2**18 else 1,
        "threads": lambda size, threads: 2 if threads > 1 else 0.25,
        "small": lambda size, threads: 2 if size < 2**22 else 1,
        "noisy": lambda size, threads: 100 if (size, threads) in ((2**18, 16), (2**10, 1)) else 1,
    }
    cells = [(size, threads) for size in SIZES for threads in (1, 16)]
    monkeypatch.setenv("PASSPORT_STORE", store.path)
    for power in (0, 1):
        reports = [
            report(name, *(measured(s * 1e-8 / t * by(s, t) ** power, size=s, threads=t) for s, t in cells))
            for name, by in changes.items()
        ]
        publish(store, {"a": reports})
    expected = pytest.approx({"large": 3, "threads": 2, "small": 2, "noisy": 1})
    ids = store.sweep_ids()[::-1]
    assert {r["device_id"]: r["ratio"] for r in rows(run, "compare")} == expected
    assert {r["device_id"]: r["ratio"] for r in rows(run, "show", "a", "--diff", *ids)} == expected
    assert {r["device_id"]: r["slowness"] for r in rows(run, "show", "a", "--history")} == expected


def test_sweeps_are_listed_newest_first(run, ids, monkeypatch):
    assert [row["sweep_id"] for row in rows(run, "sweeps", "--whole-cluster")] == ids[1::-1]
    monkeypatch.setattr("passport.cli.sweeps._NEWEST", 1)
    out, err = run("sweeps")
    assert ids[2] in out and ids[1] not in out and "2 older sweeps" in err
    assert len(rows(run, "sweeps", "--all")) == 3


def test_what_cannot_be_compared_is_named(run, ids, tmp_path):
    for words, cause in (
        (["nope"], "`passport sweeps` lists"),
        (["2"], "fits 3 names"),
        ([ids[0], ids[0]], "the same sweep"),
        ([ids[2]], "no sweep has followed"),
        (["--node", "gone"], "no cell in common"),
        (["--threshold", "nan"], "must be a number"),
        (["--store", str(tmp_path / "typo")], "0 finished sweeps"),
    ):
        assert cause in run("compare", *words, code=2)[1]
