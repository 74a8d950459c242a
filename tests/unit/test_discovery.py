"""Machines that this one is not, from canned /proc files and a stand-in for NVML."""

import os
import time
from types import SimpleNamespace

import pynvml
import pytest

from passport.cluster.nodes import describe
from passport.kernels import gpus, host, software
from passport.kernels.probe import Prober
from passport.model.records import Device
from tests.panels import TINY, panel


def machine(root, monkeypatch, files, cores=8):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(host, "affinity", lambda: set(range(cores)))
    return host.describe_cpu("n", root=root)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/memory.max": "1000000",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/x\n2:memory:/x",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
        },
    ],
    ids=["v2", "v1"],
)
def test_container_limits(tmp_path, monkeypatch, files):
    cpu = machine(tmp_path, monkeypatch, files)
    assert (cpu.cores, cpu.cpu_quota, cpu.memory_bytes) == (2, 2.5, 10**6)


def test_an_arm_machine_with_two_kinds_of_core_and_two_numa_nodes(tmp_path, monkeypatch):
    info = "".join(
        f"Features : fp asimd sve\nCPU implementer : 0x41\nCPU part : {part}\n" for part in ("0xd05", "0xd0b")
    )
    files = {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": "400" if n < 3 else "1024" for n in range(8)}
    files |= {
        f"sys/devices/system/node/node{n}/cpulist": span for n, span in enumerate(("0-3", "4-7", "8-11"))
    }
    cpu = machine(tmp_path, monkeypatch, files | {"proc/cpuinfo": info})
    assert (cpu.device_model, cpu.isa) == ("Arm 0x41:0xd05 + Arm 0x41:0xd0b", ("asimd", "sve"))
    assert (cpu.efficiency_cores, cpu.numa_nodes) == (3, 2)


def test_macos():
    listing = (
        "hw.optional.neon: 1\nhw.optional.avx2_0: 0\nhw.l2cachesize: 4194304\nhw.perflevel1.logicalcpu: 4\n"
    )
    facts = host.parse_sysctl(listing + "machdep.cpu.brand_string: Apple M2")
    assert facts == {
        "device_model": "Apple M2",
        "isa": ["asimd"],
        "cache_bytes": [2**22],
        "efficiency_cores": 4,
    }


@pytest.fixture
def nvml(monkeypatch):
    """Three cards that tell only their names. Handles are UUIDs."""

    def refuse(code):
        def call(*arguments):
            raise pynvml.NVMLError(code)

        return call

    def answer(**calls):
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", refuse(call) if isinstance(call, int) else call)

    answer(
        **{
            n[4:]: pynvml.NVML_ERROR_NOT_SUPPORTED
            for n in dir(pynvml)
            if n.startswith(("nvmlDevice", "nvmlSystem"))
        }
    )
    answer(
        Init=lambda: None, DeviceGetCount=lambda: 3, DeviceGetName=lambda handle: "card", DeviceGetUUID=str
    )
    answer(DeviceGetHandleByIndex=lambda index: f"GPU-{'abc'[index]}1", DeviceGetHandleByUUID=str)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return SimpleNamespace(answer=answer, refuse=refuse)


def ids():
    return " ".join(device.device_id for device in gpus.discover().visible)


@pytest.mark.parametrize(
    "visible, expected",
    [("2,0", "GPU-c1 GPU-a1"), ("GPU-b, GPU-a1", "GPU-b1 GPU-a1"), ("", ""), ("1,7,0", "GPU-b1")],
)
def test_visible_devices(nvml, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ids() == expected


def test_what_a_card_does_not_tell_is_none(nvml):
    assert set(dict(gpus.health("GPU-a1")).values()) == {None}
    assert gpus.discover().visible[0].memory_bytes is gpus.outside_use("GPU-a1") is None


def test_mig_slices(nvml, monkeypatch):
    nvml.answer(
        DeviceGetMigMode=lambda card: [card == "GPU-a1", 0], DeviceGetMaxMigDeviceCount=lambda card: 2
    )
    nvml.answer(DeviceGetMigDeviceHandleByIndex=lambda card, index: f"MIG-{index}")
    assert ids() == "MIG-0 GPU-b1 GPU-c1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert ids() == "MIG-1"


def described():
    return describe.describe({"NodeID": "x", "Resources": {"CPU": 1, "GPU": 3}})


def test_a_lost_card_costs_no_other(nvml):
    lost = nvml.refuse(pynvml.NVML_ERROR_GPU_IS_LOST)
    nvml.answer(DeviceGetHandleByIndex=lambda index: lost() if index == 2 else f"GPU-{index}")
    node = described()
    assert len(node.devices) == 3 and "GPU 2 does not answer" in node.faults[0]


@pytest.mark.parametrize(
    "fault, cause",
    [(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "mismatch"), (lambda: time.sleep(1), "no answer")],
)
def test_a_broken_driver_does_not_cost_the_cpu(nvml, monkeypatch, fault, cause):
    monkeypatch.setattr("passport.kernels.driver.PATIENCE_S", 0.1)
    monkeypatch.setattr("passport.kernels.driver._overdue", {})
    nvml.answer(Init=fault)
    node = described()
    assert [d.device_kind for d in node.devices] == ["cpu"] and cause in node.faults[0]


def test_a_gpu_without_cupy_says_so(monkeypatch):
    monkeypatch.setattr("passport.kernels.catalogue._installed", lambda module: False)
    report = Prober(Device(device_id="g", device_kind="gpu", device_model="g"), TINY, 9).run()
    assert report.status == "not_probed" and "[cuda12]" in report.reason


def test_a_nearly_full_device_measures_what_fits(monkeypatch):
    monkeypatch.setattr("passport.kernels.cpu.backend.free_memory_bytes", lambda: 2**24)
    cells = Prober(
        host.describe_cpu("n", 1), panel({"class": "fft", "sizes": [64, 2**22]}, siblings=False), 99
    ).run()
    assert [(m.status, "MiB are free" in (m.reason or "")) for m in cells.measurements] == [
        ("ok", False),
        ("not_probed", True),
    ]


@pytest.mark.parametrize(
    "builds, cuda, cause",
    [
        ([], 12, "no CuPy"),
        (["cupy-cuda13x"], 12, "needs CUDA 13"),
        (["cupy-cuda12x", "cupy-cuda13x"], 13, "conflict"),
    ],
)
def test_cupy_against_the_driver(builds, cuda, cause):
    ((problem, fix),) = software.cupy_problems(builds, cuda)
    assert cause in problem and f"[cuda{cuda}]" in fix and software.cupy_problems(["cupy-cuda12x"], 13) == []


@pytest.mark.slow
def test_a_check_needs_no_writable_home(cli, store):
    rows = cli.json("check", "--store", store.path, env=os.environ | {"HOME": "/proc/nowhere"})
    assert rows[0]["status"] == "ok" and not rows[0]["compared"]


@pytest.mark.slow
def test_kernels_can_be_audited_for_other_machines(cli, store):
    from tests.passports import record, report

    def runnable(*options):
        return {row["name"] for row in cli.json("kernels", *options) if row["runs"]}

    neon, avx2 = runnable("--isa", "NEON"), runnable("--isa", "avx2")
    assert "tiled_64x1" in neon and avx2 - neon == {"tiled_6x16"}
    record(store, {"n": [report("g", kind="gpu", compute_capability=7.0)]})
    volta = runnable("--node", "n", "--store", store.path)
    assert "cublas" in volta and not {"cublas_tf32", "blas"} & volta
    assert "Did you mean 'avx2'" in cli("kernels", "--isa", "axv2", code=2).stderr
