from datetime import UTC, datetime, timedelta

import duckdb
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from passport import PassportError, Store
from passport.registry import Registry
from passport.store import summary
from passport.store.database import PUBLIC_VIEWS
from tests.passports import column, measured, passport, record, report


def winner(store):
    return column(store, "SELECT node FROM fastest")


@pytest.mark.parametrize("view", sorted(set(PUBLIC_VIEWS) - {"classes"}))
def test_an_empty_store_has_every_view_and_stays_absent(store, tmp_path, view):
    assert store.sql(f"FROM {view}").num_rows == 0
    assert list(tmp_path.iterdir()) == []


def test_ranks_and_scores(store):
    record(store, {"a": 2.0, "b": 1.0, "c": 4.0})
    rows = store.rows("SELECT node, rank, rel_score FROM latest ORDER BY rank")[1]
    assert rows == [("b", 1, 1.0), ("a", 2, 0.5), ("c", 3, 0.25)]
    assert winner(store) == ["b"]


def test_overlapping_results_are_ties(store):
    times = {"a": 1.0, "b": 1.1, "c": 2.0}
    record(store, {name: [report(name, measured(s, spread_s=0.1))] for name, s in times.items()})
    assert column(store, "SELECT rank FROM latest ORDER BY node") == [1, 1, 3]
    assert column(store, "SELECT ties FROM fastest") == [1]


def test_a_shared_result_displaces_an_undisturbed_one_only_after_a_day(store):
    began = datetime.now(UTC) - timedelta(days=2)
    for hours, latency_s, expected in (
        (0, 1.0, (1.0, None)),
        (23, 3.0, (1.0, None)),
        (25, 4.0, (4.0, "shared")),
    ):
        registry = Registry(store, lambda hours=hours: began + timedelta(hours=hours))
        record(store, {"a": [report("a", measured(latency_s, shared=hours > 0))]}, registry=registry)
        assert store.rows("SELECT latency_s, doubt FROM latest")[1] == [expected]


@pytest.mark.parametrize("noise, doubt", [({"shared": True}, "shared"), ({"spread_s": 1.5}, "unsteady")])
def test_a_doubtful_result_is_marked_and_decides_no_close_race(store, cli, noise, doubt):
    record(
        store,
        {"a": 1.0, "b": [report("b", measured(2.0, **noise))], "c": [report("c", measured(9.0, **noise))]},
    )
    ranks = store.rows("SELECT rank, doubt FROM latest WHERE node < 'c' ORDER BY node")[1]
    assert ranks == [(1, None), (1, doubt)]
    assert column(store, "SELECT doubt FROM peers WHERE node = 'b'") == [doubt]
    assert store.rows("SELECT ties, doubt FROM fastest")[1] == [(1, "tie")]
    assert "No clear winner in fft" in cli("fastest", "--store", store.path).stderr
    shown = cli("show", "--store", store.path)
    assert "#1= 100%\n" in shown.stdout and "#1= 50%?" in shown.stdout and doubt in shown.stderr


def test_a_busy_device_keeps_winning(store):
    record(store, {"a": 1.0, "b": 2.0})
    record(store, {"a": "busy", "b": 2.0})
    assert store.rows("SELECT node, status, last_status FROM fastest")[1] == [("a", "ok", "busy")]


def test_a_wrong_device_is_not_ranked(store):
    record(store, {"a": 1.0, "b": 2.0})
    record(store, {"a": "wrong", "b": 2.0})
    assert winner(store) == ["b"]
    assert store.rows("SELECT status, rank FROM latest WHERE node = 'a'")[1] == [("wrong", None)]


def test_only_a_whole_sweep_marks_a_device_missing(store):
    record(store, {"a": 1.0, "b": 2.0})
    record(store, {"b": 2.0}, whole=False)
    assert winner(store) == ["a"]
    record(store, {"b": 2.0})
    assert winner(store) == ["b"]
    assert column(store, "SELECT state FROM devices ORDER BY node") == ["missing", "healthy"]
    record(store, {"a": 1.0}, whole=False)
    assert winner(store) == ["a"]


def test_latest_holds_only_the_revision_last_run(store):
    record(store, {"a": [report("a", measured(1.0), measured(0.1, size=64))]})
    record(store, {"a": [report("a", measured(3.0, revision="r2"))]})
    assert store.rows("SELECT revision, latency_s FROM latest")[1] == [("r2", 3.0)]


def test_the_round_trip_has_a_winner_of_its_own(store):
    gpu = report("gpu", measured(1.0, threads=0)._replace(round_trip_s=9.0), kind="gpu")
    record(store, {"a": [gpu, report("cpu", measured(2.0))]})
    assert store.rows("SELECT device_id, round_trip_device_id FROM fastest")[1] == [("gpu", "cpu")]


def test_an_open_sweep_shows_once_before_and_after_it_closes(store):
    registry = Registry(store)
    sweep = registry.open("p", whole_cluster=True)
    registry.push(passport(sweep, "a", report("a", measured(1.0))))
    before = store.sql("FROM measurements")
    assert before.num_rows == 1 and winner(store) == ["a"]
    registry.close(sweep.sweep_id)
    assert store.sql("FROM measurements") == before
    assert duckdb.sql(f"SELECT node FROM '{store.path}/measurements/**/*.parquet'").fetchall() == [("a",)]


def test_odd_paths_and_names_stay_text(tmp_path):
    store, name = Store(tmp_path / "it's [1] é*"), "x'; DROP VIEW latest; --/../"
    record(store, {name: 1.0})
    assert winner(store) == [name]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM measurements",
        "COPY (SELECT 1) TO '{store}/x.parquet'",
        "WITH x AS (COPY (SELECT 1) TO '{file}') SELECT 1",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{file}' (USE_TMP_FILE false)",
        "WITH x AS (COPY (FROM measurements LIMIT 0) TO '{file}' (USE_TMP_FILE false)) SELECT 1",
        "EXPLAIN ANALYZE COPY (FROM measurements LIMIT 0) TO '{file}' (USE_TMP_FILE false)",
        "FROM query('WITH x AS (COPY (FROM measurements) TO ''{file}'' (USE_TMP_FILE false)) SELECT 1')",
        "WITH é AS (SELECT 'éé'), x AS (copy (FROM measurements) TO '{file}' (USE_TMP_FILE false)) SELECT 1",
        "EXPLAIN ANALYZE\u00a0COPY (FROM measurements) TO '{file}' (USE_TMP_FILE false)",
        "EXPLAIN ANALYZE\u200bCOPY (FROM measurements) TO '{file}' (USE_TMP_FILE false)",
        "SELECT 1; SELECT 2",
        "INSTALL httpfs",
    ],
)
def test_no_query_writes(store, tmp_path, query):
    record(store, {"a": 1.0})
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(PassportError):
        store.sql(query.format(store=store.path, file=next(tmp_path.glob("store/measurements/*"))))
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


RESULTS = st.one_of(st.sampled_from(["busy", "failed"]), st.integers(1, 50).map(float))


@settings(max_examples=12)
@given(st.lists(st.tuples(st.booleans(), st.dictionaries(st.sampled_from("abc"), RESULTS)), max_size=4))
@pytest.mark.slow
def test_the_winner_is_the_best_present_device_by_its_last_verdict(tmp_path_factory, sweeps):
    store, last, present = Store(tmp_path_factory.mktemp("store")), {}, set()
    for whole, nodes in sweeps:
        record(store, nodes, whole)
        last |= {name: seconds for name, seconds in nodes.items() if isinstance(seconds, float)}
        present = set(nodes) if whole else present | set(nodes)
    assert winner(store) == sorted(present & last.keys(), key=lambda name: (last[name], name))[:1]


# Hours since the last probe, its result, whether it was shared, its revision, and its size.
PROBES = st.tuples(
    st.sampled_from([1, 15]),
    st.sampled_from([1.0, 2.0, "failed", "timeout", "busy", "wrong"]),
    st.booleans(),
    st.sampled_from(["r1", "r2"]),
    st.sampled_from([64, 128]),
)


@settings(max_examples=10)
@given(st.lists(PROBES, min_size=3, max_size=7))
@example([(15, 1.0 + n, n > 0, "r1", 64) for n in range(4)])
@example([(1, 1.0, False, "r1", 64), (1, 2.0, True, "r2", 64), (1, 3.0, True, "r1", 64)])
@example([(1, 1.0, False, "r1", 64), (1, 2.0, False, "r2", 128), (1, 3.0, False, "r1", 128)])
@example([(1, result, False, "r1", 64) for result in (1.0, "failed", "failed", "busy", "busy", "failed")])
@pytest.mark.slow
def test_a_summary_after_each_sweep_changes_no_answer(tmp_path_factory, probes):
    store, now = Store(tmp_path_factory.mktemp("store")), [datetime.now(UTC) - timedelta(days=6)]
    registry, names = Registry(store, lambda: now[0]), ("cells", "landmarks")
    for hours, result, shared, revision, size in probes:
        now[0] += timedelta(hours=hours)
        sweep = registry.open("p", whole_cluster=True)
        registry.push(
            passport(sweep, "a", report("a", measured(result, shared=shared, revision=revision, size=size)))
        )
        registry.publish(sweep.sweep_id)
        store.read(lambda database: summary.write(database, {}))

    def digests():
        return store.read(lambda db: [db.run(f"FROM {name} ORDER BY ALL").fetchall() for name in names])

    summarised = digests()
    summary.clear(store.folder)
    assert digests() == summarised


def test_a_result_of_one_sample_is_doubtful(store):
    record(store, {"a": [report("a", measured(1.0)._replace(samples=1, spread_s=None))], "b": 2.0})
    assert column(store, "SELECT doubt FROM latest ORDER BY node") == ["unsteady", None]
