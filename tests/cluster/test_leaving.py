"""What a Fleet or a sweep leaves behind, and nodes that leave."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import ray

import passport
from passport.cluster.runtime.ray_internals import resource_state
from passport.model.errors import ClusterError
from tests.clusters import RAY, Cluster, eventually
from tests.passports import vouch_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.add("head")
        cluster.connect()
        cluster.store = passport.Store(tmp_path_factory.mktemp("store"))
        vouch_for(cluster.store, "head")
        yield cluster


@pytest.fixture
def worker(cluster):
    node = cluster.add("worker")
    node_id = node.ray_node_id
    vouch_for(cluster.store, "worker")
    yield node
    if node.process.poll() is None:
        node.process.terminate()  # Ray learns of it sooner than of a kill
        node.process.wait(60)
    del cluster.nodes["worker"]
    eventually(lambda: not any(n["Alive"] for n in ray.nodes() if n["NodeID"] == node_id), 60)


class Prefer:
    """The worker for as long as the test says so."""

    wanted = True

    def allow(self, work, candidates):
        return [c.device_id for c in candidates if c.node == "worker" or not self.wanted]


def here(_=None):
    time.sleep(0.02)
    return os.environ["PASSPORT_NODE_NAME"]


def own_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("passport")]


def test_an_idle_fleet_lets_a_node_idle_and_a_draining_one_loses_nothing(cluster, worker):
    def idle_ms():
        return next(n.idle_duration_ms for n in resource_state().node_states if n.node_id.hex() == node_id)

    node_id = worker.ray_node_id
    with passport.Fleet(store=cluster.store, idle_s=0.1) as fleet:
        assert fleet.submit(passport.task(device="worker")(here)).result(60) == "worker"
        eventually(lambda: idle_ms() > 1000, 40)
        hasty = passport.Fleet(store=cluster.store, idle_s=0.1)
        early = hasty.submit(passport.task(device="worker", retries=0)(np.ones), 10**6)
        assert early.exception(60) is None
        hasty._dispatcher.parts.membership._read_state = lambda: None  # it ends before its next look
        once = fleet.submit(passport.task(device="worker", retries=0)(np.ones), 10**6)
        running = fleet.submit(
            passport.task(device="worker", retries=0)(lambda: time.sleep(6) or bytes(10**6))
        )
        eventually(lambda: once.done() and running.running(), 60)
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        command = [*RAY, "drain-node", f"--address={cluster.address}", f"--node-id={node_id}", *reason]
        subprocess.run([*command, "--deadline-remaining-seconds=300"], check=True)
        hasty.shutdown()
        eventually(lambda: "its node is draining" in [verdict.reason for verdict in fleet.explain(here)])
        assert set(fleet.map(here, range(40))) == {"head"}
    worker.kill()
    assert (once.result(30).sum(), len(running.result(30))) == (10**6, 10**6)
    assert early.result(30).all()
    assert own_threads() == []


def test_a_long_chain_and_a_result_that_the_caller_changed_outlive_their_node(cluster, worker):
    policy = Prefer()
    with passport.Fleet(store=cluster.store, policy=policy) as fleet:
        listed, last = fleet.submit(list, range(10**5)), np.zeros(20_000)
        for _ in range(150):
            last = fleet.submit(np.add, last, 1)
        listed.result(60).clear()
        assert last.exception(60) is None and last.placement.node == listed.placement.node == "worker"
        policy.wanted = False
        worker.kill()
        assert fleet.submit(len, listed).result(90) == 10**5
        assert (last.result(90) == 150).all()


def test_an_interrupted_sweep_frees_its_cores(cluster):
    def interrupt(node, share, doing):
        if not ray.available_resources().get("CPU"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        passport.sweep("standard", store=cluster.store, progress=interrupt)
    eventually(lambda: ray.available_resources().get("CPU"), 15)


def test_no_thread_outlives_a_fleet_that_is_probing(cluster, worker, store):
    vouch_for(store, "head")
    script = f"""
import passport, ray, threading, time
for closed in (True, False):
    fleet = passport.Fleet(address="{cluster.address}", store="{store.path}")
    while "passport-probe" not in [thread.name for thread in threading.enumerate()]:
        time.sleep(0.05)
    if closed:
        fleet.shutdown()
    ray.shutdown()
    print([t.name for t in threading.enumerate() if t.name.startswith("passport")], ray.is_initialized())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert [line for line in output.splitlines() if line.startswith("[]")] == ["[] False"] * 2, output


def test_closing_with_a_frozen_head_is_an_error(cluster):
    fleet = passport.Fleet(store=cluster.store)
    assert fleet.submit(abs, -1).result(60) == 1
    cluster.nodes["head"].signal(signal.SIGSTOP)
    try:
        with pytest.raises(ClusterError, match="does not answer"):
            fleet.shutdown()
    finally:
        cluster.nodes["head"].signal(signal.SIGCONT)
    eventually(lambda: not own_threads(), 60)
