"""Task graphs on a machine with a GPU, against hand-written actors and against one process.

python -m benchmarks.gpu_graphs [GRAPH ...] [--rounds N] [--peers NAME ...] [--arrays]

The floor is the same functions in one process, plus the inputs' upload at 50 GB/s. Inputs are ObjectRefs, put
anew before each round; with --arrays they are the caller's arrays, and storing them is timed too.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks import graph_shapes as shapes
from benchmarks import harness

UPLOAD_BYTES_PER_S = 50e9
FLEET, FLOOR, CPU_STAGE = "Passport", "floor", "the CPU stage alone"
PEERS = {"resident": "Resident", "page-locked": "PageLocked", "stock": "Stock", "direct": "DirectTransport"}


class OnFleet:
    def __init__(self, fleet):
        import passport

        self._fleet = fleet
        self._tasks = {
            body: passport.task(name, devices=("cpu", "gpu"))(body) for body, name in shapes.CLASS_OF.items()
        }

    def submit(self, body, *args):
        return self._fleet.submit(self._tasks.get(body, body), *args)

    def read(self, results):
        return [future.result() for future in results]


def sample(results):
    return np.concatenate([np.ravel(result)[::4099] for result in results])


def compare(name, peers, cpus, alone, options):
    import ray

    build, arrays = shapes.SHAPES[name].build, shapes.SHAPES[name].inputs()

    def stored():
        time.sleep(0.1)  # for Ray to free those of the last round
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(ray.put, arrays))

    def floor():
        seconds, size_bytes, results = ray.get(alone.run.remote(build, refs, shapes.CPU_ONLY))
        expected[:] = [sample(results)]
        return seconds + size_bytes / UPLOAD_BYTES_PER_S

    def on(peer):
        # Views, since a Fleet keeps an input on the GPU when it has seen that very array.
        inputs = [array.view() for array in arrays] if options.arrays else stored()
        seconds, results = harness.timed(lambda: peer.read(build(peer.submit, inputs)))
        np.testing.assert_allclose(
            sample(results), expected[0], rtol=1e-4, atol=1e-4 * (np.ndim(results[0]) > 0)
        )
        return seconds

    def cpu_stage():
        calls = []
        build(lambda body, *args: calls.append((body, *args)) if body is shapes.load else None, [])
        began = time.perf_counter()
        ray.wait([cpus.submit(*call) for call in calls], num_returns=len(calls), fetch_local=False)
        return time.perf_counter() - began

    print(f"\n{name}")
    refs, expected = stored(), []
    ray.get(alone.forget.remote())
    contenders = {FLOOR: floor} | {label: partial(on, peer) for label, peer in peers.items()}
    if name == "fed-by-cpus":
        contenders[CPU_STAGE] = cpu_stage
    if name != "large-results" and "stock" not in options.peers:
        del contenders["stock"]
    for label, run in list(contenders.items()):
        try:
            first_s = run()
        except ray.exceptions.RayError as error:
            if label != "direct":
                raise
            print(f"  Ray Direct Transport does not run: {str(error).splitlines()[-1]}")
            del contenders[label], peers[label]
        if label == FLEET:
            print(f"  Passport's first run: {first_s:.3g} s")
    judge(name, harness.side_by_side(contenders, options.rounds))


def judge(name, times):
    ours_s = times[FLEET]
    if name == "large-results":
        harness.at_least("over the stock actor", times["stock"] / ours_s, 2)
    elif name == "fed-by-cpus":
        harness.at_most("time / the slower stage's", ours_s / max(times[CPU_STAGE], times[FLOOR]), 1.1)
    else:
        harness.at_most("time / the floor", ours_s / times[FLOOR], 1.2 if name == "long-chain" else 1.5)
    for peer in times.keys() & {"page-locked", "direct"}:
        print(f"       over the {peer} actor: {times[peer] / ours_s:.3g}")
    if "resident" in times:
        has_room = times["resident"] >= 2 * times[FLOOR] and name not in ("fed-by-cpus", "large-results")
        harness.at_least("over the resident actor", times["resident"] / ours_s, 2 if has_room else 0.833)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(shapes.SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["resident", "page-locked"], choices=PEERS)
    parser.add_argument("--arrays", action="store_true")
    options = parser.parse_args()
    harness.start()
    import ray

    import passport
    from benchmarks import gpu_peers

    cores = len(os.sched_getaffinity(0)) - 2  # one each for the driver and the GPU's actor
    ray.init(address="local", num_cpus=cores, object_store_memory=24 * 2**30, include_dashboard=False)
    print(*(report.device.device_model for report in passport.sweep("quick").passports[0].reports))
    cpus, alone = gpu_peers.Cpus(cores), ray.remote(gpu_peers.OneProcess).options(num_cpus=0).remote()
    names = dict.fromkeys([*options.peers, "stock"])
    peers = {name: getattr(gpu_peers, PEERS[name])(cpus, shapes.CPU_ONLY) for name in names}
    with passport.Fleet(share_gpus=True, idle_s=600) as fleet:
        fleet.warm()
        peers[FLEET] = OnFleet(fleet)
        for name in options.graphs:
            compare(name, peers, cpus, alone, options)


if __name__ == "__main__":
    main()
