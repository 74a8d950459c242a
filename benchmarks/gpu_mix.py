"""Mixed classes and sizes on a machine with a GPU, against policies on plain Ray actors.

python -m benchmarks.gpu_mix [--mix NAME ...] [--inputs own|shared] [--rounds N] [--only-fleet]
"""

import argparse
import os
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean, median

from benchmarks import harness
from benchmarks.workloads import CLASS_OF, MIXES, axpb, check, elements, gemm, mixed, noise, own_input, scales

SHARED_ELEMENTS = 2**26
EACH = {"own": 24, "shared": 40}
TARGETS = {"own": 2.5, "shared": 1.5}
# How a peer gets an input to the GPU. No copy beats one that is already there.
COPIES = {"own": ("stock copies", "our copies"), "shared": ("resident",)}
FLEET = "Passport"


def on_part(body):
    def run(x, size):
        return body(x[: elements(body, size)])

    run.__qualname__ = body.__name__
    return run


class Worker:
    """A peer's actor."""

    def __init__(self, on_gpu):
        if on_gpu:
            import cupy

            from passport.cluster.lanes.transfers import Transfers

            self.resident = None
            self.copies = {"stock copies": cupy.asarray, "our copies": Transfers(cupy, 6).upload}

    def run(self, body, x, size, copy=None):
        """The result, and the seconds that it took."""
        began, part = time.perf_counter(), slice(elements(body, size))
        if copy == "resident":
            if self.resident is None:
                self.resident = self.copies["stock copies"](x)
            x = self.resident[part]
        else:
            x = self.copies[copy](x[part]) if copy else x[part]
        return body(x), time.perf_counter() - began


class Peers:
    """Plain Ray actors, and ways to deal the tasks out to them. Each way returns `Worker.run`'s answers."""

    def __init__(self, cores, tasks, refs, *, with_gpu):
        import ray

        # They reserve nothing, to stay warm beside the Fleet. Only one side works at a time.
        worker = ray.remote(Worker)
        one_thread = {"env_vars": {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}}
        self.cpus = [worker.options(num_cpus=0, runtime_env=one_thread).remote(False) for _ in range(cores)]
        self.gpu = worker.options(num_cpus=0).remote(True) if with_gpu else None
        self.actors = [*self.cpus, self.gpu] if with_gpu else self.cpus
        self.tasks, self.refs = tasks, refs
        ray.get([actor.__ray_ready__.remote() for actor in self.actors])

    def send(self, actor, number, copy):
        body, size = self.tasks[number]
        return actor.run.remote(body, self.refs[number], size, copy if actor is self.gpu else None)

    def by_queue(self, choose, copy=None):
        """`choose` gives a task's queue: "cpu", "gpu" or "any". A free actor takes the next that it may."""
        import ray

        queues = {"cpu": deque(), "gpu": deque(), "any": deque()}
        for number, task in enumerate(self.tasks):
            queues[choose(*task)].append(number)
        running, answers = {}, [None] * len(self.tasks)

        def feed(actor):
            if queue := queues["any"] if actor is self.gpu else queues["cpu"] or queues["any"]:
                number = queue.popleft()
                answers[number] = self.send(actor, number, copy)
                running[answers[number]] = actor

        for actor in (self.gpu, self.gpu, *self.cpus):  # two for the GPU, so that it seldom waits
            feed(actor)
        for number in queues["gpu"]:  # no other actor may take these, so they need not be held back
            answers[number] = self.send(self.gpu, number, copy)
        while running:
            (done,), _ = ray.wait(list(running))
            feed(running.pop(done))
        return ray.get(answers)

    def by_earliest_finish(self, cpu_s, gpu_s, copy):
        """Binds each task, as it is submitted, to the actor where it would end soonest."""
        import ray

        loads_s, answers = [0.0] * len(self.actors), []
        for number, task in enumerate(self.tasks):
            ends_s = [load_s + cpu_s[task] for load_s in loads_s[:-1]] + [loads_s[-1] + gpu_s[task]]
            best = ends_s.index(min(ends_s))
            loads_s[best] = ends_s[best]
            answers.append(self.send(self.actors[best], number, copy))
        return ray.get(answers)

    def all_cpu(self):
        return self.by_queue(lambda *_: "cpu")

    def policies(self, copy, cpu_answers):
        """Warms the GPU up, and learns what each sort of task costs on a device that is kept busy."""
        all_gpu = partial(self.by_queue, lambda *_: "gpu", copy)
        all_gpu()  # a process's first read of a page of the object store is slow
        wall_s, gpu_answers = harness.timed(all_gpu)
        call_s = (wall_s - sum(seconds for _, seconds in gpu_answers)) / len(self.tasks)  # Ray's share
        cpu_s, gpu_s = (self.costs_s(answers, call_s) for answers in (cpu_answers, gpu_answers))
        choices = {
            "first free": lambda *_: "any",
            "fastest only": lambda *task: "gpu" if gpu_s[task] < cpu_s[task] else "cpu",
            "threshold": lambda b, n: "gpu" if b in (gemm, axpb) and elements(b, n) >= 2**20 else "cpu",
        }
        return {
            "all GPU": all_gpu,
            **{name: partial(self.by_queue, choose, copy) for name, choose in choices.items()},
            "earliest finish at submission": partial(self.by_earliest_finish, cpu_s, gpu_s, copy),
        }

    def costs_s(self, answers, call_s):
        samples = defaultdict(list)
        for task, (_, seconds) in zip(self.tasks, answers, strict=True):
            samples[task].append(seconds)
        return {task: median(seconds) + call_s for task, seconds in samples.items()}


def strongest(times, *, stock=False):
    peers = (name for name in times if name != FLEET and not (stock and "our copies" in name))
    return min(peers, key=times.get)


def in_turns(contenders, rounds):
    """Median seconds by name. Peers over twice as slow as the best stop after one round."""
    first = {name: run() for name, run in contenders.items()}
    staying = {FLEET}
    if len(first) > 1:
        staying |= {name for name in first if first[name] <= 2 * first[strongest(first)]}
        staying.add(strongest(first, stock=True))  # its ratio is printed too
    times = {name: [seconds] for name, seconds in first.items()}
    for _ in range(rounds - 1):
        for name in filter(staying.__contains__, contenders):
            times[name].append(contenders[name]())
    for name, seconds in times.items():
        print(f"  {name:44} {median(seconds):8.4g} s   ({', '.join(f'{s:.3g}' for s in seconds)})")
    return {name: median(seconds) for name, seconds in times.items()}


def print_placements(tasks, futures):
    spent = defaultdict(list)
    for (body, size), future in zip(tasks, futures, strict=True):
        spent[f"{body.__name__} {size} {future.placement.device_kind}"].append(future.placement.actual_s)
    print("  " + "; ".join(f"{name}: {len(s)} x {mean(s) * 1e3:.3g} ms" for name, s in sorted(spent.items())))


def compare(mix, inputs, rounds, cores, only_fleet):
    import ray

    import passport

    tasks, pool = mixed(mix, EACH[inputs]), noise(SHARED_ELEMENTS)
    refs = [ray.put(pool)] * len(tasks)

    def renew():
        """A Fleet would keep inputs that it has seen before on the GPU."""
        if inputs == "own":
            refs.clear()
            time.sleep(0.3)  # for Ray to free them
            with ThreadPoolExecutor(8) as threads:
                refs.extend(threads.map(lambda *of: ray.put(own_input(pool, *of)), tasks, scales(tasks)))

    renew()
    print(f"\n{mix} mix, {len(tasks)} tasks, {inputs} inputs, {cores} cores and a GPU")
    peers = Peers(cores, tasks, refs, with_gpu=not only_fleet)
    cpu_answers = peers.all_cpu()
    expected = [result for result, _ in cpu_answers]
    runs = {}
    if not only_fleet:
        runs["all CPU"] = peers.all_cpu
        for copy in COPIES[inputs]:
            runs |= {f"{name}, {copy}": run for name, run in peers.policies(copy, cpu_answers).items()}

    def time_peer(run):
        seconds, answers = harness.timed(run)
        check([result for result, _ in answers], expected)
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

    def time_fleet():
        renew()
        seconds, results = harness.timed(on_fleet)
        check(results, expected)
        return seconds

    start_s, fleet = harness.timed(lambda: passport.Fleet(share_gpus=True, idle_s=600))
    with fleet:
        print(f"  Fleet(): {start_s:.2f} s; its first run, with no lane open: {time_fleet():.2f} s")
        fleet.warm()
        time_fleet()
        times = in_turns(
            {n: partial(time_peer, run) for n, run in runs.items()} | {FLEET: time_fleet}, rounds
        )
    print_placements(tasks, futures)
    if runs:
        best, stock = strongest(times), strongest(times, stock=True)
        harness.at_least(f"over the strongest peer ({best})", times[best] / times[FLEET], TARGETS[inputs])
        print(f"       over the strongest with stock libraries ({stock}): {times[stock] / times[FLEET]:.4g}")
    for actor in peers.actors:
        ray.kill(actor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mix", nargs="+", default=list(MIXES), choices=MIXES)
    parser.add_argument("--inputs", nargs="+", default=list(EACH), choices=EACH)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-fleet", action="store_true", help="time no peer; results are still checked")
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
            compare(mix, inputs, options.rounds, cores, options.only_fleet)


if __name__ == "__main__":
    main()
