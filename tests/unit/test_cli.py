import csv
import io
import json
import re
import subprocess
import sys
import time
import tomllib
from datetime import UTC, datetime, timedelta

import pytest
import typer

from passport.cli.drift_table import print_findings, shortened
from passport.cli.main import COMMANDS, app
from passport.model.classes import make_problem
from passport.model.panel import choose_panel
from passport.registry import Registry
from tests.clusters import ROOT, free_port
from tests.passports import measured, record, record_bench, report
from tests.terminal import run as run
from tests.terminal import squeezed


@pytest.fixture
def filled(store, monkeypatch):
    small = [report("small", measured(0.002), measured(1e-6, size=1024), measured(4.0, "scan"))]
    record(store, {"=a": small, "b": [report("big", measured(0.001), measured(9e-6, size=1024))]})
    monkeypatch.setenv("PASSPORT_STORE", store.path)


def test_fastest(cli, filled):
    assert [(r["kernel_class"], r["node"]) for r in cli.json("fastest")] == [("fft", "b"), ("scan", "=a")]
    assert [r["node"] for r in cli.json("fastest", "FFT", "--size", "2^10")] == ["=a"]
    assert "nearest" in cli("fastest", "fft", "--size", "1000").stderr


def test_show_ranks_with_a_legend(run, filled):
    out, err = run("show")
    line = next(line for line in out.splitlines() if "small" in line)
    assert "#2 50%" in line and "#1 100%" in line and '"#2 59%" means' in err


def test_tables_are_for_people_and_sql_is_not(run, filled):
    head, _, fft, _ = squeezed(run("fastest")[0])
    assert head == "class size node model latency throughput age"
    assert re.fullmatch(r"fft 2\^22 b m 1 ms 1 TB/s \d+ s", fft)
    query = "SELECT size, latency_s, is_best, NULL AS node_id FROM fastest WHERE node = 'b'"
    assert squeezed(run("sql", query)[0])[::2] == ["size latency_s is_best node_id", "4194304 0.001 True"]
    assert list(json.loads(run("show", "--format", "json")[0])[0])[-2:] == ["tied", "doubt"]


def test_old_rows_tell_their_age(run, store):
    then = Registry(store, lambda: datetime.now(UTC) - timedelta(days=20, hours=1))
    record(store, {"a": 1.0}, registry=then)
    for command, code in (("fastest", 0), ("show", 0), ("show a --history", 0), ("sweeps", 0), ("drift", 3)):
        out, _ = run(*command.split(), "--store", store.path, code=code)
        assert re.search(r"  20 days|\(20 days ago\)", out), command


def test_an_op_finds_its_class(run, store, monkeypatch):
    gemm = measured(1.0, "dense_linear")
    gemv = gemm._replace(
        cell=gemm.cell._replace(problem=make_problem("dense_linear", "gemv", "float32", 2048))
    )
    monkeypatch.setenv("PASSPORT_STORE", store.path)
    record(store, {"a": [report("a", gemm)], "b": [report("b", gemv)]})

    def winners(*words):
        return [(row["op"], row["node"]) for row in json.loads(run("fastest", *words, "--format", "json")[0])]

    assert winners("GEMM") == winners("gemm", "--size", "512") == [("gemm", "a")]
    assert winners("gemv") == [("gemv", "b")]
    assert "The dense_linear task of size 2048 goes to a." in run("explain", "gemm")[1]
    assert {probe.kernel_class for probe in choose_panel("quick", ["prefix-sum"], None).probes} == {"scan"}


def test_help_is_whole_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "passport", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    text = " ".join(done.stdout.split())
    for job, commands in COMMANDS.items():
        assert f"{job}: {commands[0].__name__} " in text
        assert all(" ".join(each.__doc__.split("\n\n")[0].split()) in text for each in commands)
    assert not {"rich", "duckdb", "numpy", "pydantic", "ray"} & set(done.stderr.split())


def test_version(run):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version")[0] == f"passport {version}\n"


def test_the_reference_has_every_command_and_option():
    text = (ROOT / "docs/reference/commands.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        options = {flag for each in command.params for flag in each.opts if flag.startswith("--")}
        assert [word for word in (name, *options) if not re.search(rf"`{word}[` ]", text)] == [], name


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
        (["explain", "fft", "--shape", "2x3x4"], "only a matrix product has a shape"),
        (["explain", "gemm", "--shape", "2x3x4", "--size", "8"], "not both"),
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


def test_profiles_are_read_without_loading_pandas(filled):
    script = """
import sys, passport
from passport.cost import profiles_of
profiles = profiles_of(*passport.Store().profile_tables()).values()
print({profile.latency("fft", "float32", 2**20).basis for profile in profiles})
print("pandas" in sys.modules)
"""
    bases, is_loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (bases, is_loaded) == ("{'fitted'}", "False")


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


def test_a_store_of_benches_is_not_empty(run, store):
    record_bench(store, {"a": 1.0})
    out, err = run("sql", "FROM benches", "--store", store.path)
    assert "work.step" in out and err == "" and store.is_empty()
    assert "has no sweep yet" in run("fastest", "--store", store.path)[1]


def test_drift_sums_up_what_many_devices_share(capsys):
    common = {"node": "a", "kernel_class": "fft", "since": None, "ratio": 2.0, "cause": None, "active": True}
    kinds = [*["slowdown"] * 40, "peer"]
    print_findings(*shortened([common | {"device_id": f"g{i}", "kind": k} for i, k in enumerate(kinds)]))
    summary, *table = squeezed(capsys.readouterr().out)
    assert summary.startswith("slowdown: 40 devices on 1 node (g0, g1, g2 and 37 more), in fft, typically 2×")
    assert [line.split()[1] for line in table if "2× slower" in line] == [*["slowdown"] * 16, "peer"]


def test_drift_on_a_mistyped_store_fails(cli):
    assert "Nothing is wrong" not in cli("drift", "--store", "typo", code=2).stderr
