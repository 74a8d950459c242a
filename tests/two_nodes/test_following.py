"""Tasks that are sent to a lane before their inputs exist."""

import contextlib
import gc
import os
import random
import threading
import time
import weakref
from concurrent.futures import CancelledError
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import ray

import passport
from tests.clusters import eventually


def step(x, fate=None):
    time.sleep(0.002)
    if fate == "raise":
        raise KeyError(fate)
    if fate == "slow":
        time.sleep(1)
    if fate and fate.startswith("/") and not os.path.exists(fate):
        open(fate, "w").close()
        os._exit(1)
    return x + 1


def chain(fleet, start, fates):
    futures = [start]
    for fate in fates:
        futures.append(fleet.submit(step, futures[-1], fate))
    return futures[1:]


@pytest.fixture(params=[0, np.zeros(10), np.zeros(20_000)], ids=["number", "small", "large"])
def start(request, fleet):
    """For a chain whose steps have been timed."""
    for _ in range(2):
        chain(fleet, request.param, [None] * 8)[-1].result(60)
    return request.param


class TestOneFleet:
    def test_steps_do_not_wait_for_the_caller(self, fleet, start):
        def overlaps():
            futures, seen = chain(fleet, start, [None] * 30), False
            while not futures[-1].done():
                seen |= any(b.running() and not a.done() for a, b in pairwise(futures))
                time.sleep(0.001)
            assert all(np.all(future.result() == n + 1) for n, future in enumerate(futures))
            return seen

        eventually(overlaps, 10)

    def test_an_error_reaches_all_later_steps(self, fleet, start):
        futures = chain(fleet, start, [None] * 10 + ["raise"] + [None] * 10)
        assert [type(future.exception(30)) for future in futures[10:]] == [KeyError] * 11
        assert np.all(futures[9].result() == 10)

    def test_a_slow_step_and_a_lane_s_death_change_no_answer(self, fleet, start, tmp_path):
        futures = chain(
            fleet, start, [None] * 6 + ["slow"] + [None] * 6 + [str(tmp_path / "died")] + [None] * 6
        )
        assert all(np.all(future.result(60) == n + 1) for n, future in enumerate(futures))

    def test_a_cancelled_step_fails_the_later_ones(self, fleet):
        chain(fleet, 0, [None] * 8)[-1].result(60)
        futures = chain(fleet, 0, [None, "slow", None, None])
        assert futures[2].cancel(force=True)
        assert isinstance(futures[3].exception(30), CancelledError)

    def test_a_reader_cannot_change_what_another_reads(self, fleet):
        class Box:
            def __init__(self):
                self.array = np.zeros(20_000)

        def spoil(box):
            box.array += 1
            return box

        for _ in range(5):
            first = fleet.submit(spoil, fleet.submit(Box))
            readers = [fleet.submit(spoil, first) for _ in range(3)]
            assert [future.result(30).array[0] for future in (first, *readers)] == [1, 2, 2, 2]

    def test_explain_counts_the_tasks_that_wait(self, fleet):
        chain(fleet, 0, [None] * 8)[-1].result(60)
        gate = fleet.submit(time.sleep, 2)
        futures = chain(fleet, fleet.submit(lambda _: 0, gate), [None] * 20)
        first, late, last = (fleet.explain(futures[n])[0] for n in (0, 15, 19))
        assert first.tail_s > 3 * late.tail_s > 0 == last.tail_s
        assert futures[-1].result(60) == 20
        with pytest.raises(passport.PassportError, match="has ended"):
            fleet.explain(futures[0])

    def test_explain_counts_moving_a_future_s_result(self, fleet):
        made = fleet.submit(np.ones, 2**22)
        made.exception(60)
        copies_s = {v.node: v.copy_s for v in fleet.explain(np.sum, made) if v.consumes}
        assert copies_s.pop(made.placement.node) + 0.01 < copies_s.popitem()[1]

    def test_explain_sizes_a_future_as_its_value(self, fleet):
        task, number = passport.task("dense_linear", size=lambda n: n)(abs), fleet.submit(abs, 2048)
        number.result(60)
        assert fleet.explain(task, number)[0].compute_s == fleet.explain(task, 2048)[0].compute_s

    def test_a_reused_buffer_of_another_library_is_copied(self, fleet):
        @passport.task(setup=lambda device: np.zeros(20_000))
        def fill(scratch, number):
            scratch[:] = number
            return pa.array(scratch)

        for _ in range(4):
            assert [array[0].as_py() for array in fleet.map(fill, range(24))] == list(range(24))

    def test_an_error_that_was_passed_on_keeps_no_frame_alive(self, fleet):
        def request():
            frames.add(local := threading.Event())
            failed = fleet.submit(step, fleet.submit(time.sleep, 0.1), "raise")
            with contextlib.suppress(KeyError):
                fleet.submit(step, failed).result(60)
            assert not local.is_set()

        frames = weakref.WeakSet()
        request()
        eventually(lambda: gc.collect() >= 0 and not frames, 5)

    def test_a_dropped_future_still_runs_and_calls_back(self, fleet):
        called = threading.Event()
        first = fleet.submit(step, 0, "slow")
        second = fleet.submit(step, first)
        fleet.explain(abs, 1)  # so the Fleet has seen both
        first.add_done_callback(lambda future: future.result() == 1 and called.set())
        del first
        assert second.result(30) == 2 and called.wait(10)

    @pytest.mark.parametrize("seed", range(2))
    def test_generated_graphs_give_the_serial_answers(self, fleet, seed):
        def combine(size, *inputs):
            return np.full(size, sum(np.ravel(x)[-1] for x in inputs) % 1009 + 1) if size else len(inputs)

        draw, live, tasks = random.Random(seed), [(1, 1)], [combine] * 9 + [passport.task(retries=0)(combine)]
        for _ in range(600):
            futures, values = zip(*draw.choices(live, k=draw.randint(1, 3)), strict=True)
            size = draw.choice([0, 3, 3, 3, 20_000])
            live.append((fleet.submit(draw.choice(tasks), size, *futures), combine(size, *values)))
            if len(live) > 5:
                live.pop(0)
        for future, right in live:
            np.testing.assert_array_equal(future.result(60), right)


def test_a_chain_does_not_keep_other_lanes_closed(swept):
    with passport.Fleet() as fleet:
        chain(fleet, 0, [None] * 8)[-1].result(60)
        futures = chain(fleet, 0, [None] * 10_000)
        futures[100].result(60)
        assert fleet.submit(abs, -1).result(60) == 1 and not futures[7000].done()
        fleet.shutdown(cancel_futures=True)


@pytest.mark.parametrize("shape", ["chain", "batch"])
def test_tasks_that_a_lane_hands_back_can_be_cancelled(swept, shape):
    def submit(fates):
        return chain(fleet, 0, fates) if shape == "chain" else [fleet.submit(nap, fate) for fate in fates]

    def nap(fate):
        time.sleep(bool(fate))

    fleet = passport.Fleet(max_cpus=1)
    for _ in range(2):
        submit([None] * 30)[-1].result(60)
    futures = submit([None] * 3 + ["slow"] * 30)
    eventually(futures[4].running)
    fleet.shutdown(cancel_futures=True)
    assert sum(future.cancelled() for future in futures) >= 28


def test_no_value_outlives_its_future_once_the_fleet_has_ended(swept):
    def stored():
        gc.collect()
        return {ref.hex() for ref in gc.get_objects() if isinstance(ref, ray.ObjectRef)}

    with passport.Fleet() as fleet:
        futures = chain(fleet, np.zeros(20_000), [None] * 40)
    refs = {future.ref().hex() for future in futures}
    assert refs <= stored()
    del futures
    eventually(lambda: not refs & stored(), 5)
