"""The `concurrent.futures` contract."""

import asyncio
import itertools
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, as_completed, wait

import pytest

import passport
from tests.clusters import eventually


def nap(seconds, value=None):
    time.sleep(seconds)
    return value


def gate(path):
    eventually(path.exists, 60)


class StubbornError(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"{code}: {detail}")
        self.code = code


def explode():
    raise StubbornError(7, detail="no")


class TestOneFleet:
    def test_an_exception_arrives_as_itself_with_its_traceback(self, fleet):
        error = fleet.submit(explode).exception()
        assert (type(error), error.code, str(error)) == (StubbornError, 7, "7: no")
        assert "in explode" in "".join(traceback.format_exception(error))

    def test_what_cannot_be_pickled_fails_only_its_future(self, fleet):
        for future in (fleet.submit(len, threading.Lock()), fleet.submit(threading.Lock)):
            assert isinstance(future.exception(), TypeError)
        assert isinstance(fleet.submit(sys.exit, 3).exception(), SystemExit)
        assert fleet.submit(int, "ff", base=16).result() == 255

    def test_wait_timeouts_and_as_completed(self, fleet, tmp_path):
        slow, quick = fleet.submit(gate, tmp_path / "go"), fleet.submit(abs, -1)
        assert wait([slow, quick], 30, FIRST_COMPLETED) == ({quick}, {slow})
        with pytest.raises(TimeoutError):
            slow.result(0.01)
        (tmp_path / "go").touch()
        assert list(as_completed([slow, quick], 30)) == [quick, slow]

    def test_a_cancelled_task_never_runs_and_its_dependents_fail(self, fleet, tmp_path):
        blockers = [fleet.submit(passport.task(retries=0)(gate), tmp_path / "go") for _ in range(2)]
        eventually(lambda: all(future.running() for future in blockers))
        doomed = fleet.submit((tmp_path / "ran").touch)
        dependent = fleet.submit(str, doomed)
        assert doomed.cancel() and not blockers[0].cancel()
        assert wait([doomed], 30).done == {doomed}
        (tmp_path / "go").touch()
        with pytest.raises(CancelledError):
            dependent.result(30)
        wait(blockers)
        assert not (tmp_path / "ran").exists()

    def test_a_callback_may_submit_and_wait(self, fleet):
        seen = []
        fleet.submit(nap, 0.05, -2).add_done_callback(lambda f: seen.append(fleet.submit(abs, f).result()))
        assert eventually(lambda: seen) == [2]

    def test_many_threads(self, fleet):
        def work(base):
            return [f.result() for f in [fleet.submit(abs, -base - i) for i in range(500)]]

        with ThreadPoolExecutor(8) as threads:
            assert list(itertools.chain(*threads.map(work, range(0, 4000, 500)))) == list(range(4000))

    def test_asyncio(self, fleet):
        async def main():
            loop = asyncio.get_running_loop()
            return await asyncio.gather(
                asyncio.wrap_future(fleet.submit(abs, -1)), loop.run_in_executor(fleet, bytes, 10**6)
            )

        assert asyncio.run(main()) == [1, bytes(10**6)]

    def test_map_streams_an_endless_iterator(self, fleet):
        source = itertools.count()
        assert list(itertools.islice(fleet.map(pow, source, itertools.repeat(2)), 9000)) == [
            i * i for i in range(9000)
        ]
        assert next(source) < 9000 + 2100

    def test_map_raises_in_order_and_honours_its_timeout(self, fleet):
        results = fleet.map(int, ["1", "x", "3"])
        assert next(results) == 1
        with pytest.raises(ValueError, match="'x'"):
            next(results)
        with pytest.raises(TimeoutError):
            list(fleet.map(nap, [1], timeout=0.05))

    def test_a_closure_is_sent_as_it_is_at_each_submission(self, fleet):
        items, scale = [1], 1

        def read():
            return scale * sum(items)

        first = fleet.submit(read)
        items.append(2)
        scale = 10
        assert (fleet.submit(read).result(), first.result()) == (30, 1)


def test_shutdown_finishes_or_cancels(swept):
    with passport.Fleet() as fleet:
        futures = [fleet.submit(nap, 0.05, bytes(10**6)) for _ in range(6)]
    assert all(future.done() and future.result() == bytes(10**6) for future in futures)
    with pytest.raises(RuntimeError, match="after shutdown"):
        fleet.submit(abs, 1)
    fleet = passport.Fleet()
    futures = [fleet.submit(nap, 0.5) for _ in range(50)]
    fleet.shutdown(cancel_futures=True)
    assert all(future.done() for future in futures) and futures[-1].cancelled()


def test_ctrl_c_stops_at_once(unlike, swept):
    script = f"""
import passport, time
with passport.Fleet(address="{unlike.address}") as fleet:
    futures = [fleet.submit(time.sleep, 600) for _ in range(9)]
    print("ready", flush=True)
    futures[-1].result()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
