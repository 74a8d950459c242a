"""Timeouts, priorities, forced cancelling and runtime environments."""

import importlib
import os
import subprocess
import sys
import time
from concurrent.futures import CancelledError, wait

import psutil
import pytest
import ray

import passport
from tests.clusters import eventually


def hang(path):
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    sum(range(10**12))  # it keeps Python's lock, so nothing within its process can stop it


def has_ended(path):
    return not psutil.pid_exists(int(path.read_text()))


class TestOneFleet:
    def test_a_task_that_hangs_fails_alone_at_its_timeout(self, fleet, tmp_path):
        task = passport.task(timeout=1)(lambda n: hang(tmp_path / "pid") if n == 7 else n)
        futures = [fleet.submit(task, n) for n in range(20)]
        error = futures.pop(7).exception(30)
        assert isinstance(error, TimeoutError) and "timeout of 1 s" in str(error)
        assert [future.result(30) for future in futures] == [n for n in range(20) if n != 7]
        eventually(lambda: has_ended(tmp_path / "pid"))

    def test_a_timeout_counts_neither_setup_nor_the_queue(self, fleet):
        task = passport.task(timeout=1, setup=lambda device: time.sleep(1.5))(lambda _, s: time.sleep(s))
        assert list(fleet.map(task, [0.3] * 8)) == [None] * 8

    def test_a_timeout_does_not_break_the_refs_of_an_earlier_task(self, fleet):
        task = passport.task(device=fleet.explain(abs, 1)[0].device_id)
        made = fleet.submit(task(lambda: [ray.remote(num_cpus=0)(lambda: time.sleep(3) or 7).remote()]))
        eventually(lambda: made.placement and made.placement.actual_s)
        assert isinstance(fleet.submit(task(time.sleep).options(timeout=0.3), 9).exception(), TimeoutError)
        assert ray.get(made.result(60)) == [7]

    def test_higher_priorities_start_first(self, fleet, tmp_path):
        def stamp(_):
            time.sleep(0.01)
            return time.time()

        gate = passport.task(retries=0)(lambda: eventually((tmp_path / "go").exists, 60))
        gates = [fleet.submit(gate) for _ in range(2)]
        eventually(lambda: all(future.running() for future in gates))
        task = passport.task(stamp)
        groups = [[fleet.submit(task.options(priority=p), n) for n in range(30)] for p in (-1, 0, 5)]
        (tmp_path / "go").touch()
        low, middle, high = (sorted(future.result(60) for future in group) for group in groups)
        assert high[-5] < middle[0] and middle[-5] < low[0]

    @pytest.mark.parametrize("kind", ["alone", "batched", "on Ray"])
    def test_force_stops_a_running_task(self, fleet, tmp_path, kind):
        def step(number):
            return hang(tmp_path / "pid") if number < 0 else number

        function = ray.remote(resources={"special": 1})(step) if kind == "on Ray" else step
        numbers = list(range(200 * (kind == "batched")))
        list(fleet.map(step, numbers))
        others = [fleet.submit(step, n) for n in numbers[:100]]
        stuck = fleet.submit(function, -1)
        dependent, others = fleet.submit(str, stuck), others + [fleet.submit(step, n) for n in numbers[100:]]
        eventually((tmp_path / "pid").exists, 60)
        assert not stuck.cancel() and stuck.cancel(force=True) and stuck.cancelled()
        assert wait([stuck], 5).done == {stuck}
        with pytest.raises(CancelledError):
            dependent.result(30)
        assert [future.result(60) for future in others] == numbers
        eventually(lambda: has_ended(tmp_path / "pid"))

    def test_bad_options_are_refused(self):
        for options in ({"timeout": 0}, {"timeout": "1"}, {"timeout": float("nan")}, {"priority": 0.5}):
            with pytest.raises(passport.PassportError, match=next(iter(options))):
                passport.task(abs).options(**options)


@pytest.mark.slow
def test_a_runtime_env_brings_a_module_that_the_nodes_lack(swept, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/only_here.py").write_text("import os\ndef shout(): return os.environ['WORD']\n")
    monkeypatch.syspath_prepend(tmp_path / "code")
    module = importlib.import_module("only_here")
    with passport.Fleet() as fleet, pytest.raises(ModuleNotFoundError, match=r"only_here.*runtime_env"):
        fleet.submit(module.shout).result(60)
    for code in ({"py_modules": [module]}, {"working_dir": tmp_path / "code"}):
        with passport.Fleet(runtime_env={"env_vars": {"WORD": "hey"}, **code}) as fleet:
            assert fleet.submit(module.shout).result(60) == "hey"
    with pytest.raises(passport.PassportError, match=r"runtime_env.*nowhere"):
        passport.Fleet(runtime_env={"working_dir": "/nowhere"})


@pytest.mark.slow
def test_a_stuck_task_need_not_keep_python_from_exiting(unlike, swept):
    script = f"""
import passport, time
fleet = passport.Fleet(address="{unlike.address}")
future = fleet.submit(time.sleep, 600)
while not future.running():
    time.sleep(0.1)
fleet.shutdown(wait=False, cancel_futures=True)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
