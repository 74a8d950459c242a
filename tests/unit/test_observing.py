"""The records behind `summary` and `trace` on simulated clocks, progress bars, and notebook tables."""

import json
import os
import random
import sys
import termios
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from passport.cluster.fleet import summary, timeline
from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.history import History
from passport.cluster.fleet.progress import Progress
from passport.cluster.tasks import messages as wire
from passport.model.records import Device, DeviceReport, Passport, SweepResult, Trouble
from passport.placement.values import Value
from tests.clusters import eventually
from tests.traces import read_spans

GPU = Placement("n", "GPU-1", "gpu", 0.01, None)


def record(history, place, offset, *runs):
    """Each run is a name, when it began, and its seconds of copying and of computing."""
    taken = [
        (Value(name=name), 0, (wire.VALUE, None, compute_s, copy_s + compute_s, 0, began), None)
        for name, began, copy_s, compute_s in runs
    ]
    history.ran_on_lane(place, 0, offset, taken)


def exported(history):
    return timeline.to_json(history.timeline.snapshot()._replace(began=0.0))


@pytest.mark.parametrize("drift", [0, 2e-4, -2e-4])
def test_spans_lie_where_they_ran_whatever_the_nodes_clocks_say(drift):
    history, draw, now, true = History(), random.Random(1), 1.0, {}
    for n in range(2000):
        node, skew_s = draw.choice([("a", -86_400.0), ("b", 3e6)])
        sent, arrived = now, now + 1e-4 + draw.expovariate(100)
        answered = arrived + draw.uniform(0, 0.2)
        now = answered + 1e-4 + draw.expovariate(1000)
        there = [(1 + drift) * at + skew_s for at in (arrived, answered)]
        offset = history.clocks.offset(node, sent, *there, now)
        record(history, GPU._replace(node=node), offset, (str(n), there[0], 0, there[1] - there[0]))
        true[str(n)] = sent, arrived, now
    for span in read_spans(exported(history)):
        sent, arrived, received = true.pop(span["name"])
        assert sent - 2e-6 <= span["ts"] / 1e6 <= span["end"] / 1e6 <= received + 2e-6
        assert span["ts"] / 1e6 == pytest.approx(arrived, abs=0.01 if drift else 3e-4)
    assert not true


def test_a_gpus_overlapping_calls_follow_each_other_and_its_side_lanes_count_for_it():
    history = History()
    offset = history.clocks.offset("n", 0, 0, 9, 9)
    # The host launches b and c while a computes. The input of d was on its way all along.
    record(history, GPU, offset, ("a", 1, 0, 1), ("b", 1.25, 0, 2), ("a", 1.5, 0, 1), ("d", 0.5, 4.5, 1))
    record(history, GPU._replace(device_id="GPU-1 (side lanes)"), offset, ("d", 1, 0, 2))
    spans = [(s["track"], s["name"], s["ts"] / 1e6, s["end"] / 1e6) for s in read_spans(exported(history))]
    main = [("a", 1, 2), ("b", 2, 4), ("a", 4, 5), ("d", 5, 6)]
    assert spans == [*(("GPU-1, lane 0", *span) for span in main), ("GPU-1, side lane 0", "d", 1, 3)]
    table = summary.to_table(history.totals.snapshot()).to_pydict()
    assert (table["compute_s"], table["copy_s"]) == ([2, 2, 3], [0, 0, 4.5])
    assert table["actual_to_predicted"] == [None, None, 200]  # a mixed batch has only a mean prediction


def test_memory_is_bounded_and_counts_stay_exact(monkeypatch):
    monkeypatch.setattr(summary, "MOST_ROWS", 20)
    monkeypatch.setattr(timeline, "MOST_SPANS", 50)
    history = History()
    for n in range(1000):
        place = GPU._replace(device_id=f"GPU-{n // 10}")
        record(history, place, history.clocks.offset("n", n, n, n + 1, n + 1), (f"f{n}", n, 0, 1))
        history.ended(f"f{n}", place, False)
    table = summary.to_table(history.totals.snapshot()).to_pydict()
    assert len(table["tasks"]) == 41 and sum(table["tasks"]) == sum(table["compute_s"]) == 1000
    trace = exported(history)
    assert {span["name"] for span in read_spans(trace)} == {f"f{n}" for n in range(950, 1000)}
    assert json.loads(trace)["otherData"]["dropped_spans"] == 950 and b"950 older spans were dropped" in trace


def test_nothing_has_run():
    history = History()
    assert read_spans(exported(history)) == [] and b"were dropped" not in exported(history)
    assert summary.to_table([]).schema.field("tasks").type == "int64"


def test_a_terminal_gets_one_line_that_keeps_up_and_ends_with_the_fleet(monkeypatch):
    (screen, ours), shown, fleet = os.openpty(), bytearray(), SimpleNamespace(is_open=True)
    termios.tcsetwinsize(ours, (24, 80))
    os.set_blocking(screen, False)
    with open(ours, "w") as terminal, open(screen, "rb", buffering=0) as reader:
        monkeypatch.setattr(sys, "stderr", terminal)
        progress = Progress("module.work", "task", lambda: fleet.is_open)
        progress.start(float("inf"))
        progress.count(7)
        eventually(lambda: shown.extend(reader.read() or b"") or b"\rwork: 7 tasks" in shown)
        assert b"\n" not in shown
        fleet.is_open = False
        eventually(lambda: shown.extend(reader.read() or b"") or shown.endswith(b"\n"))
        eventually(lambda: all(thread.name != "passport-progress" for thread in threading.enumerate()))


def test_a_sweep_of_a_thousand_nodes_shows_its_troubles_briefly_and_as_text():
    def passport(n):
        device = Device(device_id=f"d{n}", device_kind="cpu", device_model="<script>" * 120)
        return Passport(sweep_id="s", node=f"n{n}", reports=(DeviceReport(device=device),))

    result = SweepResult(
        sweep_id="s",
        panel="<i>",
        whole_cluster=True,
        store_host="",
        store_path="",
        started_at=datetime.now(UTC),
        nodes=1000,
        passports=tuple(map(passport, range(1000))),
        troubles=tuple(
            Trouble(node=f"n{n}", device_id=f"d{n}", status="degraded", reason="<b>" * 999)
            for n in range(900, 1000)
        ),
    )
    html = result._repr_html_()
    assert len(html) < 100_000 and not any(tag in html for tag in ("<script>", "<b>", "<i>"))
    assert html.index("n900") < html.index("and 950 more") and "<td>n0</td>" not in html
    assert len(repr(result)) < 3000 and "troubles: 100" in repr(result) and "and 90 more" in str(result)
