"""`passport.bench` and `passport bench`, on two real nodes."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import ray

import passport
from passport.cluster.nodes.head import head
from tests.clusters import eventually
from tests.passports import column

WORK = """
import os, time
import passport
from helpers import pace

def step(x, scale=1):
    import late
    print("noise")
    time.sleep(pace.seconds())
    return x * scale * late.ONE

if __name__ == "__main__":
    import numpy
    with passport.Fleet() as fleet:
        for each in fleet.explain(step, numpy.ones(8)):
            print(each.device_id, each.compute_s)
"""
PACE = "import os\ndef seconds(): return 0.12 if os.environ['PASSPORT_NODE_NAME'] == 'old' else 0.02\n"


def by_node(table):
    return {row["node"]: row for row in table.to_pylist()}


def all_is_free():
    return ray.available_resources().get("CPU") == 2


def test_the_command_ranks_a_file_with_its_modules_and_a_fleet_starts_from_that(unlike, swept, cli, tmp_path):
    files = {
        "work.py": WORK,
        "helpers/pace.py": PACE,
        "late.py": "ONE = len(open('prices.csv').read(1))",
        "prices.csv": "old,1\nNEW,$8\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"RAY_ADDRESS": unlike.address}
    words = "work.py:step", "np.ones(8)", "scale=2", "--prices", "prices.csv", "--format", "json"
    new, old = json.loads(cli("bench", *words, env=environment).stdout)
    assert [(row["node"], row["rank"], row["status"]) for row in (new, old)] == [
        ("new", 1, "ok"),
        ("old", 2, "ok"),
    ]
    assert 0.02 <= new["latency_s"] < 0.12 <= old["latency_s"]
    assert new["runs_per_dollar"] == pytest.approx(3600 / 8 / new["latency_s"])
    stored = swept.rows("SELECT node, function, arguments, latency_s FROM latest_benches")[1]
    assert stored == [(r["node"], "work.step", "float64[8], scale=2", r["latency_s"]) for r in (new, old)]

    said = subprocess.check_output([sys.executable, "work.py"], env=environment, cwd=tmp_path, text=True)
    expected = {id_: float(seconds) for id_, seconds in map(str.split, said.splitlines())}
    assert expected == pytest.approx({row["device_id"]: row["latency_s"] for row in (new, old)}, rel=0.02)


def on_old(action):
    def work(x):
        time.sleep(0.05)
        return action(x) if os.environ["PASSPORT_NODE_NAME"] == "old" else x

    return work


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        (lambda x: time.sleep(600), "timeout", "a run took over 1 s"),
        (lambda x: 1 / 0, "failed", "ZeroDivisionError"),
    ],
)
def test_a_fault_costs_only_its_row(unlike, swept, action, status, words):
    rows = by_node(passport.bench(on_old(action), np.ones(2**15), timeout=1))
    assert list(rows) == ["new", "old"] and rows["new"]["status"] == "ok"
    assert (rows["old"]["status"], rows["old"]["latency_s"]) == (status, None) and words in rows["old"][
        "reason"
    ]
    eventually(all_is_free)


@pytest.mark.slow
def test_results_that_disagree_are_reported_and_quarantine_nothing(unlike, swept):
    table = passport.bench(on_old(lambda x: x * 1.01), np.ones(2**15))
    assert table["status"].to_pylist() == ["differs"] * 2 and table["rank"].null_count == 2
    assert "up to 0.01 in numbers of up to 1.01" in by_node(table)["old"]["reason"]
    assert column(swept, "SELECT state FROM devices") == ["healthy"] * 2


@pytest.mark.slow
def test_a_slowdown_is_confirmed_at_once_even_with_no_sweep(unlike, store, tmp_path):
    @passport.task(setup=lambda device: float((tmp_path / "seconds").read_text()))
    def nap(seconds):
        time.sleep(seconds)

    for seconds in (0.02, 0.08):
        (tmp_path / "seconds").write_text(str(seconds))
        (row,) = passport.bench(nap, nodes="new", store=store).to_pylist()
    assert row["slowdown"] > 2 and len(store.sql("FROM benches")) == 3
    assert store.rows("SELECT node, kind FROM drift WHERE active")[1] == [("new", "bench")]


def live_timers():
    actors = ray._private.state.actors().values()
    return [a for a in actors if a["ActorClassName"] == "PassportTimer" and a["State"] != "DEAD"]


def test_no_timer_outlives_a_bench_that_did_not_use_it(unlike, store):
    # While the error is kept, its frames hold the actors' handles, so Ray does not end the actors itself.
    with pytest.raises(passport.PassportError, match="nowhere") as kept:
        passport.bench(abs, 1, nodes="nowhere", store=store)
    eventually(lambda: not live_timers(), 10)
    del kept


def test_the_head_writes_and_reads_without_loading_pandas(unlike, store):
    with head(store) as registry:
        registry.ask("warm_up")
        assert registry.ask("read", "sql", ["SELECT ? AS n", [1]]).to_pylist() == [{"n": 1}]
        assert not registry.ask("read", "given_to", [lambda store: "pandas" in sys.modules])
