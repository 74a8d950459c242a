"""Simulated workloads that between them call on every mechanism of the planner.

A scenario takes a new planner and a random generator. It returns seconds: a makespan, or a mean latency.
"""

from functools import partial

import numpy as np

from benchmarks import simulated_graphs as graphs
from benchmarks import simulated_shapes as shapes
from benchmarks.simulated_fleet import SimulatedFleet
from benchmarks.simulated_shapes import MB, chains
from benchmarks.simulation import bound_s, fleets
from passport.cost import Work
from passport.placement.simulation import device, simulate

CALL_S = 150e-6


def work(kind, **facts):
    return Work(kind, "", kind, size=1, devices=("cpu", "gpu"), **facts)


def play(planner, table, lanes, tasks, real_s=None, **options):
    """`table` is device -> kind -> the seconds in its passport. A device named gpu is one."""
    devices = [
        (device(name, times, device_kind="gpu" if name == "gpu" else "cpu", memory_bytes=100), lanes[name])
        for name, times in table.items()
    ]
    real_s = real_s or (lambda n, on, now: table[on][tasks[n][1].function])
    return np.array(simulate(planner, devices, tasks, real_s, **{"call_s": CALL_S} | options).ends)


def latency_s(ends, tasks):
    return float(np.mean(ends - [at for at, _ in tasks]))


def measured_mix(lanes, mean_s, deviation, count, load, planner, random):
    """Estimates are off by up to 20%. With a `load` tasks stream in; else they come at once."""
    kinds = random.integers(len(mean_s), size=count)
    real_s = mean_s[kinds] * np.exp(deviation[kinds] * random.normal(size=(count, 1)))
    guess_s = mean_s * 1.2 ** random.uniform(-1, 1, mean_s.shape)
    gap_s = load and bound_s(np.bincount(kinds, minlength=len(mean_s)), lanes, mean_s) / count / load
    arrivals = np.cumsum(random.exponential(gap_s, count))
    tasks = [(at, work(str(kind))) for at, kind in zip(arrivals.tolist(), kinds, strict=True)]
    table = {str(d): {str(kind): s for kind, s in enumerate(guess_s[:, d])} for d in range(len(lanes))}
    lanes = {str(d): int(n) for d, n in enumerate(lanes)}
    ends = play(planner, table, lanes, tasks, lambda n, on, now: real_s[n, int(on)], call_s=0)
    return latency_s(ends, tasks) if load else ends.max()


def alike(on, lanes, seconds, count, planner, random):
    return play(planner, {on: {"a": seconds}}, {on: lanes}, [(0, work("a"))] * count).max()


def uneven(planner, random):
    """One task in twenty takes a hundred times longer."""
    real_s = np.where(random.random(600) < 0.05, 0.02, 0.0002)
    return play(planner, {"x": {"a": 1e-3}}, {"x": 8}, [(0, work("a"))] * 600, lambda n, *_: real_s[n]).max()


def closed_lanes(gap_s, count, planner, random):
    """Cores take a second to open, and a GPU that is ten times quicker takes five."""
    tasks = [(gap_s * n, work("a")) for n in range(count)]
    table, open_s = {"cpu": {"a": 0.1}, "gpu": {"a": 0.01}}, {"cpu": 1, "gpu": 5}
    return latency_s(play(planner, table, {"cpu": 4, "gpu": 1}, tasks, open_s=open_s, tick_s=0.02), tasks)


def needy(needs, planner, random):
    """A third of the tasks need several cores, or much memory."""
    tasks = [(0, work("a", **needs) if random.random() < 1 / 3 else work("b")) for _ in range(120)]
    table = {"x": {"a": 1, "b": 0.5}, "y": {"a": 2, "b": 1}}
    spread = random.uniform(0.7, 1.3, len(tasks))
    return play(
        planner, table, {"x": 6, "y": 6}, tasks, lambda n, on, _: table[on][tasks[n][1].function] * spread[n]
    ).max()


def wide_in_a_stream(planner, random):
    """The latency of a task that needs all four cores."""
    tasks = [(at, work("b")) for at in np.cumsum(random.exponential(0.3, 400)).tolist()]
    tasks.insert(50, (tasks[50][0], work("a", cores=4)))
    return play(planner, {"x": {"a": 1, "b": 1}}, {"x": 4}, tasks)[50] - tasks[50][0]


def long_in_a_stream(planner, random):
    """The latency of a long task, while short ones come faster than they end."""
    tasks = [(at, work("b")) for at in np.cumsum(random.exponential(0.45, 1000)).tolist()]
    tasks.insert(200, (tasks[200][0], work("a")))
    return play(planner, {"x": {"a": 20, "b": 1}}, {"x": 2}, tasks)[200] - tasks[200][0]


def stall(planner, random):
    """One task takes a hundred times longer, on the quick device."""
    tasks, table = [(0.5 * n, work("a")) for n in range(60)], {"x": {"a": 0.1}, "y": {"a": 0.4}}
    ends = play(
        planner,
        table,
        {"x": 1, "y": 1},
        tasks,
        lambda n, on, _: table[on]["a"] * 100 ** (n == 20),
        tick_s=0.02,
    )
    return latency_s(ends, tasks)


def wrong_class(planner, random):
    """The device that the passports favour is in truth the slower."""
    tasks, table = [(9.0 * n, work("a")) for n in range(120)], {"x": {"a": 1}, "y": {"a": 4}}
    return latency_s(play(planner, table, {"x": 1, "y": 1}, tasks, lambda n, on, _: 8 ** (on == "x")), tasks)


def underrated_gpu(planner, random):
    """It is guessed to be twice as quick as a core, and is a hundred times."""
    tasks, table = [(0, work("a", forced="cpu")), *[(10, work("a"))] * 16], {"cpu": {"a": 2}, "gpu": {"a": 1}}
    ends = play(planner, table, {"cpu": 16, "gpu": 1}, tasks, lambda n, on, _: 2 if on == "cpu" else 0.02)
    return ends.max() - 10


def made_up_graph(devices, steps, planner, random, **options):
    return shapes.end_s(shapes.play(devices, steps, planner, random, **options))


def pairs(planner, random):
    """Not seconds: the most bytes that wait in one node's store."""
    steps = chains(120, ["make", "sum"], 48 * MB, given=False)
    return max(shapes.play(shapes.UNLIKE, steps, planner, random, calibrated=False).peak_bytes.values())


def measured_graph(devices, spreads, steps, planner, random):
    real_s = graphs.draw(devices, spreads, steps, random)
    return graphs.makespan_s(partial(SimulatedFleet, planner=planner), devices, steps, real_s)


def scenarios(folder):
    found = {}
    for name, *fleet in fleets(folder):
        found[f"{name}, batch of 100"] = partial(measured_mix, *fleet, 100, 0)
        found[f"{name}, batch of 1,500"] = partial(measured_mix, *fleet, 1500, 0)
        for load in (0.5, 0.8):
            found[f"{name}, stream at load {load}"] = partial(measured_mix, *fleet, 1500, load)
    for (name, graph, size_bytes), *machine in graphs.machines(folder):
        if size_bytes == 4 * 960**2:
            found[f"{name}, {graph}"] = partial(
                measured_graph, *machine, graphs.GRAPHS[graph](14, size_bytes)
            )
    many = chains(24, shapes.STEPS, 64 * MB)
    return found | {
        "a long chain": partial(made_up_graph, shapes.ARRAYS, chains(1, ["map"] * 100, 64 * MB)),
        "chains, first run": partial(
            made_up_graph, shapes.ARRAYS, many, calibrated=False, guesses=shapes.ARRAY_GUESSES
        ),
        "a GPU on another node": partial(
            made_up_graph, shapes.APART, chains(4, ["load", "sum"], 64 * MB, False)
        ),
        "Cholesky on a GPU and cores": partial(made_up_graph, shapes.TILES, graphs.cholesky(12, 32 * MB)),
        "bytes stored by pairs": pairs,
        "tasks of 20 µs on cores": partial(alike, "cpu", 4, 20e-6, 5000),
        "tasks of 5 ms on cores": partial(alike, "cpu", 4, 5e-3, 400),
        "tasks of 0.3 ms on a GPU": partial(alike, "gpu", 1, 3e-4, 5000),
        "uneven short tasks": uneven,
        "a burst on closed lanes": partial(closed_lanes, 0, 200),
        "a trickle on closed lanes": partial(closed_lanes, 0.5, 400),
        "tasks of four cores": partial(needy, {"cores": 4}),
        "tasks of much memory": partial(needy, {"memory_bytes": 60}),
        "a wide task in a stream": wide_in_a_stream,
        "a long task in a stream": long_in_a_stream,
        "a stalled task": stall,
        "a wrong class": wrong_class,
        "an underrated GPU": underrated_gpu,
    }
