import csv
import io
import subprocess
import sys
import time

import pytest

from tests.clusters import free_port
from tests.passports import measured, record, report


@pytest.fixture
def filled(store, monkeypatch):
    small = [report("small", measured(0.002), measured(1e-6, size=1024), measured(4.0, "scan"))]
    record(store, {"=a": small, "b": [report("big", measured(0.001), measured(9e-6, size=1024))]})
    monkeypatch.setenv("PASSPORT_STORE", store.path)


def test_fastest(cli, filled):
    assert [(r["kernel_class"], r["node"]) for r in cli.json("fastest")] == [("fft", "b"), ("scan", "=a")]
    assert [r["node"] for r in cli.json("fastest", "FFT", "--size", "2^10")] == ["=a"]
    assert "nearest" in cli("fastest", "fft", "--size", "1000").stderr


def test_show_ranks_with_relative_scores(cli, filled):
    line = next(line for line in cli("show").stdout.splitlines() if "small" in line)
    assert "#2 0.5" in line and "#1 1" in line


def test_csv_holds_no_formula(cli, filled):
    text = cli("sql", "SELECT node FROM devices ORDER BY 1", "--format", "csv").stdout
    assert list(csv.reader(io.StringIO(text))) == [["node"], ["'=a"], ["b"]]


@pytest.mark.parametrize("command", [["fastest"], ["show"], ["sql", "FROM latest"]])
def test_an_empty_store_says_so(cli, command):
    done = cli(*command, "--format", "json")
    assert done.stdout.strip() == "[]" and "is empty" in done.stderr


@pytest.mark.parametrize(
    "command, cause",
    [
        (["sql", "SELEC 1"], "syntax error"),
        (["sql", "FROM fastes"], "no view named fastes"),
        (["fastest", "dense_liner"], "Did you mean 'dense_linear'"),
        (["fastest", "--size", "big"], "not a size"),
        (["show", "c"], "unknown node"),
        (["sweep", "--panel", "quik"], "Did you mean 'quick'"),
        (["sweep", "--class", "ffft"], "Did you mean 'fft'"),
    ],
)
def test_bad_usage_gets_one_line(cli, filled, command, cause):
    (line,) = cli(*command, code=2).stderr.splitlines()
    assert cause in line


def test_an_unreachable_cluster_gets_one_line_promptly(cli):
    start = time.monotonic()
    (line,) = cli("sweep", "--address", f"127.0.0.1:{free_port()}", code=1).stderr.splitlines()
    assert "cannot reach" in line
    assert time.monotonic() - start < 30  # Ray's own patience is minutes


def test_a_closed_pipe_is_no_error(filled):
    script = f"set -o pipefail; {sys.executable} -m passport sql 'FROM range(200000)' --format csv | head -1"
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "range\n", "")


def test_reading_loads_nothing_heavy(filled):
    script = "import sys, passport; passport.Store().rows('FROM fastest'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "duckdb" in loaded and not {"ray", "numba", "cupy"} & set(loaded)


def test_explain(cli, filled):
    rows = cli.json("explain", "fft", "--size", "4Mi")
    assert [(r["node"], r["chosen"], r["basis"]) for r in rows] == [
        ("b", True, "measured"),
        ("=a", False, "measured"),
    ]
    assert rows[0]["finish_s"] == pytest.approx(0.001, rel=0.02) and "later" in rows[1]["reason"]
    assert cli.json("explain", "fft", "--ahead", "99")[0]["queue_s"] > 0.05
    assert "policy" in cli.json("explain", "fft", "--policy", "fastest")[1]["reason"]
    best, other = cli.json("explain", "fft", "--size", "4Mi", "--behind", "10")
    assert best["tail_s"] == pytest.approx(10 * best["compute_s"], rel=0.1) and other["slack_s"] < 0


def test_drift_on_a_mistyped_store_fails(cli):
    assert "Nothing is wrong" not in cli("drift", "--store", "typo", code=2).stderr
