"""Verdicts on a real cluster, and what follows from them."""

import os
import signal
import threading
import time

import psutil
import pytest
import ray

import passport
from passport.registry import Registry
from tests.clusters import ROOT, eventually
from tests.panels import TINY
from tests.passports import column
from tests.two_nodes.conftest import ROUTING


def node_name(*ignored):
    return os.environ["PASSPORT_NODE_NAME"]


@pytest.mark.slow
def test_a_quarantine_reaches_fleets_options_and_selectors(swept, cli, unlike):
    task = passport.task("dense_linear", size=2048)(lambda: node_name())
    with passport.Fleet() as fleet:
        assert passport.label_selector() == {}
        cli("quarantine", "new", "--reason", "by test", "--address", unlike.address)
        eventually(lambda: "quarantined" in [verdict.reason for verdict in fleet.explain(task)], 15)
        assert {future.result() for future in [fleet.submit(task) for _ in range(20)]} == {"old"}
        for options in (passport.ray_options("dense_linear"), {"label_selector": passport.label_selector()}):
            assert ray.get(ray.remote(node_name).options(**options).remote()) == "old"
        Registry(swept).act("release", "new")
        eventually(lambda: all(verdict.finish_s for verdict in fleet.explain(task)), 15)
    assert passport.label_selector() == {}


def test_a_device_on_which_tasks_turn_slow_becomes_suspect(swept, tmp_path):
    def nap(_):
        time.sleep(0.1 if (tmp_path / "slow").exists() and node_name() == "new" else 0.02)

    with passport.Fleet() as fleet:
        fleet.warm()
        list(fleet.map(nap, range(60)))
        (tmp_path / "slow").touch()
        query = "SELECT node FROM states WHERE action = 'doubt'"
        assert eventually(lambda: list(fleet.map(nap, range(100))) and column(swept, query), 60) == ["new"]


@pytest.mark.slow
def test_stale_probes_only_what_no_longer_stands(swept):
    def probed(panel, **options):
        result = passport.sweep(panel, stale=True, **options)
        return sorted(p.node for p in result.passports if p.reports[0].measurements)

    assert probed(ROUTING) == []
    assert set(column(swept, "SELECT state FROM devices")) == {"healthy"}
    passport.sweep(TINY, nodes="new")
    assert probed(TINY) == ["old"]
    assert probed(TINY, max_age_s=0.001) == ["new", "old"]


@pytest.mark.slow
def test_a_panel_brings_its_own_kernels_and_class(unlike, swept, cli):
    cli("sweep", "--panel", ROOT / "examples/own_kernels.toml", "--node", "new", "--address", unlike.address)
    assert set(column(swept, "SELECT kernel FROM latest WHERE backend = 'user'")) == {
        "numpy",
        "dot_with_ones",
    }
    assert [row["node"] for row in cli.json("fastest", "sorting")] == ["new"]
    assert cli.json("explain", "sorting", "--size", "1e5")[0]["compute_s"] > 0


@pytest.mark.slow
def test_a_sweep_outlives_its_registry(swept):
    def kill():
        eventually(lambda: column(swept, "SELECT 1 FROM sweeps WHERE finished_at IS NULL"))
        for node in psutil.Process().children(recursive=True):
            if "ray::PassportHead" in "".join(node.cmdline()[:1]):
                node.send_signal(signal.SIGKILL)

    killer = threading.Thread(target=kill)
    killer.start()
    result = passport.sweep(TINY)
    killer.join()
    assert sorted(column(swept, "SELECT node FROM passports WHERE sweep_id = ?", result.sweep_id)) == [
        "new",
        "old",
    ]
    assert any("+" in name for name in swept.folder.entries("sweeps"))


def test_a_check_inside_a_task_goes_to_the_heads_store(swept):
    check = ray.remote(label_selector={"name": "new"})(lambda: passport.check(store=swept.path))
    ((device,), _) = ray.get(check.remote())
    assert device.status == "ok" and "check" in column(swept, "SELECT panel FROM sweeps")
    assert swept.rows("SELECT cores, ray_node_id IS NULL FROM devices WHERE node = 'new'")[1] == [(1, False)]


def test_doctor(unlike, swept, cli):
    rows = cli.json("doctor", "--address", unlike.address)
    assert {row["subject"] for row in rows} == {"cluster", "node old", "node new", "store"}
    wrong = os.environ | {"RAY_AUTH_TOKEN": "0" * 64}
    assert "RAY_AUTH_TOKEN" in cli("doctor", "--address", unlike.address, env=wrong, code=3).stdout


@pytest.mark.slow
def test_reading_through_the_cluster(unlike, swept, cli):
    assert len(cli.json("show", "--address", unlike.address)) == 2
    cli("report", "--address", unlike.address)


@pytest.mark.slow
def test_ray_serve_keeps_off_a_quarantined_node(swept):
    serve = pytest.importorskip("ray.serve")
    Registry(swept).act("quarantine", "old", "by test")
    options = {"num_cpus": 0.1, "label_selector": passport.label_selector()}
    replica = type("Replica", (), {"__call__": lambda self: os.environ["PASSPORT_NODE_NAME"]})
    serve.start(proxy_location="Disabled")
    try:
        handle = serve.run(
            serve.deployment(num_replicas=2, ray_actor_options=options)(replica).bind(), route_prefix=None
        )
        assert {handle.remote().result() for _ in range(20)} == {"new"}
    finally:
        serve.shutdown()
