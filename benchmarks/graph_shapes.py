"""Task graphs of different shapes. Each body runs on NumPy and on CuPy arrays.

A graph is a function of `submit` and its inputs. It returns the results that the caller reads.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


def squash(x):
    return np.tanh(x * 1.5 + 0.1)


def blur(x):
    y = x.copy()
    y[1:-1, 1:-1] = 0.25 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])
    return y


def smooth(x):
    return np.fft.irfft(np.fft.rfft(x)[:, :-1], x.shape[1])


def mix(x):
    return x[:, :512] @ x[:512] / 512


def magnitude(x):
    return float(abs(x).mean())


def blend(a, b):
    return np.sqrt(a * a + 0.5 * b * b)


def add_up(*numbers):
    return sum(numbers)


def inverse_root(a):
    return np.linalg.inv(np.linalg.cholesky(a))


def inverse(a):
    return np.linalg.inv(a)


def times_transpose(a, b):
    return a @ b.T


def times(a, b):
    return a @ b


def less_times_transpose(c, a, b):
    return c - a @ b.T


def less_times(c, a, b):
    return c - a @ b


def load(seed, side):
    """Stands for decoding a file, which only a CPU can do."""
    return np.sort(np.random.default_rng(seed).standard_normal((side, side), np.float32))


CLASS_OF = {
    squash: "elementwise",
    blur: "stencil",
    smooth: "fft",
    blend: "elementwise",
    magnitude: "reduction",
    **dict.fromkeys(
        (mix, inverse_root, inverse, times, times_transpose, less_times, less_times_transpose), "dense_linear"
    ),
}
CPU_ONLY = (load, add_up)


def chains(submit, inputs):
    ends = []
    for x in inputs:
        for step in (squash, blur, smooth, mix, magnitude):
            x = submit(step, x)
        ends.append(x)
    return ends


def long_chain(submit, inputs, steps=100):
    (x,) = inputs
    for _ in range(steps):
        x = submit(blur, x)
    return [submit(magnitude, x)]


def tree(submit, inputs):
    level = list(inputs)
    while len(level) > 1:
        level = [submit(blend, a, b) for a, b in zip(level[::2], level[1::2], strict=True)]
    return [submit(magnitude, level[0])]


def _places(count, lower):
    return [(i, j) for i in range(count) for j in range(i + 1 if lower else count)]


def cholesky(submit, inputs, count=8):
    a, ends = dict(zip(_places(count, True), inputs, strict=True)), []
    for k in range(count):
        root = submit(inverse_root, a.pop((k, k)))
        ends.append(submit(magnitude, root))
        column = {i: submit(times_transpose, a.pop((i, k)), root) for i in range(k + 1, count)}
        for i, j in a:
            a[i, j] = submit(less_times_transpose, a[i, j], column[i], column[j])
    return ends


def lu(submit, inputs, count=6):
    a, ends = dict(zip(_places(count, False), inputs, strict=True)), []
    for k in range(count):
        pivot = submit(inverse, a.pop((k, k)))
        ends.append(submit(magnitude, pivot))
        column = {i: submit(times, a.pop((i, k)), pivot) for i in range(k + 1, count)}
        row = {j: a.pop((k, j)) for j in range(k + 1, count)}
        for i, j in a:
            a[i, j] = submit(less_times, a[i, j], column[i], row[j])
    return ends


def wavefront(submit, inputs):
    """Each cell of a square needs the one above it and the one to its left."""
    top, left = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    for cell in left:
        top = [cell := submit(blend, above, cell) for above in top]
    return [submit(magnitude, top[-1])]


def fed_by_cpus(submit, inputs, count=96, side=2048):
    ends = []
    for seed in range(count):
        x = submit(load, seed, side)
        for step in (smooth, mix, magnitude):
            x = submit(step, x)
        ends.append(x)
    return [submit(add_up, *ends)]


def large_results(submit, inputs):
    return [submit(smooth, x) for x in inputs]


def squares(count, side):
    base = np.random.default_rng(0).standard_normal((side, side), np.float32)
    return [base * np.float32(1.05**n) for n in range(count)]


def tiles(count, side, lower):
    """Of a matrix that is positive definite, but not by much, so that every update counts."""
    draw, shift = np.random.default_rng(0), 0.75 * (count * side) ** 0.5 * np.eye(side)
    drawn = ((i == j, draw.random((side, side)) - 0.5) for i, j in _places(count, lower))
    return [(tile + tile.T) / 2 + shift if diagonal else tile for diagonal, tile in drawn]


class Shape(NamedTuple):
    build: Callable
    inputs: Callable[[], list]


SHAPES = {
    "chains": Shape(chains, lambda: squares(24, 4096)),
    "cholesky": Shape(cholesky, lambda: tiles(8, 2048, True)),
    "lu": Shape(lu, lambda: tiles(6, 2048, False)),
    "tree": Shape(tree, lambda: squares(32, 4096)),
    "wavefront": Shape(wavefront, lambda: squares(24, 4096)),
    "long-chain": Shape(long_chain, lambda: squares(1, 5000)),
    "fed-by-cpus": Shape(fed_by_cpus, list),
    "large-results": Shape(large_results, lambda: squares(24, 4096)),
}
