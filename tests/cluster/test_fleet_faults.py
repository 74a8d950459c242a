import os
import signal
import time

import numpy as np
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from threadpoolctl import threadpool_info

import passport
from passport.cluster.fleet import unread_results
from passport.model.errors import TaskLostError
from tests.clusters import Cluster, eventually
from tests.passports import column, vouch_for


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.add("head", cpus=2)
        cluster.connect()
        cluster.store = passport.Store(tmp_path_factory.mktemp("store"))
        vouch_for(cluster.store, "head", cpus=2)
        yield cluster


@pytest.fixture
def fleet(cluster):
    with passport.Fleet(store=cluster.store) as fleet:
        yield fleet


def here():
    return os.environ["PASSPORT_NODE_NAME"]


def only_on(node, until):
    """A policy that holds until that file exists."""

    class OnlyOn:
        def allow(self, work, candidates):
            return [c.device_id for c in candidates if c.node == node.name or until.exists()]

    return OnlyOn()


def die_once(path):
    if not path.exists():
        path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "second try"


def test_a_killed_lane_is_retried_unless_told_not_to(fleet, tmp_path):
    assert fleet.submit(die_once, tmp_path / "a").result(60) == "second try"
    assert isinstance(
        fleet.submit(passport.task(retries=0)(die_once), tmp_path / "b").exception(60), TaskLostError
    )


def test_a_task_that_always_kills_its_lane_fails_alone(fleet):
    def mostly_harmless(x):
        return os._exit(1) if x == 777 else x

    futures = [fleet.submit(mostly_harmless, x) for x in range(1500)]
    assert "lost 4 times" in str(futures.pop(777).exception(120))
    assert [future.result(60) for future in futures] == [x for x in range(1500) if x != 777]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_wide_task_gets_its_cores_among_narrow_ones(fleet):
    def threads():
        time.sleep(0.01)
        return {library["num_threads"] for library in threadpool_info()}

    narrow = [fleet.submit(threads) for _ in range(20)]
    wide = fleet.submit(passport.task(num_cpus=2)(threads))
    narrow += [fleet.submit(threads) for _ in range(20)]
    assert wide.result(60) == {2} and all(future.result(60) == {1} for future in narrow)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
def test_work_and_results_on_a_lost_node_are_redone(cluster, fault, tmp_path):
    worker = cluster.add(fault.name)
    vouch_for(cluster.store, worker.name)

    def stuck():
        (tmp_path / here()).touch()
        time.sleep(600 * (here() != "head"))
        return here()

    with passport.Fleet(store=cluster.store, policy=only_on(worker, until=tmp_path / "lost")) as fleet:
        unfetched = fleet.submit(np.add, fleet.submit(np.ones, 10**6), 1)
        assert unfetched.exception(60) is None and unfetched.placement.node == worker.name
        running, resolutions = fleet.submit(passport.task(timeout=6)(stuck)), []
        running.add_done_callback(resolutions.append)
        eventually((tmp_path / worker.name).exists)
        (tmp_path / "lost").touch()
        worker.signal(fault)
        assert running.result(25) == "head"
        assert fleet.submit(np.sum, unfetched).result(60) == unfetched.result(60).sum() == 2e6
    assert resolutions == [running]
    worker.kill()


@pytest.mark.slow
def test_a_result_that_was_lost_can_be_read_after_the_end(cluster, tmp_path):
    worker = cluster.add("doomed")
    vouch_for(cluster.store, worker.name)

    def make(name, *inputs):
        with (tmp_path / name).open("a") as runs:
            runs.write("x")
        return np.ones(10**6)

    # Ray itself runs these.
    on_ray = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(worker.ray_node_id, True)}
    with passport.Fleet(store=cluster.store, policy=only_on(worker, until=tmp_path / "lost")) as fleet:
        made = {name: fleet.submit(make, name) for name in ("read", "unread", "cached")}
        made["by Ray"] = fleet.submit(ray.remote(**on_ray)(make), "by Ray", fleet.submit(np.ones, 10**6))
        made["once"] = fleet.submit(ray.remote(**on_ray, max_retries=0)(make), "once")
        assert all(f.exception(60) is None and f.placement.node == worker.name for f in made.values())
        (tmp_path / "lost").touch()
        # The copy that this leaves on the head may be evicted at any time.
        fleet.submit(passport.task(device="head")(len), made["cached"]).result(60)
        assert made["read"].result(60).all()
        worker.kill()  # the Fleet has yet to hear of it
    runs = {name: len((tmp_path / name).read_text()) for name in made}
    assert runs == {"read": 1, "unread": 2, "cached": 2, "by Ray": 2, "once": 1}
    assert all(made[name].result(30).sum() == 1e6 for name in made.keys() - {"once"})


@pytest.mark.slow
def test_remakes_neither_hold_up_the_end_nor_cost_a_silent_node_s_results(cluster, tmp_path, monkeypatch):
    worker = cluster.add("silent")
    vouch_for(cluster.store, worker.name)
    policy = only_on(worker, until=tmp_path / "lost")
    fleets = hopeless, cancelled, blocked = [
        passport.Fleet(store=cluster.store, policy=policy, idle_s=0.1) for _ in range(3)
    ]
    once = hopeless.submit(passport.task(retries=0)(np.ones), 10**6)
    results = [once, hopeless.submit(np.abs, once), *(fleet.submit(np.ones, 10**6) for fleet in fleets[1:])]
    assert all(future.exception(60) is None and future.placement.node == worker.name for future in results)
    (tmp_path / "lost").touch()
    on_head = NodeAffinitySchedulingStrategy(cluster.nodes["head"].ray_node_id, False)
    hog = ray.remote(num_cpus=2, scheduling_strategy=on_head)(type("Hog", (), {})).remote()
    ray.get(hog.__ray_ready__.remote(), timeout=60)
    worker.signal(signal.SIGSTOP)
    try:
        for fleet in fleets:
            eventually(lambda f=fleet: all(v.node == "head" or not v.finish_s for v in f.explain(abs, 1)))
        monkeypatch.setattr(unread_results, "PATIENCE_S", 600)
        hopeless.shutdown()
        reader = cancelled.submit(len, results[2])
        cancelled.shutdown(cancel_futures=True)
        monkeypatch.setattr(unread_results, "PATIENCE_S", 1)
        blocked.shutdown()
    finally:
        worker.signal(signal.SIGCONT)
        ray.kill(hog)
    assert reader.cancelled() and [ray.get(future.ref(), timeout=60).sum() for future in results] == [1e6] * 4
    worker.kill()


@pytest.mark.slow
def test_a_node_that_joins_is_probed_and_used(cluster, fleet):
    cluster.add("late")
    eventually(lambda: column(cluster.store, "SELECT 1 FROM latest WHERE node = 'late'"), 120)
    eventually(lambda: "late" in fleet.map(lambda _: time.sleep(0.1) or here(), range(30)), 60)
