"""The planner and its learning, on simulated devices."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from passport.cost import Source, Work
from passport.placement import Fastest, Planner, Threshold
from passport.placement import messages as m
from passport.placement.explain import explain, planner_with
from passport.placement.simulation import device, simulate

BOTH = ("cpu", "gpu")


def work(kind, **facts):
    return Work(kind, "", kind, size=1, **facts)


def run(table, tasks, planner=None, lanes=None, real=None, open_s=0.0, **facts):
    """`table` is device -> kind -> seconds. `tasks` are kinds or Works, alone or with their arrival."""
    tasks = [task if type(task) is tuple else (0.0, task) for task in tasks]
    tasks = [(at, work(task) if isinstance(task, str) else task) for at, task in tasks]
    devices = [
        (device(name, times, **facts.get(name, {})), (lanes or {}).get(name, 1))
        for name, times in table.items()
    ]
    real = real or (lambda n, on, now: table[on][tasks[n][1].function])
    return simulate(planner or Planner(), devices, tasks, real, open_s)


def test_each_device_takes_what_it_is_relatively_best_at():
    outcome = run({"new": {"a": 1, "b": 1}, "old": {"a": 5, "b": 1.1}}, ["a", "b"] * 40)
    assert set(outcome.devices[::2]) == {"new"} and outcome.makespan_s < 43.1


def test_a_slow_device_declines_what_ends_sooner_by_waiting():
    assert run({"fast": {"a": 1}, "slow": {"a": 10}}, ["a"] * 5).makespan_s == 5


def test_no_task_starves_under_a_stream_of_better_ones():
    stream = [(0.1 + 0.45 * n, "b") for n in range(3000)]
    outcome = run({"x": {"a": 50, "b": 1}, "y": {"a": 50, "b": 1}}, [*["b"] * 9, (0.05, "a"), *stream])
    assert outcome.ends[9] < 0.2 * outcome.makespan_s


def test_a_wrong_class_costs_a_short_warm_up():
    truth = {"x": 8.0, "y": 1.0}
    tasks = [(9.0 * n, "a") for n in range(120)]
    outcome = run({"x": {"a": 1}, "y": {"a": 4}}, tasks, real=lambda n, on, now: truth[on])
    assert outcome.devices[0] == "x" and outcome.devices[35:].count("x") <= 3


def test_a_device_that_turns_slow_loses_its_work_and_gets_it_back():
    def real(n, on, now):
        return 2.0 if on == "y" else 6.0 if 100 <= n < 200 else 1.0

    devices = run({"x": {"a": 1}, "y": {"a": 2}}, [(7.0 * n, "a") for n in range(300)], real=real).devices
    assert (
        devices[:100].count("x") > 90 and devices[106:200].count("y") > 80 and devices[250:].count("x") > 44
    )


def test_what_was_learned_carries_over():
    first, second, table = Planner(), Planner(), {"x": {"a": 1}, "y": {"a": 4}}
    run(table, ["a"] * 30, first, real=lambda n, on, now: {"x": 8.0, "y": 1.0}[on])
    second.estimator.recall(first.estimator.unsaved())
    assert run(table, ["a"], second).devices == ["y"]


def test_tiny_tasks_are_batched_only_once_they_were_timed():
    planner = planner_with([device("x", {"a": 1e-5})], None, [])
    tasks = [m.Submitted(n, work("a")) for n in range(1000)]
    (first,) = planner.handle([m.LaneChanged(("x", 0), m.LaneState.READY), *tasks], 0)
    later = planner.handle([m.Finished(first, (m.Timing(work("a"), 1e-5),))], 1)
    assert len(first.tickets) == 1 and len(later[0].tickets) > 100


def test_a_task_prefers_the_node_that_holds_its_input():
    near = work("a", sources=(Source(10**9, frozenset(["y"])),))
    assert run({"x": {"a": 0.1}, "y": {"a": 0.2}}, [near]).devices == ["y"]


@pytest.mark.parametrize(
    "policy, facts, expected",
    [
        (Threshold(), {"size": 1024}, "g"),
        (Threshold(), {"size": 1023}, "c"),
        (Threshold(), {"size": 2**30, "kernel_class": "fft"}, "c"),
        (Threshold(elements=4, gpu="h"), {"size": 2}, "h"),
        (Threshold(), {"size": 1, "forced": "h"}, "h"),
        (Fastest(), {"size": 4096}, "g"),
        (Fastest(), {"size": 4096, "forced": "cpu"}, "c"),
    ],
)
def test_policies(policy, facts, expected):
    table = {name: {"dense_linear": s, "fft": s} for name, s in (("c", 3), ("g", 1), ("h", 1000))}
    task, gpu = work("dense_linear", devices=BOTH)._replace(**facts), {"device_kind": "gpu"}
    assert set(run(table, [task] * 9, Planner(policy=policy), g=gpu, h=gpu).devices) == {expected}


def test_explain_gives_times_or_reasons():
    profiles = [device(n, {"fft": s}) for n, s in (("x", 1), ("y", 3))]
    profiles.append(device("z", {"fft": 0.1}, state="quarantined"))
    x, y, z = explain(planner_with(profiles, None, []), work("fft"))
    assert (x.chosen, x.queue_s, x.basis) == (True, 0, "measured")
    assert (y.reason, z.reason, z.finish_s) == ("finishes 3× later", "quarantined", None)
    assert explain(planner_with(profiles, None, [work("fft")] * 40), work("fft"))[0].queue_s > 25


SECONDS = st.floats(1e-5, 10)
TASKS = st.tuples(st.floats(0, 5), st.sampled_from("ab"), st.integers(1, 4), st.sampled_from([0, 0, 6, 11]))


@given(
    st.lists(st.tuples(SECONDS, SECONDS, st.integers(1, 3)), min_size=1, max_size=4),
    st.lists(TASKS, min_size=1, max_size=40),
    st.sampled_from([0, 0.5]),
)
def test_every_task_runs_once_within_its_device_or_is_refused(fleet, drawn, open_s):
    table = {str(i): {"a": a, "b": b} for i, (a, b, _) in enumerate(fleet)}
    lanes = {str(i): count for i, (*_, count) in enumerate(fleet)}
    tasks = [(at, work(kind, cores=cores, memory_bytes=size)) for at, kind, cores, size in sorted(drawn)]
    starts, calls = {}, Counter()

    def real(n, on, now):
        starts[n], calls[n] = now, calls[n] + 1
        return table[on][tasks[n][1].function]

    outcome = run(table, tasks, None, lanes, real, open_s, **{name: {"memory_bytes": 10} for name in table})
    for n, (at, task) in enumerate(tasks):
        fits = task.cores <= max(lanes.values()) and task.memory_bytes <= 10
        assert (calls[n], n in outcome.rejected) == (fits, not fits)
        if fits:
            assert at <= starts[n] < math.inf
            here = [k for k in starts if outcome.devices[k] == outcome.devices[n]]
            together = [tasks[k][1] for k in here if starts[k] <= starts[n] < outcome.ends[k]]
            assert sum(t.cores for t in together) <= lanes[outcome.devices[n]]
            assert sum(t.memory_bytes for t in together) <= 10


def test_news_of_a_lane_overrides_an_order_that_it_crossed():
    planner = planner_with([device("x", {"a": 1})], None, [])
    planner.handle([m.LaneChanged(("x", 0), m.LaneState.READY)], 0)
    crossing = [m.Capacity("x", 0, 1), m.LaneChanged(("x", 0), m.LaneState.OPENING)]
    assert planner.handle(crossing, 1) == []
    assert planner.handle([m.LaneChanged(("x", 0), m.LaneState.READY)], 2) == [m.Close(("x", 0))]


def test_cpus_leave_long_tasks_alone_while_a_gpu_tries_one():
    task = work("a", devices=BOTH)

    def real(n, on, now):
        return 2.0 if on == "cpu" else 0.02

    table, facts = {"cpu": {"a": 2}, "gpu": {"a": 1}}, {"gpu": {"device_kind": "gpu"}}
    tasks = [task._replace(forced="cpu"), *[(10.0, task)] * 16]
    assert run(table, tasks, lanes={"cpu": 16}, real=real, **facts).makespan_s < 10.5


def test_one_functions_surprises_leave_the_estimates_of_others_alone():
    planner = planner_with([device(n, {"a": s, "b": s}) for n, s in (("x", 0.02), ("y", 0.1))], None, [])
    estimator = planner.estimator
    before = estimator.estimate(work("b")).compute_s
    for seconds in [0.02] * 20 + [0.5] * 6:
        for index in (0, 1)[: 1 + (seconds < 0.1)]:
            estimator.observe(work("a"), index, seconds, 1, False, 0)
    assert estimator.estimate(work("a")).compute_s[0] > 0.2
    assert (estimator.estimate(work("b")).compute_s == before).all() and not estimator.laggards()
    estimator.observe(work("a"), 1, 0.02, 1, False, 0)  # it is as quick as ever elsewhere
    assert list(estimator.laggards()) == [0]


def test_a_name_that_covers_unlike_work_casts_no_doubt_on_a_device():
    estimator = planner_with([device(n, {"a": 0.02}) for n in "xy"], None, []).estimator
    mixed = work("a")._replace(is_mixed=True)
    for index, seconds in [(0, 0.02), (1, 0.02)] * 20 + [(0, 0.5)] * 6 + [(1, 0.02)]:
        estimator.observe(mixed, index, seconds, 1, False, 0)
    assert estimator.estimate(mixed).compute_s[0] > 0.2 and not estimator.laggards()


def test_priority_beats_both_advantage_and_age():
    tasks = [work("a")] * 100 + [(0.5 + 0.9 * n, work("b", priority=1)) for n in range(400)]
    outcome = run({"x": {"a": 1, "b": 1}}, tasks)
    assert max(outcome.ends[100:]) < sorted(outcome.ends[:100])[1]


def test_a_new_device_takes_the_place_of_a_departed_one():
    planner = planner_with([device("head", {"a": 9})], None, [])
    for n in range(50):
        name = f"n{n}"
        events = [m.DeviceUp(device(name, {"a": 1}), 1, 0), m.LaneChanged((name, 0), m.LaneState.READY)]
        (sent,) = [i for i in planner.handle([*events, m.Submitted(n, work("a"))], n) if type(i) is m.Run]
        assert sent.lane == (name, 0)
        planner.handle(
            [m.DeviceDown(name, "left", True, True), m.LaneChanged(sent.lane, m.LaneState.CLOSED)], n
        )
    assert len(planner.pools.all) == len(planner.estimator.profiles) == 2


def test_no_task_starves_while_lanes_are_never_idle():
    stream = [(0.001 + 0.009 * n, "b") for n in range(3000)]
    outcome = run({"x": {"a": 0.5, "b": 0.01}}, [*["b"] * 9, *stream[:20], (0.2, "a"), *stream[23:]])
    assert outcome.ends[29] < 0.2 * outcome.makespan_s


@given(st.lists(st.tuples(st.sampled_from("pppwtlor"), st.integers(0, 9)), max_size=60))
def test_the_queue_gives_out_each_ticket_once_and_the_most_urgent_first(moves):
    backlog, tails = planner_with([device("x", {"a": 1})], None, []).backlog, {}
    sort = backlog.quote(work("a"))
    for ticket, (move, number) in enumerate(moves):
        if move == "p":
            tails[ticket] = number
            backlog.push(ticket, work("a"), number)
        elif move == "o" and tails:
            backlog.promote(sort, number)
        elif move == "r" and not sort.overdue:
            tails = {each: each * number % 7 for each in tails}
            backlog.revise(lambda each, its_work, tails=tails: (its_work, tails[each]))
        elif move == "w" and tails:
            backlog.withdraw(gone := list(tails)[number % len(tails)])
            del tails[gone]
        elif move in "tl" and tails:
            in_order = move == "t" and not sort.overdue
            ((_, _, taken),) = backlog.take(sort, 1, move == "t")
            assert not in_order or taken == max(tails, key=tails.get)
            del tails[taken]
        assert backlog.total == len(tails) and sort.overdue <= len(sort.queue)
    assert not tails or {entry[2] for entry in backlog.take(sort, sort.count)} == tails.keys()
