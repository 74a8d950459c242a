"""A NumPy/CuPy pipeline with dependencies, on a Fleet and on plain Ray tasks.

    python examples/pipeline.py [RECORDINGS]

Each recording is made, filtered, and correlated with itself; a last task gathers the answers.
"""

import sys
import time

import numpy as np
import ray

import passport

CHANNELS = 1024


@passport.task("divergent", size=lambda seed, samples: CHANNELS * samples)
def record(seed, samples):
    return np.random.default_rng(seed).random((CHANNELS, samples), np.float32) - 0.5


@passport.task("fft", devices=("cpu", "gpu"))  # on a GPU, `x` is a CuPy array, and NumPy hands over to CuPy
def smooth(x):
    spectrum = np.fft.rfft(x)
    spectrum[:, spectrum.shape[1] // 2 :] = 0
    return np.fft.irfft(spectrum)


@passport.task("dense_linear", devices=("cpu", "gpu"))
def strongest_mode(x):
    """The covariance matrix's largest eigenvalue, by squaring it again and again."""
    covariance = power = x @ x.T / x.shape[1]
    for _ in range(40):
        power = power @ power
        power /= power.trace()
    return float((covariance * power).sum())


def mean(*values):
    return sum(values) / len(values)


def run(submit, recordings):
    stages = (submit(record, seed, 256 << seed % 5) for seed in range(recordings))
    return submit(mean, *(submit(strongest_mode, submit(smooth, x)) for x in stages))


def timed(name, work):
    for attempt in ("first run", "warm"):
        start = time.perf_counter()
        value = work()
        seconds = time.perf_counter() - start
        print(f"{name}, {attempt}: {seconds:.2f} s")
    return value, seconds


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 60
    with passport.Fleet() as fleet:
        ours, ours_s = timed("Passport", lambda: run(fleet.submit, count).result())
    remote = {f: ray.remote(getattr(f, "function", f)) for f in (record, smooth, strongest_mode, mean)}
    rays, rays_s = timed("Ray tasks", lambda: ray.get(run(lambda f, *a: remote[f].remote(*a), count)))
    np.testing.assert_allclose(ours, rays, rtol=1e-3)
    print(f"The same answer, {ours:.4f}; speed-up {rays_s / ours_s:.2f}")
