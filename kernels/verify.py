"""Judging a kernel's output against its op's reference."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from passport.kernels.workloads import WORKLOADS, Array, Piece
from passport.model.classes import Problem

_KEEP_ELEMENTS = 2**23  # a longer reference is computed again for each kernel, piece by piece
_STRETCH = 2**18


class Reference:
    """The right answer to one problem, shared by all the cells that solve it."""

    def __init__(self, problem: Problem, inputs: Sequence[Array], helpers: Executor) -> None:
        self._problem = problem
        self._workload = workload = WORKLOADS[problem.op]
        self._helpers = helpers
        answer: Any = workload.reference(problem, *inputs)
        if workload.additive:
            answer = math.fsum(helpers.map(lambda piece: piece()[1], answer))
        if isinstance(answer, np.ndarray | np.generic | float):
            flat = np.ravel(answer)
            answer = [_known((i, flat[i : i + _STRETCH])) for i in range(0, flat.size, _STRETCH)]
        elif math.prod(workload.output(problem)) <= _KEEP_ELEMENTS:
            answer = [_known(part) for part in helpers.map(lambda piece: piece(), answer)]
        self._pieces: list[Piece] = list(answer)

    def judge(self, output: Array) -> tuple[float, float]:
        """The output's error, and the most it may be. A NaN anywhere makes the error infinite."""
        flat = output.reshape(-1)
        if flat.size != math.prod(self._workload.output(self._problem)):
            return math.inf, self._workload.bound(self._problem)

        def compare(piece: Piece) -> tuple[float, float]:
            start, right = piece()
            return _peak(right - flat[start : start + right.size]), _peak(right)

        difference, peak = np.max(list(self._helpers.map(compare, self._pieces)), axis=0)
        peak = max(float(peak), 1e-300)
        widening = max(1.0, self._workload.magnitude(self._problem) / peak)
        error = float(difference) / peak if np.isfinite(difference) else math.inf
        return error, self._workload.bound(self._problem) * widening


def _known(part: tuple[int, Array]) -> Piece:
    return lambda: part


def _peak(x: Array) -> float:
    return float(np.abs(x).max() if x.dtype.kind == "c" else np.maximum(x.max(), -x.min()))
