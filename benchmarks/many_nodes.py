"""A real sweep of one Ray node for each core of this machine. The first also holds the GPU, if there is one.

python -m benchmarks.many_nodes    after any other sweep, so that the kernels are compiled
"""

import os

from benchmarks import harness
from tests.clusters import Cluster

if __name__ == "__main__":
    harness.start()
    import passport
    from passport.kernels import gpus

    count = len(os.sched_getaffinity(0))
    with Cluster() as cluster:
        for n in range(count):
            cluster.add(
                f"n{n}",
                "--object-store-memory=100000000",
                cores=[n],
                gpus=int(not n and bool(gpus.discover().visible)),
            )
        cluster.connect()
        all_s, result = harness.timed(passport.sweep, "quick")
        alone_s, _ = harness.timed(lambda: passport.sweep("quick", nodes="n0"))
        print(f"{result.nodes} nodes: {all_s:.1f} s; the slowest alone: {alone_s:.1f} s")
        print(*result.troubles, sep="\n")
        harness.at_most("time of all / time of the slowest alone", all_s / alone_s, 1.5)
