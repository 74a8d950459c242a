"""The seeded task lists of the scheduler's benchmarks. Each body runs on NumPy and on CuPy arrays."""

import math
import random
from collections import Counter

import numpy as np

# Each result is nearly proportional to a power of its input's scale. So inputs whose scales are a step
# apart give results much further apart than the tolerance, which covers float32 rounding.
SCALE_STEP, TOLERANCE = 1.05, 2e-3


def gemm(x):
    a = x.reshape(math.isqrt(x.size), -1)
    return float(abs((a @ a)[::16]).mean())


def fft(x):
    return float(abs(np.fft.fft(x)[::64]).mean())


def total(x):
    return float(x.sum()) / x.size


def axpb(x):
    return float((1.5 * x + 0.25)[::64].mean()) - 0.25


def stencil(x):
    return float(abs((x[:-2] - 2 * x[1:-1] + x[2:])[::64]).mean())


def scan(x):
    return float(np.cumsum(x)[-1]) / x.size


def pairs(x):
    points = x.reshape(-1, 3)
    squares = sum((points[:, None, axis] - points[None, :, axis]) ** 2 for axis in range(3))
    return float((1 / np.sqrt(squares + 0.01)).mean())


CLASS_OF = {
    gemm: "dense_linear",
    fft: "fft",
    total: "reduction",
    axpb: "elementwise",
    stencil: "stencil",
    scan: "scan",
    pairs: "all_pairs",
}
# Sizes are in each class's unit.
MIXES = {
    "main": {
        gemm: (256, 4096),
        fft: (2**16, 2**23),
        total: (2**18, 2**26),
        axpb: (2**18, 2**25),
        stencil: (2**18, 2**25),
        scan: (2**16, 2**24),
        pairs: (256, 3072),
    },
    # Smaller inputs, and sizes that no panel measures.
    "other": {
        gemm: (700, 1500, 3000),
        fft: (2**19, 2**21),
        total: (10**6, 2 * 10**7),
        stencil: (5 * 10**6,),
        scan: (10**5, 6 * 10**6),
        pairs: (1000, 2000, 4500),
    },
    "third": {
        gemm: (400, 2500),
        fft: (3 * 2**16, 3 * 2**20),
        total: (3 * 10**7,),
        axpb: (4 * 10**5, 12 * 10**6),
        stencil: (2 * 10**6, 15 * 10**6),
        scan: (3 * 10**6,),
        pairs: (600, 2500),
    },
    # Held out: nothing is profiled or tuned on this one.
    "unseen": {
        gemm: (550, 1800, 3400),
        fft: (5 * 2**15, 5 * 2**19),
        total: (2 * 10**6, 16 * 10**6),
        axpb: (8 * 10**6,),
        stencil: (7 * 10**5, 9 * 10**6),
        scan: (10**7,),
        pairs: (1600,),
    },
}


def elements(body, size):
    return size**2 if body is gemm else 3 * size if body is pairs else size


def mixed(mix, each, seed=1):
    tasks = [(body, size) for body, sizes in MIXES[mix].items() for size in sizes] * each
    random.Random(seed).shuffle(tasks)
    return tasks


def noise(length):
    """Its mean is above zero, lest sums cancel, but only just, lest a float32 running sum lose its digits."""
    return np.random.default_rng(0).random(length, np.float32) * 2 - np.float32(1 - 2**-8)


def scales(tasks):
    """One for each task. Tasks whose inputs are equally long never have the same."""
    seen = Counter()
    for length in (elements(*task) for task in tasks):
        yield SCALE_STEP ** seen[length]
        seen[length] += 1


def own_input(pool, task, scale):
    return pool[: elements(*task)] * np.float32(scale)


def check(results, expected):
    """With own inputs, it fails if a task read another's input or got another's result.

    With a shared input, tasks of one body and size are the same call, and nothing can tell them apart.
    It then shows only that each result is what that body gives at that size.
    """
    np.testing.assert_allclose(results, expected, rtol=TOLERANCE, equal_nan=False)


def product(n, seed):
    """GEMM, where new vector units count."""
    a = np.random.default_rng(seed).random((n, n), np.float32)
    return float((a @ a)[0].mean())


def branchy(steps, seed):
    """Plain Python, where they do not."""
    state, count = seed + 1, 0
    for _ in range(steps):
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF
        if state & 0x100:
            count += 1
    return count


def gemm_and_branchy(n, steps, each=40, seed=1):
    tasks = [(body, size, i) for body, size in ((product, n), (branchy, steps)) for i in range(each)]
    random.Random(seed).shuffle(tasks)
    return tasks
