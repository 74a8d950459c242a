"""The divergent class: random walks of unequal length."""

from functools import partial

import numpy as np
from numba import prange, uint32

from passport.kernels.backend import Call, Run
from passport.kernels.declare import kernel
from passport.kernels.workloads import WALK_GROUP, WALK_MAX_STEPS, Array
from passport.model.compiling import jit


@jit()
def _mix(x: int) -> int:
    x = uint32(uint32(x ^ (x >> 16)) * 0x85EBCA6B)
    x = uint32(uint32(x ^ (x >> 13)) * 0xC2B2AE35)
    return uint32(x ^ (x >> 16))


@jit(exact=True)
def _groups(out: Array, samples: int, part: int, parts: int, by_table: bool) -> None:
    real = out.dtype.type
    keep, sign = np.array([real(1), real(0.5)]), np.array([real(1), real(-1)])
    for group in range(part, out.size, parts):
        total = 0.0
        for sample in range(group * WALK_GROUP, min((group + 1) * WALK_GROUP, samples)):
            counter, position = _mix(uint32(sample)), real(0)
            for _ in range(WALK_MAX_STEPS):
                counter = uint32(counter + 0x9E3779B9)
                draw = _mix(counter)
                if draw & 7 == 0:
                    break
                step = real(np.int32(draw >> 8)) * real(2.0**-24)
                if by_table:  # no second branch to mispredict
                    position = keep[draw >> 3 & 1] * position + sign[draw >> 3 & 1] * step
                elif draw & 8:
                    position = real(0.5) * position - step
                else:
                    position += step
            total += position * position
        out[group] = total


@jit(parallel=True)
def _all_groups(out: Array, samples: int, threads: int, by_table: bool) -> None:
    for part in prange(threads):
        _groups(out, samples, np.intp(part), threads, by_table)


def _bind(call: Call, by_table: bool) -> Run:
    if call.threads == 1:
        return partial(_groups, call.out, call.problem.size, 0, 1, by_table)
    return partial(_all_groups, call.out, call.problem.size, call.threads, by_table)


@kernel("monte_carlo", "loop")
def walks_loop(call: Call) -> Run:
    return _bind(call, False)


@kernel("monte_carlo", "table", family="tuned", boost=2)
def walks_table(call: Call) -> Run:
    return _bind(call, True)
