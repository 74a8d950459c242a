import os
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import ray

import passport
from passport.kernels import gpus
from passport.model.classes import BUILT_IN_CLASSES
from tests.clusters import ROOT, Cluster, eventually
from tests.panels import TINY
from tests.passports import column

pytestmark = pytest.mark.gpu
BOTH = ("cpu", "gpu")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = passport.Store(tmp_path_factory.mktemp("store"))
    with Cluster() as cluster:
        cluster.add("box", "--object-store-memory=4000000000", cpus=4, gpus=1)
        cluster.connect()
        assert passport.sweep("quick", store=store).troubles == ()
        yield store


@pytest.fixture(scope="class")
def fleet(store):
    with passport.Fleet(store=store, idle_s=300) as fleet:
        fleet.warm()
        yield fleet


def on_gpu(function, **settings):
    return passport.task(devices="gpu", **settings)(function)


def test_all_classes_are_verified_on_both_devices(store):
    rows = store.rows("SELECT DISTINCT kernel_class, device_kind FROM latest WHERE status = 'ok'")[1]
    assert set(rows) == {(name, kind) for name in BUILT_IN_CLASSES for kind in BOTH}
    (gpu,) = store.records("FROM passports WHERE device_kind = 'gpu'")
    assert gpu["driver_version"] and gpu["temperature_c"] and gpu["versions"]["cupy"]


def test_side_lanes_are_no_outsiders_and_give_their_memory_back(store, caplog):
    def mostly_on_the_host(rows):
        import cupy

        time.sleep(len(rows) / 2000)
        for _ in rows:
            cupy.empty(2**26, "float32").fill(1)
        return [(int(row), os.getpid()) for row in (2 * cupy.asarray(rows)).get()]

    def processes():
        rows, pids = zip(*fleet.map_batches(task, range(8000)), strict=True)
        assert rows == tuple(range(0, 16_000, 2))
        return set(pids)

    task = on_gpu(mostly_on_the_host, arrays="numpy")
    with passport.Fleet(store=store) as fleet:
        eventually(lambda: len(processes()) > 1, 60)
        (gpu,) = column(store, "SELECT device_id FROM devices WHERE device_kind = 'gpu'")
        assert len(fleet.submit(on_gpu(gpus.processes), gpu).result(60)) == 1
    assert "gets no work" not in caplog.text


def test_the_example_of_own_kernels_runs_on_both_devices(store, cli):
    # In a process of its own, since a plugin stays loaded.
    address = ray.get_runtime_context().gcs_address
    cli("sweep", "--panel", ROOT / "examples/own_kernels.toml", "--store", store.path, "--address", address)
    query = "SELECT DISTINCT device_kind FROM latest WHERE kernel_class = 'sorting' AND status = 'ok'"
    assert set(column(store, query)) == set(BOTH)


class TestLanes:
    def test_tiny_goes_to_the_cpu_and_large_to_the_gpu(self, fleet):
        @passport.task("fft", devices=BOTH)
        def spectrum(x):
            return np.abs(np.fft.fft(x))

        for size, kind in ((64, "cpu"), (2**24, "gpu")):
            x = np.random.default_rng(0).random(size, np.float32) - 0.5
            future, right = fleet.submit(spectrum, x), spectrum(x)
            result = future.result()
            assert (future.placement.device_kind, type(result), result.dtype) == (
                kind,
                np.ndarray,
                right.dtype,
            )
            assert np.abs(result - right).max() < 1e-5 * right.max()

    def test_results_have_the_same_types_on_either_device(self, fleet):
        @passport.task(devices=BOTH)
        def summary(x, named):
            return {"sum": x.sum(), "parts": (x[::2] + 1, [named["y"].T * 2]), "empty": x[:0]}

        x = np.asfortranarray(np.arange(600_000, dtype=np.int32).reshape(600, 1000))
        cpu, gpu = (fleet.submit(summary.options(device=d), x, named={"y": x[:, ::3]}).result() for d in BOTH)
        np.testing.assert_equal(gpu, cpu)
        assert (type(gpu["sum"]), type(gpu["parts"][1][0])) == (type(cpu["sum"]), np.ndarray)

    @pytest.mark.parametrize(
        "body",
        [
            lambda x: x[np.argsort(x) + 1],
            lambda x: np.linalg.solve(np.outer(x[:2], x[:2]), x[:2]),
            lambda x: np.linalg.cholesky(-np.outer(x[:2], x[:2])),
            lambda x: np.argmax(np.where(x == 3, np.nan, x)),
            lambda x: np.negative(x, out=x),
            lambda x: x[:1].reshape(()),
            lambda x: x.sum(),
            lambda x: x + np.zeros(len(x)) + np.arange(len(x)),
            lambda x: np.asarray(x) * 2,
        ],
    )
    def test_a_shared_body_does_as_on_a_cpu(self, fleet, body):
        task, x = passport.task(devices=BOTH)(body), np.arange(1.0, 20_000)
        cpu, gpu = (fleet.submit(task.options(device=device), x) for device in BOTH)
        assert type(gpu.exception()) is type(cpu.exception())
        if cpu.exception() is None:
            assert type(gpu.result()) is type(cpu.result())
            np.testing.assert_array_equal(gpu.result(), cpu.result())

    def test_a_body_that_cupy_cannot_run_stays_on_cpus(self, fleet, caplog):
        task = passport.task(devices=BOTH, device="gpu")(lambda x, fail: np.asarray(x)[0] if fail else x[99])
        assert isinstance(fleet.submit(task, np.ones(4), False).exception(), IndexError)
        fine = fleet.submit(task, np.ones(100), False)
        assert (fine.result(), fine.placement.device_kind) == (1, "gpu")  # its own error did not ban it
        futures = [fleet.submit(task, np.ones(4), True) for _ in range(30)]
        assert {(future.result(), future.placement.device_kind) for future in futures} == {(1, "cpu")}
        assert caplog.text.count("runs on CPUs from now on") == 1

    def test_a_reused_buffer_and_a_long_task_among_tiny_ones(self, fleet):
        def setup(device):
            return np.empty(20_000), __import__("cupy").empty(20_000)

        @passport.task(devices="gpu", setup=setup)
        def fill(buffers, number):
            time.sleep(number == 700)
            buffers[number % 2][:] = number
            return buffers[number % 2]

        assert all((x == number).all() for number, x in enumerate(fleet.map(fill, range(1000))))

    def test_a_timeout_on_a_gpu(self, fleet):
        task = on_gpu(lambda x, seconds: time.sleep(seconds) or x.sum(), timeout=2)
        assert isinstance(fleet.submit(task, np.ones(4), 60).exception(30), TimeoutError)
        assert fleet.submit(task, np.ones(4), 0).result(60) == 4

    def test_writing_to_an_argument_does_not_reach_the_cache(self, fleet):
        @on_gpu
        def vandal(x, how):
            before = float(x.sum())
            if how == 0:
                x += 1
            elif how == 1:
                x[5:].view("uint8").fill(3)
            else:
                np.negative(x, out=x)
            return before

        ref = ray.put(np.ones(2**20, np.float32))
        assert {f.result() for f in [fleet.submit(vandal, ref, i % 3) for i in range(30)]} == {2**20}

    def test_memory_that_ray_reuses_is_read_anew(self, fleet):
        total = on_gpu(lambda x: float(x.sum()))
        for value in range(12):
            assert fleet.submit(total, np.full(2**22 + value * 5000, value, np.float64)).result() == value * (
                2**22 + value * 5000
            )

    def test_many_inputs_under_way_are_not_mixed_up(self, fleet):
        ends = on_gpu(lambda x: (int(x[0]), int(x[-1]), int(x.sum())))
        for _ in range(3):
            refs = [ray.put(np.full(2**19 + 4099 * n, n)) for n in range(120)]
            assert list(fleet.map(ends, refs)) == [(n, n, n * (2**19 + 4099 * n)) for n in range(120)]
            time.sleep(0.3)  # more of the store is page-locked in a pause

    def test_a_variant_and_a_pipeline(self, fleet):
        @passport.task("elementwise")
        def step(x):
            return x + 1

        @step.gpu
        def _(x):
            return x + 2

        future = np.zeros(2**20, np.float32)
        for device in ("gpu", "gpu", "cpu", "gpu"):
            future = fleet.submit(step.options(device=device), future)
        assert (future.result() == 7).all()

    def test_cpu_lanes_see_no_gpu(self, fleet):
        assert fleet.submit(lambda: __import__("cupy").is_available()).result() is False

    def test_out_of_memory_is_retried_elsewhere(self, fleet):
        @passport.task("dense_linear", devices=BOTH, size=8192)
        def greedy(x):
            if not isinstance(x, np.ndarray):
                __import__("cupy").empty(2**40, "uint8")
            return "done"

        future = fleet.submit(greedy, np.ones(4))
        assert (future.result(), future.placement.device_kind) == ("done", "cpu")
        with pytest.raises(MemoryError):
            fleet.submit(greedy.options(device="gpu"), np.ones(4)).result()

    def test_pytorch(self, fleet):
        torch = pytest.importorskip("torch")

        @passport.task(
            devices=BOTH, setup=lambda device: torch.full((8,), 2.0, device=device), arrays="torch"
        )
        def scale(weights, x):
            return x * weights, x.device.type

        for device, name in (("cpu", "cpu"), ("gpu", "cuda")):
            result, where = fleet.submit(scale.options(device=device), np.ones(8, np.float32)).result()
            assert (result.tolist(), result.device.type, where) == ([2] * 8, "cpu", name)

    def test_a_task_that_breaks_the_context_fails_alone(self, fleet):
        @on_gpu
        def wild():
            import cupy

            cupy.RawKernel('extern "C" __global__ void k() { *(int*)8 = 1; }', "k")((1,), (1,), ())

        total = on_gpu(lambda x: int(x.sum()))
        broken, others = fleet.submit(wild), [fleet.submit(total, np.arange(n)) for n in range(5)]
        assert "illegal" in str(broken.exception()).lower()
        assert [future.result() for future in others] == [0, 0, 1, 3, 6]


@contextmanager
def outsider():
    script = (
        "import cupy\nx = cupy.ones((4096, 4096), 'f')\nprint(flush=True)\nwhile True: (x @ x).sum().get()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def test_a_gpu_in_use_outside_ray_is_left_alone(store):
    big = passport.task("dense_linear", devices=BOTH, size=16384)(lambda: 1)
    eventually(lambda: ray.available_resources().get("GPU"))
    with passport.Fleet(store=store) as fleet:
        with outsider():
            (trouble,) = passport.sweep(TINY, store=store).troubles
            assert trouble.status == "busy" and "outside Ray" in trouble.reason
            assert "gpu" in column(store, "SELECT device_kind FROM fastest")
            future = fleet.submit(big)
            assert (future.result(), future.placement.device_kind) == (1, "cpu")
        assert fleet.submit(big.options(device="gpu")).result(60) == 1


class TestMapBatches:
    def test_cpus_and_the_gpu_share_an_array(self, fleet):
        rows = np.random.default_rng(0).random((20_000, 64))
        task = passport.task(devices=BOTH)(lambda x: np.sqrt(x).sum(axis=1))
        np.testing.assert_allclose(fleet.map_batches(task, rows), np.sqrt(rows).sum(axis=1))

        @passport.task(devices=BOTH)
        def where(x):
            time.sleep(len(x) / 10_000)
            return [type(x) is np.ndarray] * len(x)

        assert set(fleet.map_batches(where, rows).tolist()) == {True, False}

    def test_a_batch_too_large_for_the_card_is_halved(self, fleet):
        def greedy(rows):
            import cupy

            time.sleep(0.02)  # so that larger batches pay
            cupy.empty(cupy.cuda.Device().mem_info[1] // 20 * len(rows), np.uint8)
            return [len(rows)] * len(rows)

        sizes = fleet.map_batches(on_gpu(greedy), range(300))
        assert len(sizes) == 300 and max(sizes) == 16

    def test_a_datasets_columns_arrive_on_the_card(self, fleet):
        data = pytest.importorskip("ray.data").from_numpy([np.arange(500), np.arange(500, 900)])
        doubled = fleet.map_batches(on_gpu(lambda batch: {"data": batch["data"].get() * 2}), data)
        assert doubled.take_batch(901)["data"].tolist() == list(range(0, 1800, 2))


def test_a_bench_times_kernels_and_copies_and_compares_the_cards_result(store):
    def product(x):
        return x @ x

    x = np.random.default_rng(0).random((2048, 2048), np.float32)
    gpu, cpu = passport.bench(product, x, devices=BOTH, store=store, prices={"box": 1}).to_pylist()
    assert [(row["device_kind"], row["status"]) for row in (gpu, cpu)] == [("gpu", "ok"), ("cpu", "ok")]
    # No card does 17 GFLOP in float32 within 50 µs, so the kernel was waited for.
    assert 50e-6 < gpu["latency_s"] < gpu["round_trip_s"] < cpu["latency_s"]
    assert cpu["runs_per_s"] > 1 / cpu["latency_s"]

    task = passport.task(product).gpu(lambda x: x @ x.T)
    assert passport.bench(task, x, store=store)["status"].to_pylist() == ["differs"] * 2
    eventually(lambda: ray.available_resources().get("GPU") == 1)
