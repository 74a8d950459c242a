"""The planner on graphs of tasks, on simulated machines."""

import itertools
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import simulated_shapes as shapes
from benchmarks.simulated_fleet import SimulatedFleet
from benchmarks.simulated_graph_peers import PEERS
from benchmarks.simulated_graphs import cholesky, draw, lower_bound_s, lu
from benchmarks.simulated_machine import Device, Machine, Step
from benchmarks.simulated_shapes import MB, chains, end_s, play
from passport.cost import Estimator, Work
from passport.placement import Planner
from passport.placement import messages as m
from passport.placement.critical_path import CriticalPath
from passport.placement.explain import explain, explain_chain, planner_with
from passport.placement.lanes import READY
from passport.placement.simulation import device
from passport.placement.tuning import Tuning
from passport.placement.values import State, Value

A = Work("a", "", "a", size=1, devices=("cpu", "gpu"))


def reader_of(*inputs):
    task = Value(inputs=inputs)
    for value in inputs:
        value.readers[task] = None
    return task


def devices_of(machine, kind=None):
    ran = machine.ran.items()
    return {machine.device_of(lane).name for n, (lane, *_) in ran if kind in (None, machine.steps[n].kind)}


def test_the_longest_path_starts_first():
    steps = [Step("a")] * 10 + chains(1, ["a"] * 10, 8, given=False)
    assert end_s(play([Device("x", 2, {"a": 1})], steps)) < 10.1


def test_a_slow_device_takes_only_what_the_graph_can_wait_for():
    steps = chains(1, ["a"] * 20, 8, given=False) + [Step("a")] * 4
    machine = play([Device("quick", 1, {"a": 1}), Device("slow", 1, {"a": 4})], steps)
    assert end_s(machine) < 20.1 and devices_of(machine) == {"quick", "slow"}


@pytest.mark.parametrize("submit_s", [0, 1e-4])
@pytest.mark.parametrize("sum_s", [0.02, 0.5])
def test_consumers_run_before_more_producers(submit_s, sum_s):
    nodes = shapes.two_nodes({"make": 0.3, "sum": sum_s}, {"make": 0.11, "sum": sum_s})
    steps = chains(120, ["make", "sum"], 48 * MB, given=False)
    machine = play(nodes, steps, calibrated=False, submit_s=submit_s)
    assert max(machine.peak_bytes.values()) < 500 * MB and devices_of(machine) == {"slow", "quick"}


def test_a_result_is_made_near_its_reader():
    machine = play(shapes.APART, chains(4, ["load", "sum"], 64 * MB, given=False))
    assert devices_of(machine, "load") == {"cpu"}
    assert devices_of(play(shapes.APART, chains(4, ["load", "sum"], 8, given=False)), "load") == {"far"}


@pytest.mark.parametrize("first_run", [False, True])
@pytest.mark.parametrize(
    "devices, steps",
    [
        (shapes.TILES, cholesky(8, 32 * MB)),
        (shapes.TILES, lu(6, 32 * MB)),
        (shapes.ARRAYS, chains(24, shapes.STEPS, 64 * MB)),
        (shapes.ARRAYS, chains(1, ["map"] * 100, 64 * MB)),
    ],
    ids=["cholesky", "lu", "chains", "long chain"],
)
def test_cores_do_not_lengthen_a_graph_that_suits_the_gpu(devices, steps, first_run):
    cores, gpu = devices
    options = {"calibrated": False, "submit_s": 6e-5} if first_run else {}
    alone_s = end_s(play([cores._replace(lanes=0), gpu], steps, **options))
    if first_run:  # the passport flatters the cores
        options["guesses"] = [cores._replace(times_s={k: s / 10 for k, s in cores.times_s.items()}), gpu]
    assert end_s(play(devices, steps, **options)) < 1.03 * alone_s


def test_cores_that_feed_a_gpu_are_kept_busy():
    machine = play(
        shapes.ARRAYS,
        chains(96, ["load", "fft", "mix", "sum"], 16 * MB, given=False),
        random=np.random.default_rng(0),
    )
    assert end_s(machine) < 1.1 * 96 * 0.12 / 16


def test_a_chain_does_not_wait_for_the_caller():
    assert end_s(play(shapes.ARRAYS, chains(1, ["map"] * 100, 64 * MB))) < 0.105


def test_a_lane_is_not_sent_readers_at_which_another_has_the_advantage():
    nodes = shapes.two_nodes({"square": 0.2, "score": 0.02}, {"square": 0.03, "score": 0.02})
    machine = play(nodes, chains(24, ["square", "score"], MB, given=False))
    assert end_s(machine) < 1.15 * 24 * 0.03


def test_a_core_leaves_a_task_whose_input_takes_longer_to_leave_its_gpu():
    devices = shapes.card_and_cores({"make": (1.0, 5e-3), "sum": (0.002, 1e-3)})
    steps = chains(40, ["make", "sum"], 64 * MB, given=False)
    machine = play(devices, steps, Planner(tuning=Tuning(runs_ahead=0)))
    assert devices_of(machine, "sum") == {"gpu"}


def test_a_reader_is_not_estimated_anew_when_prices_move(monkeypatch):
    planner = planner_with([device("x", {"a": 1})], None, [])
    planner.backlog.quote(A)
    monkeypatch.delattr(Estimator, "estimate")
    planner.backlog.foresee_nothing()
    assert planner.backlog.quote(A).least_s == pytest.approx(1, rel=0.01)


def test_tasks_that_fail_silently_are_forgotten():
    planner, first = planner_with([device("x", {"a": 1})], None, []), Value()
    kept, dropped = reader_of(first), reader_of(first)
    planner.handle([m.Foreseen(kept, A), m.Foreseen(dropped, A)], 0)
    assert planner.path.remaining_s() == pytest.approx(2, rel=0.01)
    kept.state, watch = State.FAILED, weakref.ref(dropped)
    first.readers.clear()
    del dropped
    assert watch() is None
    planner.handle([], 1)
    assert (planner.path.foreseen, planner.path.remaining_s()) == (0, 0)


def test_a_growing_chain_is_walked_in_linear_time(monkeypatch):
    walked, walk = [], CriticalPath._walk
    monkeypatch.setattr(CriticalPath, "_walk", lambda path: (walked.append(path.foreseen), walk(path)))
    planner, chain = planner_with([device("x", {"a": 1e-3})], None, []), [Value()]
    for number in range(10_000):
        chain.append(reader_of(chain[-1]))
        planner.handle([m.Foreseen(chain[-1], A)], number * 5e-5)
    planner.handle([], 10)
    assert sum(walked) < 5 * len(chain)
    assert planner.path.tail_s(chain[0]) == pytest.approx(10, rel=0.05)


def test_a_graph_that_does_not_grow_is_seldom_walked(monkeypatch):
    walked, walk = [], CriticalPath._walk
    monkeypatch.setattr(CriticalPath, "_walk", lambda path: (walked.append(path.foreseen), walk(path)))
    play([Device("x", 1, {"a": 0.05})], chains(1, ["a"] * 200, 8, given=False))
    assert len(walked) < 50


def test_a_lane_is_opened_for_a_task_that_is_always_passed_over():
    planner, urgent, lane = Planner(), A._replace(priority=1), ("x", 0)
    events = [m.DeviceUp(device("x", {"a": 2e-3}), 2, 1.0), m.LaneChanged(lane, READY)]
    told = planner.handle([*events, m.Submitted(0, urgent)], 0)
    runs, told = told, planner.handle([m.Submitted("other", A._replace(solo=True))], 0)
    for step in range(1, 100):
        runs = planner.handle([m.Finished(runs[-1]), m.Submitted(step, urgent)], step * 2e-3)
        told += runs
        runs = [run for run in runs if type(run) is m.Run]
    assert m.Open(("x", 1)) in told


def test_a_task_with_no_size_yet_is_taken_to_be_like_the_last_of_its_function():
    planner, first = planner_with([device("x", {"a": 1})], None, []), Value()
    second, sized = reader_of(first), Work("f", size=50)
    planner.handle([m.Submitted(first, sized), m.Foreseen(second, Work("f"))], 0)
    assert planner.path.tail_s(first) == pytest.approx(planner.backlog.quote(sized).least_s)


def test_explain_shows_the_graphs_terms():
    planner = planner_with([device("x", {"a": 1}), device("y", {"a": 3})], None, [])
    x, y = explain_chain(planner, A, 5)
    assert (x.tail_s, x.slack_s, y.slack_s) == pytest.approx((5, 0, -2), abs=0.01)
    assert explain(planner, A)[0][-4:] == (0, 0, None, False)


def test_explain_shows_what_a_reader_loses():
    planner = planner_with([device("x", {"a": 1}), device("y", {"a": 1.1})], None, [])
    planner.estimator.observe(A, 0, 1, 1, False, 1.25e9)
    first = Value()
    planner.handle([m.Foreseen(reader_of(first), A._replace(forced="y"))], 0)
    y, x = explain(planner, A, first)
    assert (y.device_id, y.onward_s, x.onward_s) == ("y", 0, pytest.approx(1))


DRAWN = st.lists(
    st.tuples(st.sampled_from("ab"), st.sets(st.integers(0, 99), max_size=3)), min_size=1, max_size=30
)
SECONDS = st.fixed_dictionaries(dict.fromkeys("ab", st.floats(1e-4, 1)))


@settings(max_examples=30, deadline=None)
@given(DRAWN, SECONDS, SECONDS, st.sampled_from([0, 1e-3]))
def test_every_scheduler_keeps_to_the_graph_the_lanes_and_the_bound(drawn, on_core, on_gpu, submit_s):
    steps = [Step(None, (), MB)]
    for kind, inputs in drawn:
        steps.append(Step(kind, tuple({number % len(steps) for number in inputs}), MB))
    devices = [Device("cpu", 3, on_core), Device("g", 1, on_gpu, 1e9), Device("h", 1, on_gpu, 1e9)]
    real_s = draw(devices, [{"a": 0.2}] * 3, steps, 0)
    least_s = lower_bound_s(devices, steps, real_s)
    ours = [lambda machine: SimulatedFleet(machine, submit_s=submit_s, calibrated=not submit_s)]
    for scheduler in ours + [variants[-1] for variants in PEERS.values()]:
        machine = Machine(devices, steps, real_s.tolist())
        assert machine.run(scheduler(machine)) >= least_s * (1 - 1e-9)
        for task, (lane, began, ended) in machine.ran.items():
            assert np.isclose(ended - began, real_s[task, machine.lanes[lane]])
            assert all(machine.ran[value][2] <= began for value in steps[task].inputs if value)
        spans = sorted(machine.ran.values())
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))
