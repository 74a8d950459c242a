"""Real Ray Train on real nodes. Starting Train takes seconds, so each run checks several things."""

import io
import os
import pickle
import threading
import time

import numpy as np
import pytest
import ray
from ray import cloudpickle, train
from ray.train import collective, health
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

import passport
from passport.adapters import train as adapter
from passport.cluster.fleet import ray_options
from passport.cluster.probing import check, node_checks
from passport.model.errors import PlacementError, StoreError, UsageError
from passport.model.nodes import Node
from passport.model.records import Device
from passport.registry import Registry
from tests.clusters import eventually
from tests.panels import TINY
from tests.passports import column, measured, record, report, vouch_for

CHECKED = "SELECT node FROM passports JOIN sweeps USING (sweep_id) WHERE panel = 'check' ORDER BY node"


@pytest.fixture
def fit(unlike, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
    monkeypatch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # one process fewer to start

    def run(loop, selector=None, health_config=None, workers=1, max_failures=0):
        scaling = train.ScalingConfig(
            num_workers=workers, resources_per_worker={"CPU": 1 / workers}, label_selector=selector
        )
        config = train.RunConfig(
            storage_path=str(tmp_path / "runs"),
            health_config=health_config,
            failure_config=train.FailureConfig(max_failures=max_failures),
        )
        return DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit().return_value

    return run


def only(unlike, *names):
    return {"ray.io/node-id": f"in({','.join(sorted(unlike.nodes[name].ray_node_id for name in names))})"}


@pytest.fixture
def ranked(unlike, store, monkeypatch):
    """Made-up times for the real devices, so that no ranking depends on the machine's load."""
    rows = passport.Store(unlike.store).rows("SELECT node, device_id, device_model FROM devices")[1]
    times_s = {"old": (5.0, 1.0), "new": (1.0, 5.0)}
    cells = {node: map(measured, own, ("dense_linear", "fft")) for node, own in times_s.items()}
    record(store, {node: [report(id_, *cells[node], model=model)] for node, id_, model in rows})
    monkeypatch.setenv("PASSPORT_STORE", store.path)
    return store


def test_the_selector_follows_the_class_and_the_quarantine(unlike, ranked):
    assert passport.label_selector("dense_linear", nodes=1) == only(unlike, "new")
    assert passport.label_selector("fft", nodes=np.int64(1), device="CPU") == only(unlike, "old")
    assert passport.label_selector("fft", nodes=2) == only(unlike, "old", "new")
    with pytest.raises(PlacementError, match="new: it has no GPU"):
        passport.label_selector("fft", nodes=1, device="gpu")
    Registry(ranked).act("quarantine", "new", "by test")
    assert passport.label_selector("dense_linear", nodes=1) == only(unlike, "old")
    assert passport.label_selector() == {"ray.io/node-id": f"!in({unlike.nodes['new'].ray_node_id})"}
    with pytest.raises(PlacementError, match=r"nodes=2, but 1 of the 2 .*new/cpu-\w+ is quarantined"):
        passport.label_selector("dense_linear", nodes=2)


@pytest.mark.slow
def test_the_selector_sweeps_a_store_that_lacks_the_class(unlike, store, monkeypatch):
    def sweep_briefly(registry, nodes):
        passport.sweep(TINY, nodes=[node.name for node in nodes], store=store)

    monkeypatch.setattr(ray_options, "probe_nodes", sweep_briefly)
    vouch_for(store, "new", kernel_class="reduction")  # as a check leaves it
    assert passport.label_selector("dense_linear", nodes=2, store=store) == only(unlike, "old", "new")
    assert column(store, "SELECT node FROM passports ORDER BY node") == ["new", "new", "old"]


@pytest.mark.slow
def test_checked_training_on_the_best_node_gives_the_stock_result(ranked, fit, tmp_path, monkeypatch):
    def descend():  # local, or each worker would import this module
        weights = np.ones(4)
        for step in range(5):
            weights -= 0.1 * collective.broadcast_from_rank_zero(weights * step)
        return weights.tolist(), os.environ["PASSPORT_NODE_NAME"]

    expected, _ = fit(descend, workers=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PASSPORT_STORE", "store")
    selector = passport.label_selector("dense_linear", nodes=1)
    assert fit(descend, selector, adapter.health_config(), workers=2) == (expected, "new")
    # Two workers, one probe, and none to confirm a suspicion.
    assert column(ranked, CHECKED) == ["new"]
    assert column(ranked, "SELECT state FROM devices") == ["healthy"] * 2


@pytest.mark.slow
def test_a_quarantined_device_ends_a_run_that_would_retry_for_ever(swept, fit, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "_MOST_REFUSALS", 1)
    Registry(swept).act("quarantine", "new", "fan failure")
    with pytest.raises(train.TrainingFailedError, match=r"new/cpu-\w+ on new \(quarantined\): fan failure"):
        fit(lambda: (tmp_path / "began").touch(), {"name": "new"}, adapter.health_config(), max_failures=-1)
    assert not (tmp_path / "began").exists()


@pytest.mark.slow
def test_after_a_node_dies_the_next_one_is_checked_and_errors_reach_the_caller(unlike, doomed, store, fit):
    began = f"{store.path}-began"

    def loop():
        if (node := os.environ["PASSPORT_NODE_NAME"]) == "doomed":
            os.mkdir(began)
            time.sleep(200)
        raise ArithmeticError(f"diverged on {node}")

    def kill():
        try:
            eventually(lambda: os.path.exists(began), 120)
        finally:
            doomed.kill()
            ray.util.remove_placement_group(taken)

    # Until the first attempt trains, it can only be on the doomed node.
    taken = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"name": "new"}])
    assert taken.wait(30)
    killer = threading.Thread(target=kill)
    killer.start()
    with pytest.raises(train.WorkerGroupError, match="diverged on new"):
        fit(loop, {"name": "!old"}, adapter.health_config(store=store), max_failures=1)
    killer.join()
    assert column(store, CHECKED) == ["doomed", "new"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"kernel_class": "fft", "nodes": n}, "whole number") for n in (None, 0, -1, 1.5, "2", True)),
        ({"nodes": 2}, "needs a class"),
        ({"device": "gpu"}, "needs a class"),
        ({"kernel_class": "ftt", "nodes": 1}, "Did you mean 'fft'"),
        ({"kernel_class": "fft", "nodes": 1, "device": "tpu"}, "Known: cpu, gpu"),
        ({"kernel_class": "fft", "nodes": 1, "dtype": "int3"}, "unknown dtype"),
        ({"kernel_class": "fft", "nodes": 1, "size": 0}, "not a size"),
    ],
)
def test_bad_arguments_of_the_selector(arguments, message):
    with pytest.raises(UsageError, match=message):
        passport.label_selector(**arguments)


@pytest.fixture
def attempt(monkeypatch):
    """An attempt's decision, with a stand-in for the probes. `found` is (state, status), or an error."""

    def run(config, found, workers=({"node:a": 1},)):
        def check_nodes(held, store):
            run.held = held
            if isinstance(found, Exception):
                raise found
            device = check.DeviceCheck("GPU-7", "m", found[1], found[0], True, found == HEALTHY, "so it is")
            return {"box": check.CheckResult([device], list(found[2:]))}

        monkeypatch.setattr(adapter, "check_nodes", check_nodes)
        monkeypatch.setattr(adapter, "head_node", lambda: {"NodeManagerHostname": "head"})
        results = [
            health.ProbeResult(w) if isinstance(w, dict) else health.ProbeResult(error=w) for w in workers
        ]
        (evaluator,) = config.preflight_checks[0].evaluator_creator()
        return evaluator.evaluate(health.HealthState({"passport": dict(enumerate(results))}))

    return run


HEALTHY = ("healthy", "ok")


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        (("degraded", "ok"), "GPU-7 on box (degraded): so it is"),
        (("failing", "timeout"), "GPU-7"),
        (("suspect", "wrong"), "GPU-7"),
        (("healthy", "failed"), "GPU-7"),
        ((*HEALTHY, "GPU 3 is gone"), "box: GPU 3 is gone"),
        (StoreError("the disk is full"), "the disk is full"),
    ],
)
def test_what_stops_training(attempt, found, reason):
    decision = attempt(adapter.health_config(), found)
    assert isinstance(decision, health.Reattempt) and reason in decision.reason


@pytest.mark.parametrize(
    "found", [("slowed", "ok"), ("suspect", "ok"), ("unmeasured", "not_probed"), ("healthy", "busy")]
)
def test_what_only_warns(attempt, found, caplog):
    assert attempt(adapter.health_config(), found) == health.Noop()
    assert "GPU-7" in caplog.text


def test_degraded_devices_can_be_allowed(attempt):
    assert attempt(adapter.health_config(degraded=False), ("degraded", "ok")) == health.Noop()


def test_only_failed_checks_in_a_row_end_the_run(attempt):
    config, bad = adapter.health_config(), ("quarantined", "ok")
    for found in (bad, HEALTHY, bad, bad):
        attempt(config, found)
    with pytest.raises(passport.PassportError, match="GPU-7"):
        attempt(config, HEALTHY)


def test_workers_can_load_the_config_without_this_package(attempt, store):
    class Bare(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("passport")
            return super().find_class(module, name)

    config = adapter.health_config(store=store)
    attempt(config, ("quarantined", "ok"))
    (loaded,) = Bare(io.BytesIO(cloudpickle.dumps(config))).load().preflight_checks
    assert [probe.name for probe in loaded.probe_creator()] == ["passport"]


def test_workers_are_grouped_by_node(attempt):
    workers = [{"node:a": 1, "gpu:0": 1}, {"node:b": 1}, {"node:a": 1, "gpu:2": 1}, {"node:a": 1, "gpu:2": 1}]
    attempt(adapter.health_config(), HEALTHY, workers)
    assert attempt.held == {"a": {"0", "2"}, "b": set()}
    assert "worker 1 " in attempt(adapter.health_config(), HEALTHY, [workers[0], TimeoutError()]).reason


def test_only_the_workers_gpus_are_probed():
    devices = [
        Device(device_id=id_, device_kind=id_[:3], device_model="m") for id_ in ("cpu", "gpu4", "gpu5")
    ]
    node = Node(
        name="n", ray_node_id="a", devices=devices, gpu_tokens={"4": 1, " 5": 2}, faults=["it fell off"]
    )
    assert node_checks._held_on(node, {"5", "6"}) == (
        devices[::2],
        ["GPU 6 cannot be described: it fell off"],
    )
