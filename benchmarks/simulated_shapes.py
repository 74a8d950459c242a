"""Small simulated machines and graphs for them, with made-up times of a realistic order."""

import numpy as np

from benchmarks.simulated_fleet import SimulatedFleet
from benchmarks.simulated_machine import Device, Machine, Step

MB = 10**6
LATENCY_S = 0.4e-3  # of a message, each way


def card_and_cores(times_s, cores=16):
    """`times_s` is by kind: on a core, and on the GPU if it can run there."""
    on_gpu = {kind: pair[1] for kind, pair in times_s.items() if len(pair) > 1}
    return [
        Device("cpu", cores, {kind: pair[0] for kind, pair in times_s.items()}),
        Device("gpu", 1, on_gpu, 50e9),
    ]


def two_nodes(slow_s, quick_s):
    return [Device("slow", 1, slow_s, None, "head"), Device("quick", 1, quick_s, None, "worker")]


def chains(count, kinds, size_bytes, given=True):
    """Each ends in a number."""
    steps = []
    for _ in range(count):
        steps.append(Step(None if given else kinds[0], (), size_bytes))
        for kind in kinds[not given :]:
            steps.append(Step(kind, (len(steps) - 1,), size_bytes))
        steps[-1] = steps[-1]._replace(size_bytes=8)
    return steps


def tree(leaves, leaf, join, size_bytes):
    steps = [Step(leaf, (), size_bytes) for _ in range(leaves)]
    return steps + [Step(join, (2 * n, 2 * n + 1), size_bytes) for n in range(leaves - 1)]


def play(devices, steps, planner=None, random=None, **options):
    """The machine after the run. With `random`, times vary by a tenth."""
    real_s = np.array([[each.times_s.get(step.kind, np.inf) for each in devices] for step in steps])
    if random:
        real_s *= random.uniform(0.9, 1.1, (len(steps), 1))
    machine = Machine(devices, steps, real_s.tolist())
    machine.run(SimulatedFleet(machine, planner, **{"latency_s": LATENCY_S} | options))
    return machine


def end_s(machine):
    return max(end for *_, end in machine.ran.values())


STEPS = ["map", "fft", "mix", "map", "sum"]
# Tiles of 2048² in float64, and arrays of 64 MB.
TILES = card_and_cores(
    {"potrf": (0.1, 3e-3), "getrf": (0.3, 8e-3)}
    | dict.fromkeys(("gemm", "syrk", "trsm", "trsm_ll", "trsm_ru"), (0.2, 1e-3))
)
ARRAYS = card_and_cores(
    {"load": (0.12,), "map": (0.05, 1e-3), "fft": (0.3, 2e-3), "mix": (0.1, 1e-3), "sum": (0.01, 3e-4)}
)
UNLIKE = two_nodes({"make": 0.1, "sum": 0.02, "join": 0.04}, {"make": 0.03, "sum": 0.015, "join": 0.02})
# A passport times a tuned kernel on a core, which a NumPy expression is far from.
ARRAY_GUESSES = [
    ARRAYS[0]._replace(times_s={kind: s / 10 for kind, s in ARRAYS[0].times_s.items()}),
    ARRAYS[1],
]
# The quicker cores are on another node than the GPU.
APART = [
    *card_and_cores({"load": (0.03,), "sum": (0.05, 1e-3)}, cores=4),
    Device("far", 4, {"load": 0.025, "sum": 0.05}, None, "worker"),
]
