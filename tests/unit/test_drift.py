"""Drift on made-up passports, through the registry and a real store."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from passport import PassportError
from passport.cli.show import show
from passport.cluster.fleet.admission import Admission, Described
from passport.cluster.nodes.profiles import live_profiles
from passport.cost import Work, profiles_of
from passport.drift import find_changes, tracks
from passport.model.nodes import Node
from passport.model.outcome import troubles_of
from passport.model.panel import MAX_AGE_S
from passport.model.records import Fingerprint
from passport.placement.fit import misfit
from passport.registry import Registry
from passport.registry.passports import stale_devices
from passport.report.metrics import Snapshot
from tests.passports import column, measured, passport, record, report

NOISE = np.exp(np.random.default_rng(0).normal(0, 0.01, 200))
SWEEPS = np.arange(200)


def test_steps_ramps_and_spikes():
    up, down = find_changes(NOISE * np.where((SWEEPS >= 50) & (SWEEPS < 120), 1.2, 1))
    assert (up.index, down.index) == (50, 120) and (up.ratio, down.ratio) == pytest.approx(
        (1.2, 1 / 1.2), rel=0.01
    )
    (ramp,) = find_changes(NOISE * 1.5 ** np.clip((SWEEPS - 60) / 80, 0, 1))
    assert ramp.kind == "ramp" and 58 <= ramp.index <= 75 and ramp.ratio == pytest.approx(1.5, rel=0.04)
    assert find_changes(NOISE * np.where(np.isin(SWEEPS, (0, 77, 199)), 3, 1)) == []


def test_odd_series():
    assert find_changes([]) == find_changes([1, 2]) == find_changes([5] * 99) == []
    assert find_changes([1, None, 1, 1, 1, float("nan"), 2, 2, 2]) == [(6, 2.0, "step")]
    for bad in ([1, 0], [1, float("inf")], [[1, 2]], ["x"]):
        with pytest.raises(PassportError):
            find_changes(bad)


@given(st.lists(st.floats(1e-6, 1e3), max_size=60), st.sampled_from([2.0**-20, 2.0**20]))
def test_changes_are_ordered_and_within_the_series(values, unit):
    places = [change.index for change in find_changes(np.array(values) * unit)]
    assert places == sorted(set(places)) and all(0 < place < len(values) for place in places)


def test_compiled_and_plain_tracking_agree(monkeypatch):
    values = np.log(NOISE * np.where(SWEEPS % 50 > 40, 1.5, 1)).astype("f4")
    readings = tracks.Readings(
        (SWEEPS % 2).astype("u8"), SWEEPS + 1.0, values, np.full(200, 0.06), 145.0 * (SWEEPS > 145)
    )
    plain = tracks.advance(np.zeros(0, tracks.TRACK), readings)
    monkeypatch.setattr(tracks, "_COMPILE_FROM", 0)
    np.testing.assert_allclose(
        tracks.advance(np.zeros(0, tracks.TRACK), readings).tolist(), plain.tolist(), atol=1e-5
    )


def gpu(name, slowness=1.0, model=None, revision="r1", shared=False, **facts):
    """Of a model of its own, unless one is given. `slowness` may be a status."""
    cells = (
        measured(
            slowness if isinstance(slowness, str) else slowness * size,
            size=2**size,
            threads=0,
            revision=revision,
            shared=shared,
        )
        for size in (10, 16, 22)
    )
    return report(name, *cells, kind="gpu", model=model or name, **facts)


def sweeps(store, count, registry=None, **nodes):
    for _ in range(count):
        record(
            store,
            {name: [r] if not isinstance(r, list) else r for name, r in nodes.items()},
            registry=registry,
        )


def unjudged(store, reports):
    """One node's sweeps, published without being judged, which is quicker."""
    registry = Registry(store)
    for each in reports:
        sweep = registry.open("made-up", whole_cluster=True)
        registry.push(passport(sweep, "a", each))
        registry.publish(sweep.sweep_id)
    return registry.judge()


def states(store):
    return column(store, "SELECT state FROM devices ORDER BY device_id")


def findings(store):
    return store.rows("SELECT device_id, kind, cause FROM drift WHERE active ORDER BY ALL")[1]


def test_a_slowdown_is_confirmed_explained_and_cleared(store, cli):
    sweeps(store, 2, a=gpu("g", driver_version="1", health={"pcie_width": 16, "throttle_reasons": ()}))
    slow = gpu("g", 1.5, driver_version="1", health={"pcie_width": 4, "throttle_reasons": ("thermal",)})
    sweeps(store, 1, a=slow)
    assert (states(store), findings(store)) == (["suspect"], [])
    sweeps(store, 1, a=slow)
    (row,) = cli.json("drift", "--store", store.path, code=3)
    assert (row["state"], row["ratio"], row["cause"]) == (
        "degraded",
        pytest.approx(1.5),
        "throttled: thermal; PCIe width 16 → 4",
    )
    assert (
        row["trend"] == "▁▁██"
        and column(store, "SELECT since FROM drift")
        == column(store, "SELECT measured_at FROM passports ORDER BY 1")[2:3]
    )
    first, *_, last = column(store, "SELECT sweep_id FROM sweeps")
    assert cli.json("show", "a", "--diff", first, last, "--store", store.path)[0]["ratio"] == pytest.approx(
        1.5
    )
    assert "Between the last two" in cli("show", "a", "--store", store.path).stdout
    sweeps(store, 1, a=gpu("g"))
    assert "Nothing is wrong" in cli("drift", "--store", store.path).stderr
    assert column(store, "SELECT state FROM states") == ["suspect", "degraded", "healthy"]


def test_the_cells_of_a_larger_panel_hide_no_slowdown_in_the_history(store, cli):
    more = [measured(1.0, size=size) for size in (8, 16, 32)]
    unjudged(store, [report("c", measured(1.0)), report("c", measured(2.0), *more)])
    assert [row["slowness"] for row in cli.json("show", "a", "--history", "--store", store.path)] == [1, 2]


def test_show_looks_back_as_far_as_a_node_needs(store, monkeypatch, capsys):
    monkeypatch.setattr("passport.cli.show.RECENT_SWEEPS", 1)
    ids = [record(store, {node: s}, whole=False).sweep_id for node, s in (("a", 1.0), ("a", 2.0), ("b", 1.0))]
    assert [row["sweep_id"] for row in store.records_within(ids[1:], "node_history", ["a"])] == ids[1:2]
    show("a", store=store.path)
    *_, pair, _, _, change = capsys.readouterr().out.splitlines()
    assert pair.split()[1::2] == ids[:2] and change.split() == ["a/cpu", "fft", "2×", "slower"]


def test_a_lone_spike_and_a_new_revision_degrade_nobody(store):
    for each in (
        gpu("g"),
        gpu("g"),
        gpu("g", 3),
        gpu("g"),
        gpu("g", 3, revision="r2"),
        gpu("g", 3, revision="r2"),
    ):
        sweeps(store, 1, a=each)
    assert column(store, "SELECT state FROM states") == ["suspect", "healthy"]


@pytest.mark.slow
def test_slow_decay_does_not_drag_the_baseline(store):
    outcome = unjudged(store, [gpu("g", 1.003 ** max(n - 30, 0)) for n in range(60)])["g"]
    assert outcome.state == "degraded" and findings(store) == [("g", "slowdown", "unknown")]
    (before,) = column(store, "SELECT count(*) FROM passports, drift WHERE measured_at < since")
    assert 30 <= before < 46  # it crossed the margin at 47


def test_accept_takes_a_new_level_as_normal(store):
    assert not unjudged(store, [gpu("g")])["g"].compared and unjudged(store, [gpu("g")])["g"].compared
    sweeps(store, 2, a=gpu("g", 2))
    assert Registry(store).act("accept", "a") == [("g", "degraded", "healthy")]
    sweeps(store, 2, a=gpu("g", 2))
    assert (states(store), findings(store)) == (["healthy"], [])
    sweeps(store, 2, a=gpu("g", 4))
    assert states(store) == ["degraded"]


def test_a_device_that_was_always_slow_falls_behind_departed_peers(store):
    sweeps(
        store, 1, **{name: gpu(name, 1 + n / 100, "m", driver_version="2") for n, name in enumerate("abc")}
    )
    sweeps(store, 2, d=gpu("d", 1.6, "m", driver_version="1"), e=gpu("e", 9, "other"))
    assert states(store)[3:] == ["degraded", "healthy"]
    assert findings(store)[3:] == [("d", "below_peers", "against its peers, driver 2 → 1")]
    ((score, percentile, peers),) = store.rows(
        "SELECT vs_model_median, percentile, n_peers FROM peers WHERE node = 'd'"
    )[1]
    assert (round(score, 2), percentile, peers) == (0.63, 0, 3)


def test_a_change_of_the_whole_fleet_degrades_nobody(store):
    sweeps(store, 2, **{name: gpu(name, driver_version="1") for name in "abcde"})
    changed = {name: gpu(name, 1.3, driver_version="2") for name in "abc"} | {"d": gpu("d", 9)}
    sweeps(store, 2, **changed, e=gpu("e", "busy"))
    sweeps(store, 2, **changed, e=gpu("e", 1.3, driver_version="2"))
    assert column(store, "SELECT DISTINCT device_id FROM states WHERE state = 'degraded'") == ["d"]
    assert store.rows("SELECT device_id, cause FROM drift WHERE kind = 'fleet' ORDER BY 1")[1] == [
        (n, "driver 1 → 2") for n in "abce"
    ]


@pytest.mark.slow
def test_a_slowdown_of_the_fleet_alarms_until_it_is_accepted(store, cli):
    sweeps(store, 2, **{name: gpu(name) for name in "abcd"})
    slower = {name: gpu(name, 1.5, health={"throttle_reasons": ("power",)}) for name in "abcd"}
    sweeps(store, 4, **slower)
    assert [(row["state"], row["kind"]) for row in cli.json("drift", "--store", store.path, code=3)] == [
        ("slowed", "fleet")
    ] * 4
    (trouble,) = troubles_of(Registry(store).judge(), ["a"])
    assert trouble.reason == "1.5× slower with the whole fleet in fft; cause: throttled: power"
    cli("accept", "--store", store.path, code=2)
    assert cli.json("accept", "a", "--store", store.path)[0]["state"] == "healthy"
    assert [row["state"] for row in cli.json("accept", "--fleet", "--store", store.path)] == ["healthy"] * 3
    sweeps(store, 2, **slower)
    assert (states(store), findings(store)) == (["healthy"] * 4, [])


@pytest.mark.parametrize("reasons, state", [(("thermal",), "degraded"), ((), "slowed")])
def test_half_of_a_fleet_that_slows_alarms_until_it_recovers(store, reasons, state):
    sound = {name: gpu(name) for name in "abcdef"}
    sweeps(store, 2, **sound)
    sweeps(store, 3, **sound | {name: gpu(name, 2, health={"throttle_reasons": reasons}) for name in "def"})
    assert states(store) == ["healthy"] * 3 + [state] * 3
    assert [row[0] for row in findings(store)] == list("def")
    sweeps(store, 1, **sound)
    assert (states(store), findings(store)) == (["healthy"] * 6, [])


def test_repeated_outside_load_is_contention(store):
    sweeps(store, 2, a=gpu("g"))
    sweeps(store, 1, a=gpu("g", 3, shared=True))
    assert (states(store), findings(store)) == (["healthy"], [])
    sweeps(store, 1, a=gpu("g", "busy").model_copy(update={"reason": "in use outside Ray by process 7"}))
    assert (states(store), findings(store)[0][1]) == (["healthy"], "contention")
    sweeps(store, 2, a=gpu("g", "busy"))
    assert findings(store) == []


def test_lost_cores_are_a_finding(store):
    sweeps(store, 1, a=report("c", measured(1.0), cores=8))
    sweeps(store, 2, a=report("c", measured(1.0), cores=4))
    assert findings(store) == [("c", "cores", "usable cores 8 → 4")]


def test_vanished_moved_and_scaled_down(store):
    now = [datetime.now(UTC) - timedelta(days=9)]
    registry, cpu = Registry(store, lambda: now[0]), report("c", measured(1.0))
    sweeps(store, 1, registry, a=[cpu, gpu("lost"), gpu("moved")], spot=gpu("spot"), dead=gpu("dead"))
    registry.retire_nodes(["id-spot"], "scaled down")
    sweeps(store, 2, registry, a=cpu, b=gpu("moved", 2))
    assert [row[:2] for row in findings(store)] == [
        ("dead", "missing"),
        ("lost", "vanished"),
        ("moved", "slowdown"),
    ]
    assert findings(store)[2][2] == "node a → b"
    now[0] += timedelta(days=2)
    sweeps(store, 1, registry, a=cpu, b=gpu("moved"))
    assert states(store) == ["healthy", "retired", "missing", "healthy", "retired"]


def test_a_repeated_wrong_result_quarantines_until_released(store, cli):
    sweeps(store, 1, a=gpu("g"), b=gpu("h", 2))
    sweeps(store, 1, a=gpu("g", "wrong"), b=gpu("h", 2))
    assert states(store) == ["suspect", "healthy"]
    sweeps(store, 1, a=gpu("g", "wrong"), b=gpu("h", 2))
    sweeps(store, 1, a=gpu("g"), b=gpu("h", 2))
    cli("accept", "a", "--store", store.path)
    assert (states(store)[0], column(store, "SELECT device_id FROM fastest")) == ("quarantined", ["h"])
    assert cli.json("release", "g", "--store", store.path)[0]["state"] == "healthy"
    cli("quarantine", "b", "--reason", "fan's loud", "--store", store.path)
    assert cli.json("drift", "--store", store.path, code=3)[0]["cause"] == "fan's loud"


def test_a_kernel_that_is_wrong_everywhere_quarantines_nobody(store):
    sweeps(store, 2, a=gpu("g", "wrong"), b=gpu("h", "wrong"))
    assert "quarantined" not in states(store)


def test_a_doubt_stands_until_the_next_probe(store):
    sweeps(store, 1, a=gpu("g"))
    assert Registry(store).act("doubt", "g", "tasks ran long")[0][2] == "suspect"
    sweeps(store, 1, a=gpu("g"))
    assert states(store) == ["healthy"]


def broken(name, status, reason):
    return gpu(name, status).model_copy(update={"reason": reason})


@pytest.mark.slow
def test_three_failed_probes_cost_a_device_its_rank_until_one_succeeds(store, cli):
    sweeps(store, 1, a=gpu("g"), b=gpu("h", 2))
    for status in ("failed", "busy", "timeout", "not_probed", "busy"):
        sweeps(store, 1, a=gpu("g", status), b=gpu("h", 2))
    assert (states(store), findings(store)) == (["healthy", "healthy"], [])
    sweeps(store, 1, a=broken("g", "failed", "Xid 79"), b=gpu("h", 2))
    sweeps(store, 2, a=gpu("g", "busy"), b=gpu("h", 2))
    assert findings(store) == [("g", "failing", "its last three probes failed: Xid 79")]
    assert column(store, "SELECT device_id FROM fastest") == ["h"]
    sweeps(store, 1, a=broken("g", "timeout", "no answer"), b=gpu("h", 2))
    assert Registry(store).act("accept", "g") == [("g", "failing", "failing")]
    (row,) = cli.json("drift", "--store", store.path, code=3)
    assert row["state"] == "failing" and row["cause"].endswith("no answer")
    sweeps(store, 1, a=gpu("g"), b=gpu("h", 2))
    assert (states(store), findings(store)) == (["healthy", "healthy"], [])
    assert column(store, "SELECT device_id FROM fastest") == ["g"]


def test_the_metrics_tell_of_a_failed_probe_until_one_succeeds(store):
    marked = []
    for status in ("ok", "failed", "busy", "ok"):
        sweeps(store, 1, a=gpu("g") if status == "ok" else gpu("g", status), b=gpu("h"))
        marked.append(
            re.findall(r'passport_probe_failed\{device_id="(\w)"', Snapshot.of(store).text().decode())
        )
    assert marked == [[], ["g"], ["g"], []]


def test_a_probe_that_measured_some_cells_is_no_failure(store):
    partly = report("c", measured(1.0), measured("timeout", size=64))
    assert unjudged(store, [partly] * 3)["c"].state == "healthy"


@pytest.mark.parametrize("before", [[], [gpu("g")]])
def test_a_failing_device_gets_no_work_but_is_probed_again(store, before):
    assert unjudged(store, before + [gpu("g", "failed")] * 3)["g"].state == "failing"
    device, stored = gpu("g").device, profiles_of(*store.profile_tables())
    node = Node(name="a", ray_node_id="id-a", devices=(device,))
    assert misfit(Work("fft", 1024), live_profiles(node, stored)[0], 1) == "failing"
    assert Admission(None, (), None).is_in_doubt(Described(node, {}, True, ()), stored)
    cells = [m.cell for m in gpu("g").measurements]
    assert "g" in stale_devices(store, [Fingerprint(device, {}, cells)], MAX_AGE_S)


def test_a_device_that_was_not_measured_for_too_long_is_said_to_be_so(store, cli):
    for age_s, nodes in (
        (MAX_AGE_S + 3600, {"a": gpu("old"), "b": gpu("gone"), "c": gpu("never", "busy")}),
        (MAX_AGE_S - 3600, {"a": gpu("old", "busy"), "c": gpu("never", "busy"), "d": gpu("recent", 2)}),
    ):
        sweeps(store, 1, Registry(store, lambda s=age_s: datetime.now(UTC) - timedelta(seconds=s)), **nodes)
    Registry(store).act("retire", "gone")
    assert [
        (row["device_id"], row["kind"], row["cause"])
        for row in cli.json("drift", "--store", store.path, code=3)
        if row["active"]
    ] == [(name, "stale", "not measured for 7 days") for name in ("never", "old")]
    done = cli("fastest", "--store", store.path)
    assert done.stdout.split()[-3:] == ["7", "days", "old"] and "over a week: 2 devices" in done.stderr
    sweeps(store, 1, a=gpu("old"), c=gpu("never", 3), d=gpu("recent", 2))
    assert "Nothing is wrong" in cli("drift", "--store", store.path).stderr
