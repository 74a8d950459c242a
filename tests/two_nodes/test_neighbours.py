"""A Fleet that has more work than the cluster has cores must still let others run."""

import threading
import time

import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental.internal_kv import internal_kv_get_gcs_client

import passport
from passport.cluster.runtime import reservations
from tests.clusters import eventually
from tests.panels import TINY
from tests.sweeps import troubles


@pytest.fixture(scope="class")
def flood(fleet):
    futures = [fleet.submit(time.sleep, 0.05) for _ in range(20_000)]
    eventually(lambda: not ray.available_resources().get("CPU"))
    yield
    assert not futures[-1].done()
    for future in futures:
        future.cancel()


@pytest.mark.usefixtures("flood")
class TestUnderAFlood:
    def test_the_backlog_shows_to_the_autoscaler(self):
        eventually(
            lambda: get_cluster_resource_state(internal_kv_get_gcs_client()).pending_gang_resource_requests
        )

    def test_a_plain_task_runs(self):
        assert ray.get(ray.remote(lambda: 1).remote(), timeout=40) == 1

    def test_an_actor_on_a_chosen_node_starts(self):
        actor = ray.remote(num_cpus=1, label_selector={"name": "new"})(type("Guest", (), {})).remote()
        assert ray.get(actor.__ray_ready__.remote(), timeout=40)
        ray.kill(actor)

    def test_a_second_fleet_runs(self, swept):
        with passport.Fleet() as second:
            assert second.submit(abs, -1).result(40) == 1

    @pytest.mark.slow
    def test_a_sweep_measures(self, swept):
        assert troubles(passport.sweep(TINY.model_copy(update={"reserve_s": 30}))) == []


def test_idle_lanes_go_back_and_nested_calls_finish(swept):
    def outer(x):
        return ray.get(ray.remote(lambda x: -x).remote(x))

    with passport.Fleet() as fleet:
        assert list(fleet.map(outer, range(8), timeout=90)) == [-x for x in range(8)]
        eventually(lambda: ray.available_resources().get("CPU") == 2)


def test_a_reservation_is_not_removed_while_ray_grants_it(unlike, monkeypatch):
    node, remove, states = unlike.nodes["new"], ray.util.remove_placement_group, []
    node_id, raylet = node.ray_node_id, next(p for p in node.processes() if p.name() == "raylet")

    def spy(reservation):
        states.append(ray.util.placement_group_table(reservation)["state"])
        remove(reservation)

    eventually(lambda: ray.available_resources().get("CPU") == 2)
    monkeypatch.setattr(ray.util, "remove_placement_group", spy)
    monkeypatch.setitem(reservations._GRANTING_S, "QUEUED", 5)
    raylet.suspend()
    threading.Timer(0.3, raylet.resume).start()
    reservations.release(reservations.reserve({"CPU": 1}, node_id))
    assert states == ["CREATED"]


def test_a_reservation_that_is_slow_in_coming_counts_as_granted(unlike):
    node = unlike.nodes["new"].ray_node_id
    with reservations.reserved({"special": 1}, node, "") as free:
        free.wait = lambda timeout_s: False  # as when Ray is loaded
        assert reservations.is_granted(free, 0.01)
        with reservations.reserved({"special": 1}, node, "") as taken:
            assert not reservations.is_granted(taken, 0.01)
