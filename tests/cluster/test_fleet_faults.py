import os
import signal
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import passport
from passport.model.errors import TaskLostError
from tests.clusters import Cluster, eventually
from tests.panels import TINY
from tests.passports import column


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.add("head", cpus=2)
        cluster.connect()
        cluster.store = passport.Store(tmp_path_factory.mktemp("store"))
        passport.sweep(TINY, store=cluster.store)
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
    assert "lost 4 time(s)" in str(futures.pop(777).exception(120))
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
    passport.sweep(TINY, nodes=worker.name, store=cluster.store)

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
    passport.sweep(TINY, nodes=worker.name, store=cluster.store)

    def make(name):
        with (tmp_path / name).open("a") as runs:
            runs.write("x")
        return np.ones(10**6)

    with passport.Fleet(store=cluster.store, policy=only_on(worker, until=tmp_path / "lost")) as fleet:
        unread, read = fleet.submit(make, "unread"), fleet.submit(make, "read")
        assert read.result(60).all() and unread.exception(60) is None and unread.placement.node == worker.name
        (tmp_path / "lost").touch()
        worker.kill()
        eventually(lambda: all(v.node == "head" or v.finish_s is None for v in fleet.explain(abs, 1)))
    assert unread.result(30).sum() == 1e6 and (tmp_path / "read").read_text() == "x"


@pytest.mark.slow
def test_a_node_that_joins_is_probed_and_used(cluster, fleet):
    cluster.add("late")
    eventually(lambda: column(cluster.store, "SELECT 1 FROM latest WHERE node = 'late'"), 120)
    eventually(lambda: "late" in fleet.map(lambda _: time.sleep(0.1) or here(), range(30)), 60)
