"""Judging a kernel's output against its op's reference."""

import contextlib
import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from passport.kernels.workloads import WORKLOADS, Array, Piece
from passport.model.classes import Problem
from passport.model.scratch import scratch_path

_KEEP_ELEMENTS = 2**23  # a longer reference is computed again for each kernel, piece by piece
_STRETCH = 2**18


class Reference:
    """The right answer to one problem, shared by all the cells that solve it."""

    def __init__(self, problem: Problem, inputs: Sequence[Array], helpers: Executor, cores: int) -> None:
        self._problem = problem
        self._inputs = inputs
        self._workload = WORKLOADS[problem.op]
        self._helpers = helpers
        self._cores = cores
        self._file = _file_of(problem) if self._workload.remembered else None
        self._recalled: list[Piece] = []
        if self._file:
            with contextlib.suppress(Exception):  # NumPy raises many kinds for a damaged file
                self._recalled = _cut(np.load(self._file).reshape(self._workload.output(problem)))
        self._computed = None if self._recalled else self._compute()

    def _compute(self) -> list[Piece]:
        problem, workload = self._problem, self._workload
        with threadpool_limits(self._cores, "blas") if problem.volume else contextlib.nullcontext():
            answer: Any = workload.reference(problem, *self._inputs)
        if workload.additive:
            answer = math.fsum(self._helpers.map(lambda piece: piece()[1], answer))
        if isinstance(answer, np.ndarray | np.generic | float):
            answer = _cut(answer)
        elif math.prod(workload.output(problem)) <= _KEEP_ELEMENTS:
            answer = [_known(part) for part in self._helpers.map(lambda piece: piece(), answer)]
        if self._file:
            with contextlib.suppress(OSError):  # a file that is cut short does not load
                np.save(self._file, np.concatenate([piece()[1] for piece in answer]))
        return list(answer)

    def judge(self, output: Array) -> tuple[float, float]:
        """The output's error, and the most it may be. A NaN anywhere makes the error infinite."""
        flat = output.reshape(-1)
        if flat.size != math.prod(self._workload.output(self._problem)):
            return math.inf, self._workload.bound(self._problem)
        if self._recalled:
            error, bound = self._compare(flat, self._recalled)
            if error <= bound:  # otherwise recompute: the saved answer may be the faulty one
                return error, bound
        self._computed = self._computed or self._compute()
        return self._compare(flat, self._computed)

    def _compare(self, flat: Array, pieces: list[Piece]) -> tuple[float, float]:
        def compare(piece: Piece) -> tuple[float, float]:
            start, right = piece()
            return _peak(right - flat[start : start + right.size]), _peak(right)

        difference, peak = np.max(list(self._helpers.map(compare, pieces)), axis=0)
        peak = max(float(peak), 1e-300)
        widening = max(1.0, self._workload.magnitude(self._problem) / peak)
        error = float(difference) / peak if np.isfinite(difference) else math.inf
        return error, self._workload.bound(self._problem) * widening


def _file_of(problem: Problem) -> Path:
    """Where the answer is saved. Inputs are seeded, so it depends only on the problem and the code."""
    code = (Path(__file__).with_name(name).read_bytes() for name in ("buffers.py", "workloads.py"))
    key = hashlib.sha256(repr((problem, np.__version__, *code)).encode()).hexdigest()[:24]
    return scratch_path() / f"reference-{key}.npy"


def _cut(answer: Any) -> list[Piece]:
    flat = np.ravel(answer)
    return [_known((i, flat[i : i + _STRETCH])) for i in range(0, flat.size, _STRETCH)]


def _known(part: tuple[int, Array]) -> Piece:
    return lambda: part


def _peak(x: Array) -> float:
    return float(np.abs(x).max() if x.dtype.kind == "c" else np.maximum(x.max(), -x.min()))
