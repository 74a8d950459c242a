"""`summary`, `trace`, progress, and how a Fleet shows itself."""

import gc
import os
import queue
import random
import time
import weakref
from collections import Counter, defaultdict
from concurrent.futures import wait

import numpy as np
import pytest
import ray

import passport
from tests.clusters import eventually
from tests.traces import rows_of, spans_of, totals


def mix_quick(*inputs):
    return 1


def mix_large(*inputs):
    return np.zeros(20_000)


def mix_sleep(*inputs):
    time.sleep(0.01)


def mix_raise(*inputs):
    time.sleep(0.002)
    raise KeyError


class TestOneFleet:
    def test_the_summary_and_the_trace_agree_with_the_futures(self, fleet, tmp_path):
        draw, futures = random.Random(0), []
        for _ in range(1500):
            (function,) = draw.choices([mix_quick, mix_large, mix_sleep, mix_raise], [80, 12, 5, 3])
            inputs = [draw.choice(futures[-4:]) for _ in range(draw.choice([0, 0, 1, 2]) * bool(futures))]
            futures.append(fleet.submit(function, *inputs))
            if draw.random() < 0.02:
                futures[-1].cancel()
        wait(futures)
        counts, seconds, ran = defaultdict(Counter), Counter(), Counter()
        for future in futures:
            place = future.placement
            key = future.value.name, place and place.device_id
            if future.cancelled():
                counts[key] += {"cancelled": 1}
            else:
                counts[key] += {"tasks": 1, "failed": future.exception() is not None}
            if place and place.actual_s is not None:
                seconds[key] += place.actual_s
                ran[key] += 1
        rows = {(row["function"], row["device_id"]): row for row in rows_of(fleet, "mix_")}
        assert rows.keys() == counts.keys()
        for key, row in rows.items():
            assert +Counter({name: row[name] for name in ("tasks", "failed", "cancelled")}) == counts[key]
            if key in ran:
                assert row["compute_s"] + row["copy_s"] == pytest.approx(seconds[key]) and row["wait_s"] > 0
                assert row["compute_s"] >= 0.002 * ran[key] * key[0].endswith(("sleep", "raise"))
            else:
                assert row["compute_s"] is row["copy_s"] is row["wait_s"] is row["prediction_error"] is None
        spans = spans_of(fleet, tmp_path, "mix_")
        assert Counter((span["name"], span["args"]["device_id"]) for span in spans) == ran

    def test_steps_on_two_nodes_are_shown_in_order_and_with_their_waits(self, fleet, tmp_path):
        def step(_):
            time.sleep(0.02)

        devices, future, futures = [verdict.device_id for verdict in fleet.explain(step, 0)], None, []
        for n in range(10):
            futures.append(future := fleet.submit(passport.task(device=devices[n % 2])(step), future))
        future.result()
        spans = sorted(spans_of(fleet, tmp_path, ".step"), key=lambda span: span["ts"])
        assert [span["node"] for span in spans] == [future.placement.node for future in futures]
        assert all(spans[n]["end"] <= spans[n + 1]["ts"] and spans[n]["dur"] >= 20_000 for n in range(9))
        assert spans[-1]["args"]["wait_s"] > 0.1
        for row in rows_of(fleet, ".step"):
            places = [future.placement for future in futures if future.placement.node == row["node"]]
            actual_s, error_s = (sum(p.actual_s for p in places), sum(abs(p[4] - p[3]) for p in places))
            assert row["prediction_error"] == pytest.approx(error_s / actual_s)
            assert row["actual_to_predicted"] == pytest.approx(actual_s / sum(p.predicted_s for p in places))

    def test_tasks_that_ray_runs_and_batches_are_counted(self, fleet, tmp_path):
        @ray.remote(resources={"special": 0.1}, num_cpus=0)
        def by_ray(n):
            return 1 / n

        futures = [fleet.submit(by_ray, 1), fleet.submit(by_ray, 0)]
        assert vars(futures[1].exception()) == {} and futures[0].result() == 1
        (row,) = rows_of(fleet, "by_ray")
        assert (row["node"], row["tasks"], row["failed"]) == ("new", 2, 1) and row["compute_s"] > 0
        assert row["copy_s"] is row["prediction_error"] is None
        assert sorted(s["args"]["outcome"] for s in spans_of(fleet, tmp_path, "by_ray")) == ["ok", "raised"]

        def note_batch(rows):
            (tmp_path / f"batch-{time.time_ns()}").touch()
            return rows

        fleet.map_batches(note_batch, list(range(300)))
        counts = totals(fleet, "note_batch")  # a second run of slow rows may be cancelled
        assert 0 < counts["tasks"] <= len(list(tmp_path.glob("batch-*"))) <= counts.total()

    def test_a_callback_sees_its_own_task_and_nothing_of_the_user_is_kept(self, fleet):
        class Kept:
            def __call__(self, value):
                return value

        function, value, seen = Kept(), np.ones(3), queue.SimpleQueue()
        future = fleet.submit(passport.task(function), value)
        future.add_done_callback(lambda _: seen.put(totals(fleet, "Kept")))
        assert seen.get(timeout=30) == {"tasks": 1}
        refs = [weakref.ref(each) for each in (value, future, future.value, future.result())]
        del function, value, future
        eventually(lambda: gc.collect() >= 0 and not any(ref() is not None for ref in refs))

        def unsent(_):
            pass

        assert fleet.submit(unsent, (n for n in "")).exception()
        assert totals(fleet, "unsent") == {"tasks": 1, "failed": 1}

    def test_a_failed_setup_is_no_computing_and_any_name_can_be_shown(self, fleet):
        def never(state):
            pass

        never.__qualname__ = "odd\udcff"
        assert fleet.submit(passport.task(setup=lambda device: time.sleep(0.1) / 0)(never)).exception()
        assert [row["compute_s"] for row in fleet.summary().to_pylist() if "odd" in row["function"]] == [0]

    def test_progress(self, fleet, capsys):
        assert list(fleet.map(abs, range(50))) and not capsys.readouterr().err
        for run, last in (
            (lambda: list(fleet.map(abs, range(50), progress=True)), "abs: 100% 50/50"),
            (lambda: list(fleet.map(abs, iter(range(50)), progress=True)), "abs: 100% 50/50"),
            (lambda: fleet.map_batches(np.abs, np.ones(500), progress=True), "absolute: 100% 500/500"),
            (lambda: list(fleet.map_batches(list, iter(range(500)), progress=True)), "list: 100% 500/500"),
        ):
            run()
            out, err = capsys.readouterr()
            assert not out and "\r" not in err and err.splitlines()[-1].startswith(last)
        with pytest.raises(TypeError):
            list(fleet.map(abs, [1, "", 2], progress=True))
        assert "/3" in capsys.readouterr().err

    def test_bad_paths_are_named(self, fleet, tmp_path):
        for path, cause in (
            (tmp_path / "no/t.json", "No such file"),
            (tmp_path, "directory"),
            (3, "not 3"),
            (f"{tmp_path}/new/", "new/"),
        ):
            with pytest.raises(passport.PassportError, match=cause):
                fleet.trace(path)

    @pytest.mark.slow
    def test_crashes_and_timeouts(self, fleet, tmp_path):
        def crash_once(path):
            if not path.exists():
                path.touch()
                os._exit(1)

        def too_long():
            time.sleep(60)

        futures = fleet.submit(passport.task(timeout=0.2)(too_long)), fleet.submit(crash_once, tmp_path / "c")
        wait(futures)
        assert totals(fleet, "crash_once") == {"tasks": 1, "retried": 1}
        assert totals(fleet, "too_long") == {"tasks": 1, "failed": 1}
        assert sorted(s["args"]["outcome"] for s in spans_of(fleet, tmp_path, "crash_once")) == ["lost", "ok"]
        (span,) = spans_of(fleet, tmp_path, "too_long")
        assert span["args"]["outcome"] == "stopped" and span["dur"] >= 200_000
        assert rows_of(fleet, "too_long")[0]["compute_s"] is None

    def test_all_is_still_there_after_shutdown(self, fleet, unlike, tmp_path, capsys):
        def last(n):
            return n

        last.__qualname__ = "<b>last"
        fleet.map(last, iter(range(3000)), progress=True)
        fleet.shutdown()
        assert "3000/3000" in capsys.readouterr().err
        assert (
            totals(fleet, "<b>last")
            == {"tasks": len(spans_of(fleet, tmp_path, "<b>last"))}
            == {"tasks": 3000}
        )
        tasks = sum(fleet.summary()["tasks"].to_pylist())
        assert repr(fleet) == f"<Fleet: 2 nodes, 2 cores, 0 GPUs, {tasks:,} tasks done, shut down>"
        assert "&lt;b&gt;last" in fleet._repr_html_() and "<b>" not in fleet._repr_html_()
        for shown in (fleet, unlike.swept):
            assert "<td>old</td>" in shown._repr_html_() and "<td>new</td>" in shown._repr_html_()
