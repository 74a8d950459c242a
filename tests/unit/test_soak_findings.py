"""Made-up soaks in a real store."""

import pytest

from passport.cli.soak_table import print_soaks
from passport.model.soak import SoakSample
from passport.registry import Registry
from passport.store import Store, summary
from tests.passports import measured, record, report


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def soaked(name, speed=800, *, seconds=300, wrong=0, kind="gpu", model="m", **told):
    """Its first quarter runs at 1,000, whatever comes after."""
    span = seconds / 4
    samples = tuple(
        SoakSample(span * (i + 1), speed if i or not speed else 1000, wrong * (i == 2), span, **told)
        for i in range(4)
    )
    return {name: [report(name, measured(0.1), kind=kind, model=model).model_copy(update={"soaks": samples})]}


def sweep(store, *nodes):
    record(store, {name: own for node in nodes for name, own in node.items()}, whole=False)


def probed(name):
    return {name: [report(name, measured(0.1), kind="gpu")]}


def query(store, text):
    return store.read(lambda database: database.table(text).to_pylist())


def unwell(store):
    return dict(store.rows("SELECT device_id, state FROM devices WHERE state <> 'healthy'")[1])


def findings(store):
    return {row["device_id"]: row for row in store.records("FROM drift WHERE active")}


def test_results_and_their_table(store, capsys):
    hot = {"temperature_c": 88.0, "power_w": 500.0, "energy_j": 37_500.0, "throttle_reasons": ("thermal",)}
    sweep(store, soaked("a", 400, **hot), soaked("b"), soaked("c"), soaked("d", 9, model="other", seconds=8))
    a, b, _, d = rows = query(store, "FROM soak_results ORDER BY node")
    assert (a["vs_burst"], a["vs_peers"], a["n_peers"], a["gflop_per_j"]) == (0.4, 0.5, 2, 1.1)
    assert (b["vs_peers"], b["gflop_per_j"], b["power_w"], b["doubt"]) == (1, None, None, None)
    assert (d["vs_peers"], d["n_peers"], d["doubt"]) == (None, 0, "short")
    assert unwell(store) == {"a": "degraded"}
    cause = "under lasting load, 2.00× slower than its peers; throttled: thermal; up to 88 °C"
    assert (findings(store)["a"]["kind"], findings(store)["a"]["cause"]) == ("soak_slow", cause)

    print_soaks(list(a), [list(row.values()) for row in rows])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2] == "a a 5 min 400 GFLOP/s 40% 50% 1.1 GFLOP 500 W 88 °C thermal 0"
    assert lines[5] == "d d 8 s 9 GFLOP/s 0.9% 0 too short to judge its speed"
    print_soaks(list(b), [list(b.values())])
    assert "joule" not in capsys.readouterr().out


def test_what_is_no_alarm(store):
    turbo = {"kind": "cpu", "model": "cpu", "threads": 8}
    sweep(store, soaked("turbo", 1000, seconds=40, **turbo), soaked("sag", 1000))
    sweep(
        store,
        *(soaked(f"peer{i}", 1000) for i in range(3)),
        *(soaked(f"brief{i}", 1000, seconds=40, **turbo) for i in range(3)),
        soaked("turbo", 600, **turbo),
        soaked("sag", 800, throttle_reasons=("power_cap",)),
        soaked("disturbed", 300, shared=True),
        soaked("short", 300, seconds=20),
        soaked("fewer", 300, seconds=40, **turbo | {"threads": 2}),
        soaked("other load", 300, load="other"),
        soaked("one of two", 600, model="pair"),
        soaked("two of two", 1000, model="pair"),
    )
    assert unwell(store) == findings(store) == {}


def test_only_a_good_soak_that_is_as_long_ends_a_finding(store):
    sweep(store, soaked("a", 300), soaked("b"), soaked("c"))
    sweep(store, soaked("a", 1, threads=7))
    sweep(store, soaked("a", seconds=31))
    assert unwell(store) == {"a": "degraded"}
    sweep(store, soaked("a"))
    assert unwell(store) == {}


def test_far_behind_a_single_peer(store):
    sweep(store, soaked("a", 300), soaked("b", 900))
    assert {name: row["ratio"] for name, row in findings(store).items()} == {"a": 3}


@pytest.mark.slow
def test_a_slow_soak_stands_until_a_good_one_or_accept(store):
    sweep(store, soaked("a"), soaked("b"))
    sweep(store, soaked("a", 500), soaked("b", 500))
    sweep(store, probed("a"), soaked("b", seconds=5))
    assert unwell(store) == {"a": "degraded", "b": "degraded"}
    Registry(store).act("accept", "a")
    assert unwell(store) == {"b": "degraded"}
    sweep(store, soaked("a", 500), soaked("b"), soaked("c"))
    assert unwell(store) == findings(store) == {}
    sweep(store, soaked("a", 250))
    assert findings(store)["a"]["ratio"] == 2


def test_one_wrong_result_is_suspect_and_two_quarantine(store):
    sweep(store, soaked("once", wrong=1), soaked("again", wrong=1), soaked("twice", wrong=2), soaked("b"))
    assert unwell(store) == {"once": "suspect", "again": "suspect", "twice": "quarantined"}
    sweep(store, probed("once"), soaked("again", wrong=1, seconds=2, shared=True), soaked("twice"))
    assert unwell(store) == {"again": "quarantined", "twice": "quarantined"}
    assert findings(store)["twice"]["cause"] == "2 wrong results under lasting load"
    Registry(store).act("release", "twice")
    sweep(store, soaked("twice", wrong=1))
    assert unwell(store) == {"again": "quarantined", "twice": "suspect"}


def test_a_load_that_is_right_nowhere_blames_no_device(store):
    sweep(store, soaked("a", 0, wrong=50), soaked("b", 0, wrong=50))
    assert unwell(store) == {}
    sweep(store, soaked("c"))
    assert unwell(store) == {"a": "quarantined", "b": "quarantined"}


@pytest.mark.slow
def test_a_slow_decay_is_found_with_and_without_a_summary(store):
    for step in range(11):
        others = [soaked(f"n{i}", model=f"m{i}", wrong=step < 3 and i == 0) for i in range(6)]
        sweep(store, soaked("a", 800 * 0.973**step), *others)
    assert findings(store)["a"]["ratio"] == pytest.approx(0.973**-10)
    assert store.read(lambda database: database.listing.summary)
    digest = "FROM recent_soaks ORDER BY device_id, measured_at"
    summed = query(store, digest)
    summary.clear(store.folder)
    assert query(store, digest) == summed
    assert sum(row["device_id"] == "a" for row in summed) == 9
