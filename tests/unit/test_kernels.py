import hashlib
import itertools
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from passport.kernels import catalogue, host, timing, verify
from passport.kernels.probe import Prober
from passport.model.classes import BUILT_IN_CLASSES, CLASSES
from passport.model.panel import BUILT_IN, load_panel
from passport.model.records import Device
from tests.panels import TINY, every_kernel, panel
from tests.plugins import faulty

CPU = host.describe_cpu("here")


def test_every_cpu_kernel_is_right_at_awkward_sizes():
    measurements = Prober(CPU, every_kernel(), 200).run().measurements
    assert [m for m in measurements if m.status not in ("ok", "not_probed")] == []
    ran = {(m.cell.problem.op, m.cell.kernel) for m in measurements if m.status == "ok"}
    kernels = catalogue.backends("cpu")["cpu"].kernels()
    assert ran == {(k.spec.op, k.spec.name) for k in kernels if k.spec.family != "tiled"}
    assert {m.cell.threads for m in measurements} == {1, CPU.cores}


def test_kernels_that_write_past_the_cache_are_right():
    streams = (
        {"class": c, "sizes": [2**22 + 3], "families": ["tuned"]} for c in ("elementwise", "stencil", "scan")
    )
    assert {m.status for m in Prober(CPU, panel(*streams), 200).run().measurements} == {"ok"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: np.save(file, np.ones(1)),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:10].ljust(200, b"\0")),  # as after a power cut
    ],
)
def test_a_damaged_reference_on_disk_blames_no_device(damage):
    pairs = panel({"class": "all_pairs", "sizes": [101]}, siblings=False)
    file = verify._file_of(Prober(CPU, pairs, 100).run().measurements[0].cell.problem)
    right = np.load(file)
    damage(file)
    assert Prober(CPU, pairs, 100).run().status == "ok"
    assert np.load(file) == right


@pytest.fixture
def fault(tmp_path, monkeypatch):
    file = faulty.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FAULT_FILE", str(file))
    catalogue.backends.cache_clear()
    yield file
    catalogue.backends.cache_clear()


@pytest.mark.parametrize(
    "how, status", [("", "ok"), ("wrong", "wrong"), ("idle", "wrong"), ("raise", "failed")]
)
def test_a_plugged_in_backend_is_judged(fault, how, status):
    fault.write_text(how)
    report = Prober(CPU, TINY, 100).run()
    assert report.status == status
    for m in report.measurements:
        assert m.status == (status if m.cell.backend == "faulty" else "ok")
        assert (m.latency_s is not None) == (m.status == "ok") == (m.reason is None)


def test_a_backend_that_lacks_a_class_gives_a_reason_and_no_number(fault):
    measurements = Prober(CPU, panel({"class": "fft", "sizes": [64]}), 100).run().measurements
    (gap,) = [m for m in measurements if m.cell.backend == "faulty"]
    assert (gap.status, gap.latency_s) == ("not_probed", None)
    assert "no fft kernel" in gap.reason


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(
    "device", [CPU, Device(device_id="g", device_kind="gpu", device_model="g")], ids=["cpu", "gpu"]
)
def test_built_in_panels_hold_the_references(name, device):
    plan = catalogue.plan(load_panel(name), device)
    problems = {item.cell.problem[:4] for item in (*plan.todo, *plan.gaps)}
    built_in = map(CLASSES.get, BUILT_IN_CLASSES)
    assert problems >= {(c.name, c.ops[0], "float32", c.reference_size) for c in built_in}
    assert device.cores or ("dense_linear", "gemm", "float16", 2048) in problems


def test_a_cold_first_run_of_a_short_kernel_is_no_sample():
    times = itertools.chain([4e-3], itertools.repeat(1e-5))
    series = timing.Series("", lambda repeats: repeats * next(times))
    series.take_turn()
    assert series.samples == pytest.approx([1e-5] * 3)


@pytest.mark.skipif(CPU.cores < 2, reason="needs two cores")
def test_no_kernel_is_timed_while_the_threads_of_blas_spin(monkeypatch):
    from passport.kernels.cpu.backend import HostSession

    shares = []

    def spy(self, run, repeats):
        if self._threads == 1 and "axpb" in repr(run):
            used_s = time.process_time()
            time.sleep(0.02)
            shares.append((time.process_time() - used_s) / 0.02)
        return timing.wall_time(run, repeats)

    monkeypatch.setattr(HostSession, "time", spy)
    both = panel(
        {"class": "dense_linear", "sizes": [512]}, {"class": "elementwise", "sizes": [64]}, siblings=False
    )
    Prober(CPU, both, 100).run()
    assert shares and sum(share > 0.7 for share in shares) <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling classes")
def test_a_spinning_thread_that_is_kept_off_its_core_does_not_pass_for_quiet():
    core = {min(os.sched_getaffinity(0))}
    # It runs without Python's global lock.
    spinner = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 4_000_000))
    with subprocess.Popen([sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=-1) as rival:
        try:
            os.sched_setaffinity(rival.pid, core)
            rival.stdout.readline()
            spinner.start()
            # Until it is in its loop, it may sleep on a lock or on the disk.
            while time.clock_gettime(time.pthread_getcpuclockid(spinner.ident)) < 0.05:
                time.sleep(0.005)
            os.sched_setaffinity(spinner.native_id, core)
            os.sched_setscheduler(spinner.native_id, os.SCHED_IDLE, os.sched_param(0))
            began = time.monotonic()
            timing.wait_until_quiet(0.2)
            assert time.monotonic() - began >= 0.2
        finally:
            rival.kill()
    spinner.join()
