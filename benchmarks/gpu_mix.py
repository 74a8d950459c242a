"""Mixed classes and sizes on a machine with a GPU, against policies on plain Ray actors.

python -m benchmarks.gpu_mix [--mix main|other] [--inputs own|shared] [--rounds N]
"""

import argparse
import os
import time
from collections import Counter, deque
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.workloads import CLASS_OF, MIXES, axpb, elements, gemm, mixed

SHARED_ELEMENTS = 2**26
EACH = {"own": 24, "shared": 40}


def on_part(body):
    def run(x, size):
        return body(x[: elements(body, size)])

    run.__qualname__ = body.__name__
    return run


class Worker:
    """A peer's actor. `copy` is how it gets an input to the GPU."""

    def __init__(self, on_gpu):
        if on_gpu:
            import cupy

            from passport.cluster.lanes.transfers import Transfers

            self.resident = {}
            self.copies = {"stock": cupy.asarray, "ours": Transfers(cupy, 6).upload}

    def run(self, body, x, size, copy=None):
        part = slice(elements(body, size))
        if copy == "resident":
            if x.ctypes.data not in self.resident:
                self.resident = {x.ctypes.data: self.copies["stock"](x)}
            return body(self.resident[x.ctypes.data][part])
        return body(self.copies[copy](x[part]) if copy else x[part])


def run_on_actors(cpus, gpu, choose, copy, tasks, refs):
    """`choose` gives a task's queue: "cpu", "gpu" or "any". A free actor takes the next that it may."""
    import ray

    queues = {"cpu": deque(), "gpu": deque(), "any": deque()}
    for number, task in enumerate(tasks):
        queues[choose(*task)].append(number)
    running, results = {}, [None] * len(tasks)

    def feed(actor):
        if queue := queues["gpu" if actor is gpu else "cpu"] or queues["any"]:
            number = queue.popleft()
            body, size = tasks[number]
            running[actor.run.remote(body, refs[number], size, copy if actor is gpu else None)] = (
                actor,
                number,
            )

    for actor in (gpu, gpu, *cpus):  # two for the GPU, so that it never waits for the driver
        feed(actor)
    while running:
        (done,), _ = ray.wait(list(running))
        actor, number = running.pop(done)
        results[number] = ray.get(done)
        feed(actor)
    return results


def peers(cpus, gpu, copy, tasks, refs):
    """Warms the actors up, and learns which device is fastest at each sort of task."""
    import ray

    fastest = {}
    for (body, size), ref in dict(zip(tasks, refs, strict=True)).items():
        calls = {"cpu": (cpus[0], None), "gpu": (gpu, copy)}
        ray.get([actor.run.remote(body, ref, size, how) for actor, how in calls.values()])
        times = {
            k: harness.timed(ray.get, a.run.remote(body, ref, size, h))[0] for k, (a, h) in calls.items()
        }
        fastest[body, size] = min(times, key=times.get)
    policies = {
        "all CPU": lambda body, size: "cpu",
        "all GPU": lambda body, size: "gpu",
        "first free": lambda body, size: "any",
        "fastest only": lambda body, size: fastest[body, size],
        "threshold": lambda b, size: "gpu" if b in (gemm, axpb) and elements(b, size) >= 2**20 else "cpu",
    }
    return {
        name: partial(run_on_actors, cpus, gpu, choose, copy, tasks, refs)
        for name, choose in policies.items()
    }


def compare(mix, inputs, rounds, cores):
    import ray

    import passport

    tasks = mixed(mix, EACH[inputs])
    pool = np.random.default_rng(0).random(SHARED_ELEMENTS + len(tasks), np.float32) * 2 - 1
    refs = [ray.put(pool[:SHARED_ELEMENTS])] * len(tasks)

    def renew():
        """A Fleet would keep inputs that it has seen before on the GPU."""
        if inputs == "own":
            refs.clear()
            time.sleep(0.3)  # for Ray to free them
            refs.extend(ray.put(pool[i:][: elements(*task)]) for i, task in enumerate(tasks))

    renew()
    print(f"\n{mix} mix, {len(tasks)} tasks, {inputs} inputs, {cores} cores and a GPU")

    # The peers' actors reserve nothing, to stay warm beside the Fleet. Only one side works at a time.
    one_thread = {"env_vars": {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}}
    cpus = [
        ray.remote(Worker).options(num_cpus=0, runtime_env=one_thread).remote(False) for _ in range(cores)
    ]
    gpu = ray.remote(Worker).options(num_cpus=0).remote(True)
    runs = peers(cpus, gpu, "stock", tasks, refs)
    expected = runs["all CPU"]()
    runs["all GPU"]()  # a process's first read of a page of the object store is slow
    stock = list(runs)
    ours = peers(cpus, gpu, "ours", tasks, refs)
    ours["all GPU"]()
    runs |= {f"{name}, our copies": run for name, run in ours.items() if name != "all CPU"}
    if inputs == "shared":
        runs["resident GPU actor"] = partial(
            run_on_actors, cpus, gpu, lambda *_: "gpu", "resident", tasks, refs
        )

    def checked(run):
        if run is on_fleet:
            renew()
        seconds, results = harness.timed(run)
        np.testing.assert_allclose(results, expected, rtol=1e-3)
        return seconds

    declared = {
        body: passport.task(CLASS_OF[body], devices=("cpu", "gpu"), size=lambda x, size: size)(on_part(body))
        for body in MIXES[mix]
    }
    futures = []

    def on_fleet():
        futures[:] = [
            fleet.submit(declared[b], ref, size) for (b, size), ref in zip(tasks, refs, strict=True)
        ]
        return [future.result() for future in futures]

    start_s, fleet = harness.timed(lambda: passport.Fleet(share_gpus=True, idle_s=600))
    with fleet:
        print(f"  Fleet(): {start_s:.2f} s; its first run, with no lane open: {checked(on_fleet):.2f} s")
        fleet.warm()
        checked(on_fleet)
        times = harness.side_by_side(
            {n: partial(checked, r) for n, r in (runs | {"Passport": on_fleet}).items()}, rounds
        )
    spent = Counter()
    for (body, size), future in zip(tasks, futures, strict=True):
        spent[body.__name__, size, future.placement.device_kind] += 1 + 1j * future.placement.actual_s
    print(
        "  "
        + "; ".join(
            f"{b} {n} {k}: {v.real:.0f} x {v.imag / v.real * 1e3:.2g} ms"
            for (b, n, k), v in sorted(spent.items())
        )
    )
    best_s = min(times[name] for name in stock)
    harness.at_least("speed-up over the best peer", best_s / times["Passport"], 2.5 if inputs == "own" else 5)
    helped_s = min(seconds for name, seconds in times.items() if "our copies" in name or name == "all CPU")
    print(f"       over the best peer with our copies: {helped_s / times['Passport']:.2f}")
    if inputs == "shared":
        harness.at_least("over the resident actor", times["resident GPU actor"] / times["Passport"], 1.5)
    for actor in (gpu, *cpus):
        ray.kill(actor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mix", nargs="+", default=list(MIXES), choices=MIXES)
    parser.add_argument("--inputs", nargs="+", default=list(EACH), choices=EACH)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    harness.start()
    import ray

    import passport

    cores = len(os.sched_getaffinity(0)) - 2  # one each for the driver and the GPU's actor
    ray.init(address="local", num_cpus=cores, object_store_memory=24 * 2**30, include_dashboard=False)
    seconds, swept = harness.timed(passport.sweep, "quick")
    print(
        f"quick sweep: {seconds:.1f} s;",
        *(r.device.device_model for r in swept.passports[0].reports),
        *swept.troubles,
    )
    for mix in options.mix:
        for inputs in options.inputs:
            compare(mix, inputs, options.rounds, cores)


if __name__ == "__main__":
    main()
