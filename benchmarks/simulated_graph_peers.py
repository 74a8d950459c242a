"""Other schedulers of graphs. All know the whole graph, every mean time, and where each value lies."""

import math
from bisect import bisect_left, insort
from collections import deque
from functools import partial


def upward_ranks(machine, weigh):
    """The longest path from each task to the end. `weigh` makes one time of the times on all lanes."""
    devices = [machine.device_of(lane) for lane in range(len(machine.lanes))]
    weights_s = {kind: weigh([d.times_s[kind] for d in devices]) for kind in devices[0].times_s}
    pairs = [(a, b) for a in devices for b in devices]
    s_per_byte = weigh(
        [sum(1 / d.bus_bytes_per_s for d in (a, b) if d.bus_bytes_per_s and a is not b) for a, b in pairs]
    )
    ranks = [0.0] * len(machine.steps)
    for task, step in reversed(list(enumerate(machine.steps))):
        later = (ranks[reader] + step.size_bytes * s_per_byte for reader in machine.readers[task])
        ranks[task] = weights_s.get(step.kind, 0) + max(later, default=0)
    return ranks


def mean(values):
    return sum(values) / len(values)


class Peer:
    def __init__(self, machine, weigh):
        self.machine, self.ranks = machine, upward_ranks(machine, weigh)
        self.lanes = range(len(machine.lanes))
        self.tasks = [task for task, step in enumerate(machine.steps) if step.kind]
        self.ready = [task for task in self.tasks if machine.is_ready(task)]

    def finished(self, task, lane):
        self.ready += filter(self.machine.is_ready, self.machine.readers[task])

    def newly_ready(self):
        ready, self.ready = self.ready, []
        return sorted(ready, key=lambda task: -self.ranks[task])

    def mean_s(self, task, lane):
        return self.machine.device_of(lane).times_s[self.machine.steps[task].kind]

    def fetch_s(self, task, lane, coming=None):
        machine, memory = self.machine, self.machine.device_of(lane).memory
        lacking = [value for value in machine.steps[task].inputs if (value, memory) not in (coming or ())]
        return sum(machine.transfer_s(value, machine.copies[value], memory) for value in lacking)

    def free_at(self, lane):
        machine = self.machine
        if lane not in machine.held:
            return machine.now
        return max(machine.began.get(lane, machine.now) + self.mean_s(machine.held[lane], lane), machine.now)


class Heft(Peer):
    """Topcuoglu, Hariri and Wu's: planned beforehand, by upward rank, each task into the gap where it ends
    first. Lanes keep the planned order, and values move as soon as they exist."""

    def __init__(self, machine, weigh):
        super().__init__(machine, weigh)
        gaps = [[(math.inf, 0.0)] for _ in self.lanes]  # end and start
        made = {value: (0.0, copies) for value, copies in enumerate(machine.copies) if copies}
        plan = []
        for task in sorted(self.tasks, key=lambda task: -self.ranks[task]):
            inputs = [(value, *made[value]) for value in machine.steps[task].inputs]
            arrivals = [
                max((at + machine.transfer_s(v, where, d.memory) for v, at, where in inputs), default=0)
                for d in machine.devices
            ]
            end, start, lane, index = min(
                self._earliest(gaps[lane], arrivals[machine.lanes[lane]], task, lane) for lane in self.lanes
            )
            until, since = gaps[lane][index]
            gaps[lane][index : index + 1] = [g for g in ((start, since), (until, end)) if g[0] > g[1]]
            made[task] = end, {machine.device_of(lane).memory}
            plan.append((start, task, lane))
        self.queues = [deque() for _ in self.lanes]
        for start, task, lane in sorted(plan):
            self.queues[lane].append(task)
            machine.prefetch(task, lane, start)

    def _earliest(self, gaps, arrival, task, lane):
        seconds = self.mean_s(task, lane)
        for index in range(bisect_left(gaps, (arrival + seconds,)), len(gaps)):
            start = max(gaps[index][1], arrival)
            if start + seconds <= gaps[index][0]:
                return start + seconds, start, lane, index
        raise AssertionError("the last gap never ends")

    def decide(self):
        for lane, queue in enumerate(self.queues):
            if queue and lane not in self.machine.held:
                self.machine.give(queue.popleft(), lane)


class Dmdas(Peer):
    """StarPU's: a task that gets ready is bound to the lane where it should end first, transfers counted,
    and its inputs set off. Queues are sorted by priority, and among equals a task whose inputs are there
    goes first. With `overtakes`, only queued tasks of no lower priority count as waiting, as in dmdasd."""

    def __init__(self, machine, weigh, overtakes):
        super().__init__(machine, weigh)
        self.overtakes, self.coming = overtakes, set()
        self.queues, self.queued_s = [[] for _ in self.lanes], [0.0 for _ in self.lanes]

    def _end_at(self, task, lane, fetch_s):
        queue, queued_s = self.queues[lane], self.queued_s[lane]
        if self.overtakes:
            queued_s = sum(entry[2] for entry in queue[bisect_left(queue, (self.ranks[task],)) :])
        return self.free_at(lane) + queued_s + fetch_s + self.mean_s(task, lane)

    def decide(self):
        machine = self.machine
        for task in self.newly_ready():
            firsts = map(machine.lanes.index, range(len(machine.devices)))
            fetch_s = [self.fetch_s(task, lane, self.coming) for lane in firsts]
            _, lane = min((self._end_at(task, n, fetch_s[machine.lanes[n]]), n) for n in self.lanes)
            insort(self.queues[lane], (self.ranks[task], -task, self.mean_s(task, lane)))
            self.queued_s[lane] += self.mean_s(task, lane)
            self.coming.update((v, machine.device_of(lane).memory) for v in machine.steps[task].inputs)
            machine.prefetch(task, lane, -self.ranks[task])
        for lane, queue in enumerate(self.queues):
            if queue and lane not in machine.held:
                equals = range(len(queue) - 1, bisect_left(queue, queue[-1][:1]) - 1, -1)
                _, index = min((self.fetch_s(-queue[i][1], lane), -i) for i in equals)
                _, task, seconds = queue.pop(-index)
                self.queued_s[lane] -= seconds
                machine.give(-task, lane)


class HeteroPrio(Peer):
    """Beaumont, Eyraud-Dubois and Kumar's: GPUs take the tasks that they speed up most, and cores those that
    GPUs speed up least. Among equals the quicker side takes the highest priority, and the slower the lowest.
    An idle lane restarts a task of the other side that it would end sooner. A GPU takes `ahead` more tasks,
    to fetch their inputs meanwhile."""

    def __init__(self, machine, weigh, ahead):
        super().__init__(machine, weigh)
        self.gpus = [lane for lane in self.lanes if machine.device_of(lane).bus_bytes_per_s]
        self.cores = [lane for lane in self.lanes if lane not in self.gpus]
        self.ahead, self.line, self.queues = ahead, [], {lane: deque() for lane in self.gpus}

    def decide(self):
        machine, line = self.machine, self.line
        for task in self.newly_ready():
            gain = self.mean_s(task, self.cores[0]) / mean([self.mean_s(task, gpu) for gpu in self.gpus])
            insort(line, (gain, self.ranks[task] if gain >= 1 else -self.ranks[task], task))
        for lane, queue in self.queues.items():
            if lane not in machine.held:
                queue = queue or (() if line else max(self.queues.values(), key=len))
                if queue or line:
                    machine.give(queue.popleft() if queue else line.pop()[2], lane)
                else:
                    self._restart(lane, self.cores)
        for depth in range(self.ahead):
            for lane, queue in self.queues.items():
                if line and len(queue) == depth and line[-1][0] >= 1:
                    queue.append(line.pop()[2])
                    machine.prefetch(queue[-1], lane, machine.now)
        for lane in self.cores:
            if lane not in machine.held and line:
                machine.give(line.pop(0)[2], lane)
            elif lane not in machine.held and self._restart(lane, self.gpus):
                self.decide()

    def _restart(self, lane, others):
        held, now = self.machine.held, self.machine.now
        late = [
            (self.ranks[task], other)
            for other in others
            if (task := held.get(other)) is not None
            and now + self.mean_s(task, lane) < self.free_at(other)
            and now + self.mean_s(task, lane) + self.fetch_s(task, lane) < self.free_at(other)
        ]
        if late:
            self.machine.give(self.machine.abort(max(late)[1]), lane)
        return bool(late)


# Each is run in all its variants, and the best counts.
PEERS = {
    "HEFT": [partial(Heft, weigh=weigh) for weigh in (mean, min)],
    "dmdas": [partial(Dmdas, weigh=w, overtakes=o) for w in (mean, min) for o in (False, True)],
    "HeteroPrio": [partial(HeteroPrio, weigh=w, ahead=ahead) for w in (mean, min) for ahead in (0, 2)],
}
