import itertools
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import passport
from passport.cost import Curve, Estimator, MatmulModel, Profile, Work
from passport.placement.simulation import device
from passport.report.metrics import Snapshot
from passport.store.oracle import Entry, Oracle
from tests.passports import column, measured, record, report

TILES = {"small": (4, 4, 2e-9), "large": (16, 16, 1e-9), "column": (32, 1, 1e-10)}


def timings(restream_s=0.0, count=70):
    draw, rows = random.Random(0), []
    for m, k, n in ([draw.randint(1, 300) for _ in "mkn"] for _ in range(count)):
        for name, (mr, nr, each_s) in TILES.items():
            down, across = -(-m // mr), -(-n // nr)
            seconds = (
                down * across * (mr * nr * k * each_s + 5e-8)
                + 1e-6
                + restream_s * down * mr * k * (across - 1)
            )
            rows.append({"kernel": name, "mr": mr, "nr": nr, "m": m, "k": k, "n": n, "seconds": seconds})
    return pa.Table.from_pylist(rows)


@pytest.mark.parametrize("count", [5, 70])
def test_the_matmul_model_recovers_a_known_cost(count):
    model = MatmulModel.fit(timings(count=count))
    assert model.predict("large", 17, 1000, 33) == pytest.approx(6 * (256e3 * 1e-9 + 5e-8) + 1e-6, rel=1e-3)
    assert [model.preferred(*shape) for shape in ((4, 99, 4), (64, 99, 64), (64, 99, 1))] == [
        "small",
        "large",
        "column",
    ]


def test_the_default_kernel_answers_what_the_model_cannot():
    model = MatmulModel.fit(timings(), default_kernel="plain")
    assert model.preferred(None, 9, 9) == model.preferred(9, 9, 9, suitable=["column", "other"]) == "plain"
    assert model.preferred(64, 99, 64, suitable=lambda name: name != "large") == "small"
    assert MatmulModel.fit(timings()).preferred(9, None, 9) == "large"
    with pytest.raises(passport.PassportError, match="unknown kernel"):
        model.predict("plain", 1, 1, 1)
    with pytest.raises(passport.PassportError, match="lack these columns"):
        MatmulModel.fit(timings().drop_columns("nr"))


def test_restreaming_costs_nothing_without_cold_runs():
    assert MatmulModel.fit(timings()).restream_s == 0
    assert MatmulModel.fit(timings(), cold=timings(3e-9)).restream_s == pytest.approx(3e-9, rel=1e-3)


@given(
    st.dictionaries(st.integers(1, 10**8), st.floats(1e-7, 10), min_size=1, max_size=6), st.integers(1, 10**9)
)
def test_a_curve_passes_through_its_points_and_stays_positive(points, size):
    curve = Curve(points)
    assert [curve(n) for n in points] == pytest.approx(list(points.values())) and curve(size) > 0


@pytest.fixture
def filled(store):
    def gpu(name, *cells, **facts):
        return [report(name, *cells, kind="gpu", **{"driver_version": "1"} | facts)]

    rough = measured(0.9, kernel="rough", error=0.01, threads=0)
    exact = measured(5.0, kernel="exact", threads=0)
    a = gpu("a", measured(1.0, error=1e-6, threads=0), measured(0.01, size=2**12, threads=0), rough, exact)
    busy = measured("busy", threads=0)
    record(
        store,
        {
            "a": a,
            "b": gpu("b", measured(2.0, threads=0, error=1e-6)),
            "c": gpu("c", busy),
            "d": gpu("d", busy, driver_version="2"),
        },
    )
    return store


def test_the_oracle_is_exact(filled):
    oracle, key = filled.oracle(), ("fft", "float32", 2**22 + 5, "cpu")
    assert oracle.lookup(*key, "k", "r1")[6:12:5] == ("a", 1.0)
    assert oracle.lookup(*key, "k", "r1", device_id="b").latency_s == 2.0
    assert oracle.lookup(*key, "k", "r2") is oracle.lookup(*key, "rough", "r1", device_id="b") is None
    assert oracle.lookup("fft", "float32", 2**21, "cpu", "k", "r1") is None
    assert oracle.lookup(*key, "k", "r1", device_id="c").estimated
    assert oracle.lookup(*key, "k", "r1", device_id="d") is None
    winners = [oracle.winners(name)[-1].kernel for name in ("fastest", "most accurate", "balanced")]
    assert winners == ["rough", "exact", "k"]


def test_the_oracle_does_not_depend_on_order():
    entries = [
        Entry("fft", "float32", 8, None, None, None, d, "cpu", "k", "r", 1, s, 0, 0)
        for d, s in zip("abc", (2, 1, 1), strict=True)
    ]
    devices = [{"device_id": d, "usable": True} for d in "abc"]
    answers = {
        Oracle(order, devices).lookup("fft", "float32", 8, "cpu", "k", "r")
        for order in itertools.permutations(entries)
    }
    assert answers == {entries[1]._replace(doubt="tie")}


def test_estimates_say_what_they_rest_on(filled):
    def bases(*problem):
        return {id_: found.basis for id_, found in passport.estimate(*problem, store=filled).items()}

    assert bases("fft", "2^22") == {"a": "measured", "b": "measured", "c": "borrowed", "d": "roofline"}
    assert (bases("fft", 5000)["a"], bases("scan", 5000)["a"]) == ("fitted", "roofline")


@pytest.mark.parametrize(
    ("a", "b", "doubt", "basis"),
    [
        (measured(1.0), measured(2.0), None, "measured"),
        (measured(1.0, shared=True), measured(2.0), "shared", "doubtful"),
        (measured(1.0, spread_s=0.3), measured(2.0), "unsteady", "doubtful"),
        (measured(1.0, spread_s=0.1), measured(1.1, spread_s=0.1), "tie", "measured"),
        (measured(1.0), measured(2.0, shared=True), "tie", "measured"),
    ],
)
def test_doubt_is_marked_in_every_answer(store, a, b, doubt, basis):
    record(store, {"a": [report("a", a)], "b": [report("b", b)]})
    (winner,) = store.oracle().winners()
    assert [winner.doubt] == column(store, "SELECT doubt FROM fastest") == [doubt]
    assert store.oracle().lookup("fft", "float32", 2**22, "cpu", "k", "r1") == winner
    assert passport.estimate("fft", 2**22, store=store)["a"].basis == basis
    assert passport.estimate("fft", 5000, store=store)["a"].basis == basis.replace("measured", "fitted")
    marked = b'passport_doubtful{device_id="a"' in Snapshot.of(store).text()
    assert marked == (basis == "doubtful")


@pytest.mark.slow
def test_tiled_kernels_are_right_with_every_epilogue():
    from passport.kernels.cpu.tiled import TILES, matmul

    a, b, bias = (np.random.default_rng(0).normal(size=shape) for shape in ((67, 19), (19, 35), 35))
    for name in TILES:
        np.testing.assert_allclose(matmul(a, b, name), a @ b, atol=1e-12)
        np.testing.assert_allclose(
            matmul(a, b, name, bias=bias, relu=True), np.maximum(a @ b + bias, 0), atol=1e-12
        )


@pytest.mark.slow
def test_measured_tiles_feed_the_model_and_explain(store, cli):
    from passport.kernels import host
    from passport.kernels.probe import Prober
    from tests.panels import panel

    shapes = [[9, 40, 9], [100, 100, 100], [200, 30, 60], [300, 300, 1], [64, 64, 1], [30, 200, 1]]
    tiled = panel({"class": "dense_linear", "shapes": shapes, "families": ["tiled"]})
    probed = Prober(host.describe_cpu("n"), tiled, 100).run()
    assert probed.status == "ok"
    record(store, {"n": [probed]})
    chosen = passport.matmul_model("n", store=store).preferred(96, 96, 96)
    (row,) = cli.json("explain", "dense-linear", "--shape", "96x96x96", "--store", store.path)
    assert row["tiled_kernel"] == chosen != "tiled_64x1" and row["tiled_s"] > 0


def test_an_estimate_is_doubtful_whichever_result_it_rests_on(store):
    def basis(kernel_class, size, threads=1):
        return passport.estimate(kernel_class, size, threads=threads, store=store)["a"].basis

    fft = [measured(0.9, size=2**10, shared=True), measured(1.0), measured(4.0, size=2**24)]
    scans = [measured(1 / n, kernel_class="scan", size=2**22, threads=n, shared=n == 2) for n in (1, 2, 4)]
    gemm = measured(1.0, kernel_class="dense_linear", size=2048, shared=True)
    record(store, {"a": [report("a", *fft, *scans, gemm, cores=4)]})
    assert (basis("fft", 2**23), basis("fft", 2**26)) == ("fitted", "doubtful")  # by way of the overhead
    assert [basis("scan", 2**22, n) for n in (1, 2, 4)] == ["measured", "doubtful", "measured"]
    assert basis("all_pairs", 4096) == "doubtful"


def test_only_a_rival_s_best_result_can_tie(store):
    rival = report("b", measured(2.0), measured(3.0, kernel="z", shared=True))
    record(store, {"a": [report("a", measured(1.0))], "b": [rival]})
    assert [e.doubt for e in store.oracle().winners()] == column(store, "SELECT doubt FROM fastest") == [None]


def test_a_body_that_is_slow_on_a_core_is_not_thought_to_slow_a_gpus_launch():
    estimator, work = Estimator(), Work("f", "", "all_pairs", size=1, devices=("cpu", "gpu"))
    estimator.set_profile(0, device("core", {"all_pairs": 1e-3}))
    estimator.set_profile(1, device("card", {"all_pairs": 1e-5}, device_kind="gpu"))
    estimator.observe(work, 0, 0.1, 1, False, 0)
    assert estimator.estimate(work).compute_s == pytest.approx([0.1, 1.15e-3], rel=0.01)
    estimator.observe(work, 1, 0.02, 1, False, 0)
    assert estimator.estimate(work).compute_s == pytest.approx([0.1, 0.02], rel=0.01)


def test_what_corrected_a_guess_is_neither_saved_nor_applied_to_a_passport():
    estimator, work = Estimator(), Work("f", "", "all_pairs", size=1)
    measured = device("core", {"all_pairs": 1e-2})
    estimator.set_profile(0, Profile("core", device_model=measured.device_model, state="unmeasured"))
    estimator.observe(work, 0, 0.01, 1, False, 0)
    assert estimator.estimate(work).compute_s == pytest.approx([0.01]) and estimator.unsaved() == []
    estimator.set_profile(0, measured)
    assert estimator.estimate(work).compute_s == pytest.approx([0.01], rel=0.01)
