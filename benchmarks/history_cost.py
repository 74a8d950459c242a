"""What the records behind `summary` and `trace` cost the dispatcher. It needs no cluster.

`python -m benchmarks.two_nodes equal` measures no-op throughput as a whole, which includes this cost.
"""

import time
import tracemalloc

from benchmarks import harness


def record(history, tasks, count):
    """As the dispatcher does for each batch. Returns the seconds of CPU for one task."""
    from passport.cluster.fleet.future import Placement

    place, began = Placement("node", "node/cpu-0", "cpu", 1e-6, None), time.thread_time()
    for _ in range(count // len(tasks)):
        now = time.perf_counter()
        history.ran_on_lane(place, 0, history.clocks.offset("node", now, now, now, now), tasks)
        for task, *_ in tasks:
            history.ended(task.name, place, False)
            task.job.waits_since = now
    return (time.thread_time() - began) / count


if __name__ == "__main__":
    harness.start()
    from passport.cluster.fleet.history import History
    from passport.cluster.fleet.job import Job
    from passport.placement.values import Value

    def batch(size):
        tasks = (Value(Job(None, {}, (), {}, False, None), name="nothing") for _ in range(size))
        return [(task, place, (0, None, 1e-6, 1e-6, 0, 1.0), None) for place, task in enumerate(tasks)]

    for size, target in ((256, 1.5), (1, 10)):
        seconds = min(record(History(), batch(size), 102_400) for _ in range(5))
        harness.at_most(f"µs for a task, in batches of {size}", seconds * 1e6, target)
    tracemalloc.start()
    history = History()
    record(history, batch(1), 300_000)
    harness.at_most("MB at the most", tracemalloc.get_traced_memory()[0] / 1e6, 30)
