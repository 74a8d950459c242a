"""Stacking exposures of the night sky, on a Fleet and on a hand-written actor that keeps values on the GPU.

    python examples/pipeline.py [FRAMES [SIDE]]

Each frame is calibrated, sharpened, and shifted onto the first. Then all are added up in a tree.
The functions are plain NumPy. On a GPU they get CuPy arrays, and only the finished image leaves the card.
"""

import importlib
import itertools
import sys
import time

import numpy as np
import ray

import passport

BOTH = ("cpu", "gpu")


@passport.task("elementwise", devices=BOTH)
def calibrate(frame, dark):
    return np.maximum(frame - dark, 0)


@passport.task("stencil", devices=BOTH)
def sharpen(x):
    sharp = x.copy()
    sharp[1:-1, 1:-1] += 0.5 * x[1:-1, 1:-1] - 0.125 * (
        x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    )
    return sharp


@passport.task("fft", devices=BOTH)
def spectrum(x):
    return np.fft.rfft2(x)


@passport.task("fft", devices=BOTH)
def align(x, reference):
    """Shift it to where it correlates best with the reference."""
    peak = int(np.argmax(np.fft.irfft2(reference * np.fft.rfft2(x).conj())))
    return np.roll(x, divmod(peak, x.shape[1]), (0, 1))


@passport.task("elementwise", devices=BOTH)
def add(a, b):
    return a + b


def stack(submit, frames, dark):
    sharp = [submit(sharpen, submit(calibrate, frame, dark)) for frame in frames]
    reference = submit(spectrum, sharp[0])
    level = [submit(align, frame, reference) for frame in sharp]
    while len(level) > 1:
        level = [*level[2:], submit(add, *level[:2])]
    return level[0]


def exposures(count=32, side=4096):
    """Made-up frames of the same stars, from a camera that drifts; and what it shows in the dark."""
    draw = np.random.default_rng(0)
    dark = draw.random((side, side), np.float32)
    stars = 100 * (draw.random((side, side), np.float32) > 0.999).astype(np.float32)
    noisy = (np.roll(stars, (n, 3 * n), (0, 1)) + dark + np.roll(dark, n + 1, 0) for n in range(count))
    return list(noisy), dark


@ray.remote
class Resident:
    """What one would write by hand: values stay in the actor, under names."""

    def __init__(self):
        self.values, self.on_gpu = {}, bool(ray.get_gpu_ids())

    def put(self, name, array):
        self.values[name] = importlib.import_module("cupy").asarray(array) if self.on_gpu else array

    def run(self, name, function, *names):
        self.values[name] = function(*map(self.values.get, names))

    def finish(self, name):
        value, self.values = self.values[name], {}
        return value.get() if self.on_gpu else value


def by_hand(actor, frames, dark):
    names, uploaded = itertools.count(), {}

    def name_of(value):
        if isinstance(value, ray.ObjectRef) and value not in uploaded:
            uploaded[value] = next(names)
            actor.put.remote(uploaded[value], value)
        return uploaded.get(value, value)

    def submit(task, *arguments):
        actor.run.remote(name := next(names), task.function, *map(name_of, arguments))
        return name

    return ray.get(actor.finish.remote(stack(submit, frames, dark)))


def timed(name, work, frames, dark):
    """Each round gets the frames anew, so that none is on the GPU already."""
    rounds = []
    for _ in range(4):
        refs, start = (list(map(ray.put, frames)), ray.put(dark)), time.perf_counter()
        image = work(*refs)
        rounds.append(time.perf_counter() - start)
        del refs
    print(f"{name}: {rounds[0]:.2f} s at first, then {np.median(rounds[1:]):.3f} s")
    return image, np.median(rounds[1:])


if __name__ == "__main__":
    inputs = exposures(*map(int, sys.argv[1:]))
    with passport.Fleet() as fleet:
        ours, ours_s = timed("Passport", lambda *refs: stack(fleet.submit, *refs).result(), *inputs)
    has_gpu = bool(ray.cluster_resources().get("GPU"))
    actor = Resident.options(num_gpus=int(has_gpu)).remote()
    theirs, theirs_s = timed("By hand", lambda *refs: by_hand(actor, *refs), *inputs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3)
    print(f"The same answer, with a brightest star of {ours.max():.0f}; speed-up {theirs_s / ours_s:.2f}")
