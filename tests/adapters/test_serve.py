"""The router on real Serve. The tests share one deployment, which this program and a proxy call."""

import asyncio
import gc
import json
import os
import pickle
import shutil
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import ray

from passport import Store
from passport.cluster.nodes.speeds import Speed, SpeedReader, Speeds, speed_of
from passport.cluster.runtime.remote import Remote
from passport.registry import Registry
from tests.clusters import eventually, free_port

serve = pytest.importorskip("ray.serve")
from ray.serve.config import RequestRouterConfig  # noqa: E402

from passport.adapters.serve import Router  # noqa: E402

EVEN = {"old": 0.02, "new": 0.02}


class Service:
    """`by_node` tells each node what to do: to sleep for so many seconds, or to "raise"."""

    def where(self, by_node):
        node = os.environ["PASSPORT_NODE_NAME"]
        if (behaviour := by_node.get(node, 0)) == "raise":
            raise KeyError(node)
        time.sleep(behaviour)
        return node

    async def __call__(self, request):
        return await asyncio.to_thread(self.where, await request.json())

    async def square(self, x, sleep_s=0):
        await asyncio.sleep(sleep_s)
        return x * x

    def count(self, n):
        yield from range(n)

    async def fan_out(self, n):
        handle = serve.get_app_handle(serve.get_replica_context().app_name)
        return await asyncio.gather(*(handle.square.remote(x, 0.01) for x in range(n)))

    @serve.multiplexed
    async def load(self, model):
        return f"{model} on {os.environ['PASSPORT_NODE_NAME']}"

    async def model(self):
        return await self.load(serve.get_multiplexed_model_id())


def deploy(name, store, replicas=2, route=None, **options):
    router = RequestRouterConfig(request_router_class=Router, request_router_kwargs={"store": store.path})
    deployment = serve.deployment(
        Service,
        num_replicas=replicas,
        max_replicas_per_node=1,
        ray_actor_options={"num_cpus": 0},
        request_router_config=router,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"log_level": "CRITICAL"},
        **options,
    )
    return serve.run(deployment.bind(), name=name, route_prefix=route)


def usable(speeds):
    return sorted(speed_of(each, None)[1] for each in speeds.read("dense_linear").speeds.values())


def readers():
    return [each for each in ray.util.list_named_actors(True) if each["name"].startswith("speeds-")]


@pytest.fixture(scope="module")
def port(unlike):
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": (port := free_port())})
    yield port
    serve.shutdown()
    eventually(lambda: not readers())


@pytest.fixture(scope="module")
def passports(unlike, tmp_path_factory):
    return Store(shutil.copytree(unlike.store, tmp_path_factory.mktemp("serve") / "store"))


@pytest.fixture(scope="module")
def handle(port, passports):
    return deploy("shared", passports, route="/")


def post(port, by_node, route=""):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(
        f"http://127.0.0.1:{port}/{route}", json.dumps(by_node).encode(), timeout=60
    ) as response:
        return response.read().decode()


def one_by_one(handle, by_node, count):
    return Counter(outcome(handle.where.remote(by_node)) for _ in range(count))


def at_once(handle, by_node, count):
    return Counter(map(outcome, [handle.where.remote(by_node) for _ in range(count)]))


def outcome(response):
    try:
        return response.result(timeout_s=60)
    except KeyError:
        return "raised"


def test_a_replica_is_judged_by_the_devices_that_it_may_hold():
    devices = [Speed(None, 9.0, True), Speed(("0",), 1.0, True), Speed(("1",), 2.0, False)]
    assert speed_of(devices, None) == (9.0, False)
    assert speed_of(devices, []) == (9.0, True)
    assert speed_of(devices, [0]) == (1.0, True)
    assert speed_of(devices, ["0", "1"]) == (2.0, False)
    assert speed_of([], None) == (None, True)


@pytest.mark.slow
def test_a_node_that_does_not_describe_itself_is_avoided_until_it_does(swept, monkeypatch):
    speeds = Speeds(swept.path)
    with monkeypatch.context() as patch:
        patch.setattr("passport.cluster.nodes.snapshot._DESCRIBE_S", 0.001)
        assert usable(speeds) == [False, False]
    speeds._snapshot.patience_s = 0
    eventually(lambda: usable(speeds) == [True, True])


@pytest.mark.slow
def test_a_quarantine_is_remembered_while_the_store_is_damaged_or_gone(swept, tmp_path):
    Registry(swept).act("quarantine", "new", "by test")
    speeds = Speeds(swept.path)
    assert usable(speeds) == [False, True]
    speeds._snapshot.version = "older"  # as after any new verdict
    (damaged, *_) = Path(swept.path).glob("passports/*")
    damaged.write_bytes(b"junk")
    eventually(lambda: damaged.name in str(speeds.read("dense_linear").trouble))
    assert usable(speeds) == [False, True]
    shutil.move(swept.path, tmp_path / "elsewhere")
    eventually(lambda: "holds no passports" in speeds.read("dense_linear").trouble)
    assert usable(speeds) == [False, True]


@pytest.mark.slow
def test_an_empty_store_is_read_as_often_as_any(unlike, store, monkeypatch):
    router, waits_s = mock.Mock(_speeds={}), []

    async def sleep(seconds):
        waits_s.append(seconds)
        router.curr_replicas = len(waits_s) < 4

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(Router._read(lambda: router, SpeedReader(store.path, "dense_linear")))
    assert waits_s == [2] * 4


@pytest.mark.slow
def test_results_are_the_handlers_own(handle, port):
    responses = [handle.square.remote(x, 0.01) for x in range(40)]
    assert [response.result(timeout_s=60) for response in responses] == [x * x for x in range(40)]
    assert list(handle.options(stream=True).count.remote(5)) == list(range(5))
    assert handle.fan_out.remote(20).result(timeout_s=60) == [x * x for x in range(20)]
    with pytest.raises(KeyError):
        handle.where.remote({"old": "raise", "new": "raise"}).result()
    with ThreadPoolExecutor(12) as pool:  # the proxy's router and this one compete for the slots
        over_http = pool.map(post, [port] * 30, [EVEN] * 30)
        assert set(at_once(handle, EVEN, 30)) | set(over_http) == {"old", "new"}


@pytest.mark.slow
def test_requests_leave_a_replica_that_turns_slow_and_come_back(handle):
    for slow, fast in (("new", "old"), ("old", "new")):
        by_node = {slow: 0.25, fast: 0}
        eventually(lambda b=by_node, f=fast: one_by_one(handle, b, 15)[f] == 15)


@pytest.mark.slow
def test_a_replica_that_fails_fast_does_not_attract_the_requests(handle):
    by_node = {"old": 0.02, "new": "raise"}
    one_by_one(handle, by_node, 12)
    assert at_once(handle, by_node, 40)["raised"] < 10
    eventually(lambda: at_once(handle, EVEN, 20)["new"] > 5)


@pytest.mark.slow
def test_over_http_too_and_a_redeployed_app_sees_a_quarantine_at_once(port, swept):
    def outcome_of(by_node):
        try:
            return post(port, by_node, "again")
        except urllib.error.HTTPError as error:
            return error.code

    deploy("again", swept, route="/again")
    try:
        with ThreadPoolExecutor(4) as pool:
            assert Counter(pool.map(outcome_of, [{"old": 0.05, "new": "raise"}] * 60))[500] < 20
            before = len(readers())
            serve.delete("again")
            eventually(lambda: len(readers()) < before)
            Registry(swept).act("quarantine", "new", "by test")
            deploy("again", swept, route="/again")
            assert set(pool.map(outcome_of, [EVEN] * 20)) == {"old"}
    finally:
        serve.delete("again")
        eventually(lambda: len(readers()) < 2)


@pytest.mark.slow
def test_a_model_stays_where_it_is_loaded(handle):
    for model in ("a", "b"):
        ask = handle.options(multiplexed_model_id=model).model.remote
        assert ask().result(timeout_s=60).startswith(f"{model} on ")
        time.sleep(0.5)  # for Serve to tell the routers
        assert len({ask().result(timeout_s=60) for _ in range(10)}) == 1


@pytest.mark.slow
def test_a_quarantined_node_gets_nothing_unless_all_are(handle, port, passports):
    registry = Registry(passports)
    assert len(readers()) == 1  # for all routers
    registry.act("quarantine", "new", "by test")
    try:
        eventually(lambda: set(at_once(handle, EVEN, 20)) == {"old"})
        with ThreadPoolExecutor(10) as pool:
            eventually(lambda: set(pool.map(post, [port] * 10, [EVEN] * 10)) == {"old"})
        assert outcome(handle.options(multiplexed_model_id="c").model.remote()) == "c on old"
        registry.act("quarantine", "old", "by test")
        eventually(lambda: set(at_once(handle, EVEN, 20)) == {"old", "new"})
        registry.act("release", "old")
    finally:
        registry.act("release", "new")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["late", "lost"])
def test_a_new_router_heeds_a_quarantine_though_its_first_read_is(trouble, handle, passports, monkeypatch):
    send, troubled = Remote.send, []

    async def after_trouble(*call):
        if trouble == "lost":
            raise ray.exceptions.RayActorError
        await asyncio.sleep(11)
        return await send(*call)

    def send_with_trouble(actor, *call):
        if actor in known or troubled:
            return send(actor, *call)
        troubled.append(actor)
        return after_trouble(actor, *call)

    Registry(passports).act("quarantine", "new", "by test")
    try:
        eventually(lambda: set(at_once(handle, EVEN, 20)) == {"old"})
        known = [each for each in gc.get_objects() if type(each) is Remote]
        monkeypatch.setattr(Remote, "send", send_with_trouble)
        with_new_router = pickle.loads(pickle.dumps(handle))
        assert set(at_once(with_new_router, EVEN, 20)) == {"old"}
        assert troubled
    finally:
        Registry(passports).act("release", "new")


@pytest.mark.slow
def test_with_an_empty_store_and_one_slot_it_survives_cancelling_and_a_dead_node(port, store, doomed, caplog):
    handle = deploy("doomed", store, replicas=3, max_ongoing_requests=1)
    try:
        assert set(at_once(handle, EVEN, 15)) == {"old", "new", "doomed"}
        assert caplog.text.count(f"{store.path} holds no passports") == 1
        endless = [handle.square.remote(0, 600) for _ in range(6)]  # three run, and three wait
        time.sleep(0.3)
        for response in endless:
            response.cancel()
        eventually(lambda: len(at_once(handle, EVEN, 15)) == 3)

        doomed.kill()
        eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
        assert set(at_once(handle, EVEN, 20)) == {"old", "new"}
        assert store.is_empty()
    finally:
        serve.delete("doomed", _blocking=False)
