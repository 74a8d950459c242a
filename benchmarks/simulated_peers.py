"""Other schedulers, on simulated lanes. Each returns the time at which every task ends."""

import heapq
from collections import deque

import numpy as np


def _run(arrivals, lanes, real_s, arrive, pick):
    """`lanes` gives each lane's device. `pick` may name a running task, which then starts over."""
    ends, running, agenda = np.full(len(arrivals), np.nan), {}, [(at, -1, n) for n, at in enumerate(arrivals)]
    while agenda:
        now, lane, task = heapq.heappop(agenda)
        if lane < 0:
            arrive(task, now, running)
        elif running.get(lane, (None,))[0] == task:
            ends[task] = now
            del running[lane]
        if agenda and agenda[0][0] == now:
            continue
        for lane in range(len(lanes)):
            if lane not in running and (task := pick(lane, now, running)) is not None:
                for other in [other for other, (held, _) in running.items() if held == task]:
                    del running[other]
                running[lane] = task, now
                heapq.heappush(agenda, (now + real_s[task, lanes[lane]], lane, task))
    return ends


def first_free(arrivals, kinds, lanes, real_s, guess_s):
    queue = deque()
    return _run(
        arrivals,
        lanes,
        real_s,
        lambda task, *_: queue.append(task),
        lambda *_: queue.popleft() if queue else None,
    )


def dmda(arrivals, kinds, lanes, real_s, guess_s):
    """StarPU's: bound at submission to the lane on which it should end first."""
    queues, queued_s = [deque() for _ in lanes], np.zeros(len(lanes))

    def arrive(task, now, running):
        free_at = now + queued_s
        for lane, (held, since) in running.items():
            free_at[lane] += max(since + guess_s[kinds[held], lanes[lane]] - now, 0)
        lane = np.argmin(free_at + guess_s[kinds[task], lanes])
        queues[lane].append(task)
        queued_s[lane] += guess_s[kinds[task], lanes[lane]]

    def pick(lane, now, running):
        if not queues[lane]:
            return None
        queued_s[lane] -= guess_s[kinds[queues[lane][0]], lanes[lane]]
        return queues[lane].popleft()

    return _run(arrivals, lanes, real_s, arrive, pick)


def heteroprio(arrivals, kinds, lanes, real_s, guess_s):
    """A lane takes the kind that it speeds up most, and when idle restarts a task it would end sooner."""
    logs = np.log(guess_s)
    orders = np.argsort(logs - logs.mean(axis=1, keepdims=True), axis=0).T
    buckets = [deque() for _ in guess_s]

    def pick(lane, now, running):
        if bucket := next((buckets[kind] for kind in orders[lanes[lane]] if buckets[kind]), None):
            return bucket.popleft()
        ends = {task: since + guess_s[kinds[task], lanes[other]] for other, (task, since) in running.items()}
        sooner = [task for task, end in ends.items() if now + guess_s[kinds[task], lanes[lane]] < end]
        return max(sooner, key=ends.get, default=None)

    return _run(arrivals, lanes, real_s, lambda task, *_: buckets[kinds[task]].append(task), pick)


PEERS = {"first free": first_free, "dmda": dmda, "HeteroPrio": heteroprio}
