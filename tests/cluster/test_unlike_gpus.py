"""Ray hands out its GPUs for real here; only the driver is a stand-in."""

import fcntl
import os
import signal
import time

import psutil
import pytest

import passport
from passport.cluster.runtime.remote import fetch
from passport.cluster.runtime.reservations import ask_gpu_token, release, reserve
from passport.kernels import gpus
from passport.model.errors import PlacementError
from tests.clusters import ROOT, Cluster, eventually
from tests.panels import TINY
from tests.sweeps import troubles

pytestmark = pytest.mark.skipif(bool(gpus.discover().visible), reason="the real driver would answer too")
STAND_IN = {"PYTHONPATH": str(ROOT / "tests/plugins/nvml")}


@pytest.mark.parametrize(
    "environment",
    [
        {},
        pytest.param(
            {"CUDA_VISIBLE_DEVICES": " 0, 1, 2", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["plain", "spaces, and Ray hides no GPU"],
)
def test_a_task_gets_the_very_gpu_that_was_chosen(store, environment):
    task = passport.task(devices=("cpu", "gpu"), arrays="numpy")(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    with Cluster() as cluster:
        cluster.add("box", gpus=3, env=STAND_IN | environment)
        cluster.connect()
        # With every GPU free, a sweep need not ask which reservation holds which.
        taken = [reserve({"GPU": 1})] if environment else []
        expected = {f"GPU-{n}": "not_probed" for n in range(3)}
        expected |= {f"GPU-{fetch(ask_gpu_token(each), 60).strip()}": "busy" for each in taken}
        assert {t.device_id: t.status for t in troubles(passport.sweep(TINY, store=store))} == expected
        release(*taken)
        with passport.Fleet(store=store, exclude="GPU-0") as fleet:
            for device, seen in (("GPU-2", "2"), ("GPU-1", "1"), ("box", "")):
                future = fleet.submit(task.options(device=device))
                assert future.result(60) == seen and future.placement.device_id.startswith(device)


@pytest.mark.slow
def test_a_bench_times_each_gpu_and_the_cpus_of_nodes_with_and_without_one(
    store, tmp_path, monkeypatch, caplog
):
    @passport.task(devices=("cpu", "gpu"), arrays="numpy")
    def mark():
        (tmp_path / f"{os.environ['PASSPORT_NODE_NAME']}:{os.environ['CUDA_VISIBLE_DEVICES']}").touch()

    with Cluster() as cluster:
        cluster.add("plain")
        cluster.add("box", gpus=2, env=STAND_IN)
        cluster.connect()
        assert passport.bench(mark, store=store)["status"].to_pylist() == ["ok"] * 4
        cluster.nodes["box"].signal(signal.SIGSTOP)
        monkeypatch.setattr("passport.cluster.benching.bench._DESCRIBE_S", 1)
        with pytest.raises(passport.PassportError):
            passport.bench(mark, nodes="box", store=store)
        assert "is left out: no answer" in caplog.text
    assert {path.name for path in tmp_path.glob("*:*")} == {"plain:", "box:", "box:0", "box:1"}


@pytest.mark.slow
def test_a_task_that_runs_out_of_memory_is_tried_once_with_the_gpu_to_itself(store, tmp_path):
    @passport.task(devices="gpu", arrays="numpy")
    def greedy(name, failures):
        with (tmp_path / name).open("a") as runs:
            runs.write("x")
            if runs.tell() <= failures:
                raise type("OutOfMemoryError", (MemoryError,), {})

    with Cluster() as cluster:
        cluster.add("box", gpus=1, env=STAND_IN)
        cluster.connect()
        with passport.Fleet(store=store) as fleet:
            assert fleet.submit(greedy, "crowded", 1).exception(60) is None
            assert isinstance(fleet.submit(greedy, "too large", 9).exception(60), MemoryError)
    assert (tmp_path / "too large").read_text() == "xx"


@pytest.mark.slow
def test_a_gpu_that_waits_for_its_host_gets_side_lanes_until_it_has_other_work(store, tmp_path):
    on_gpu = passport.task(devices="gpu", arrays="numpy")

    @on_gpu
    def mark(rows):
        time.sleep(len(rows) / 1000)
        if rows == ["exists?"]:
            return psutil.pid_exists(int((tmp_path / "side").read_text()))
        if (tmp_path / "main").exists() and (tmp_path / "main").read_text() != str(os.getpid()):
            raise ValueError("only one process may hold this lock")
        return [(row, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]) for row in rows]

    def processes(fleet):
        rows, pids, gpus = zip(*fleet.map_batches(mark, range(6000)), strict=True)
        assert rows == tuple(range(6000)) and set(gpus) == {"0"}
        return set(pids)

    with Cluster() as cluster:
        cluster.add("box", cpus=2, gpus=1, env=STAND_IN | {"STAND_IN_BUSY": "9"})
        cluster.connect()
        with passport.Fleet(store=store, idle_s=60) as fleet:
            main = fleet.submit(on_gpu(lambda: os.getpid())).result(60)
            (side,) = eventually(lambda: processes(fleet) - {main})
            assert len(fleet.explain(mark, [])) == 2
            (tmp_path / "side").write_text(str(side))
            assert fleet.submit(mark, ["exists?"]).result(60) is False

            (side,) = eventually(lambda: processes(fleet) - {main})
            (tmp_path / "main").write_text(str(main))
            assert processes(fleet) == {main}
            eventually(lambda: not psutil.pid_exists(side))

        def lock(device):
            (tmp_path / f"setup-{os.getpid()}").touch()
            return fcntl.flock(file := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX) or file

        stuck = passport.task(devices="gpu", arrays="numpy", setup=lock)(
            lambda _, rows: time.sleep(len(rows) / 1000) or rows
        )
        with passport.Fleet(store=store, idle_s=3600) as fleet:
            while len(list(tmp_path.glob("setup-*"))) < 2:
                assert fleet.map_batches(stuck, range(6000)) == list(range(6000))


@pytest.mark.slow
def test_a_sweep_names_the_gpu_that_hangs(store):
    with Cluster() as cluster:
        cluster.add("box", gpus=2, env=STAND_IN | {"STAND_IN_HANGS": "nvmlDeviceGetUtilizationRates:GPU-1"})
        cluster.connect()
        passport.sweep(TINY, store=store)
    rows = {row["device_id"]: row for row in store.records("FROM passports WHERE device_kind = 'gpu'")}
    assert (rows["GPU-0"]["status"], rows["GPU-1"]["status"]) == ("not_probed", "timeout")
    assert "driver gave no answer" in rows["GPU-1"]["reason"]


@pytest.mark.slow
def test_a_gpu_that_hangs_under_a_task_is_left_and_reported(store, tmp_path):
    hung = tmp_path / "hung"

    @passport.task(devices="gpu", arrays="numpy")
    def first_try_hangs():
        if not hung.exists():
            hung.touch()
            time.sleep(600)
        return "redone"

    hangs = {"STAND_IN_HANGS": "nvmlDeviceGetComputeRunningProcesses:GPU-0", "STAND_IN_AFTER": str(hung)}
    with Cluster() as cluster:
        cluster.add("box", gpus=1, env=STAND_IN | hangs)
        cluster.connect()
        with passport.Fleet(store=store) as fleet:
            future = fleet.submit(first_try_hangs.options(retries=0))
            assert "driver gave no answer" in str(future.exception(60))
            query = "SELECT device_id, kind FROM drift WHERE active"
            eventually(lambda: store.records(query) == [{"device_id": "GPU-0", "kind": "failing"}], 60)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["nvmlDeviceGetUtilizationRates", "nvmlDeviceGetUUID"])
def test_a_hang_that_keeps_a_lane_from_opening_is_reported(store, tmp_path, call):
    hung = tmp_path / "hung"
    with Cluster() as cluster:
        cluster.add(
            "box", gpus=1, env=STAND_IN | {"STAND_IN_HANGS": f"{call}:GPU-0", "STAND_IN_AFTER": str(hung)}
        )
        cluster.connect()
        passport.sweep(TINY, store=store)
        hung.touch()
        with passport.Fleet(store=store) as fleet, pytest.raises(PlacementError):
            fleet.submit(passport.task(devices="gpu", arrays="numpy")(lambda: 1)).result(40)
    query = "SELECT device_id, kind FROM drift WHERE active AND device_id LIKE 'GPU%'"
    assert store.records(query) == [{"device_id": "GPU-0", "kind": "failing"}]
