"""A short kernel on each core in turn: a faulty core computes wrongly while its neighbours do not."""

import hashlib
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from threadpoolctl import threadpool_limits

from passport.kernels import host
from passport.model.records import Reading

# A core at half speed may only share its silicon with a busy neighbour.
_SLOW = 2.3
_ROUNDS, _DOUBTING_S = 3, 0.05  # a doubtful core gets time to raise its clock, or to repeat its error
_MOST_DOUBTING_S = 2
_ROWS = 96
_MILLION_A = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"  # SHA-256, from FIPS 180-2

Kernel = Callable[[], list[str]]  # the operations that gave a wrong result


def make_kernel() -> Kernel:
    """Each answer is exact and is verified by other instructions, so no core has to be trusted."""
    a, b = np.random.default_rng(0).integers(1, 256, (2, _ROWS, _ROWS))
    text = b"a" * 10**6

    def run() -> list[str]:
        whole, x, y = a @ b, a.astype(np.float64), b.astype(np.float64)
        right = {
            "a matrix product": np.array_equal(x @ y, whole)
            and np.array_equal(a.astype(np.float32) @ b.astype(np.float32), whole),
            "a division": np.array_equal(x * y / y, a) and np.array_equal(a * b // b, a),
            "a square root": np.array_equal(np.sqrt(x * x), a),
            "a copy's SHA-256": hashlib.sha256(bytearray(text)).hexdigest() == _MILLION_A,
        }
        return [name for name, is_right in right.items() if not is_right]

    return run


def examine(kernel: Kernel | None = None) -> list[Reading]:
    """Only the cores at fault get a reading of their own."""
    if not hasattr(os, "sched_setaffinity"):
        return []
    # In a separate thread, so that the caller's thread is not left pinned to a core.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as thread:
        return thread.submit(_examine, kernel or make_kernel(), host.core_kinds()).result()


def _examine(kernel: Kernel, kinds: dict[int, object]) -> list[Reading]:
    best_s: dict[int, float] = {}
    wrong: defaultdict[int, list[list[str]]] = defaultdict(list)

    def visit(cores: Collection[int], seconds: float) -> None:
        for core in cores:
            with suppress(OSError):  # it went offline, or left the container's set
                os.sched_setaffinity(0, {core})
                until, rounds = time.perf_counter() + seconds, 0
                while (rounds := rounds + 1) <= _ROUNDS or time.perf_counter() < until:
                    began = time.perf_counter()
                    if errors := kernel():
                        wrong[core].append(errors)
                    # Keep the shortest time, since another process only ever adds time.
                    best_s[core] = min(time.perf_counter() - began, best_s.get(core, np.inf))

    def slow() -> dict[int, float]:
        alike = defaultdict(list)
        for core, seconds in best_s.items():
            alike[kinds[core]].append(seconds)
        usual_s = {kind: statistics.median_low(times) for kind, times in alike.items()}
        return {core: ratio for core in best_s if (ratio := best_s[core] / usual_s[kinds[core]]) > _SLOW}

    visit(sorted(kinds), 0)
    if doubtful := {*wrong, *slow()}:
        visit(doubtful, min(_DOUBTING_S, _MOST_DOUBTING_S / len(doubtful)))
    return [
        Reading("cores_tested", len(best_s)),
        *(Reading("core_wrong_rounds", len(own), core, own[0][0]) for core, own in sorted(wrong.items())),
        *(Reading("core_slowness", ratio, core) for core, ratio in sorted(slow().items())),
    ]
