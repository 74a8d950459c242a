"""Lanes, memories and the links between them, on a simulated clock. Every scheduler of graphs runs on this.

A result stays where it was made. A link carries one value at a time in each direction, beside the computing.
A value goes from one GPU to another through the host. No memory ever fills up.
"""

import heapq
import math
from collections import Counter, defaultdict
from itertools import count
from typing import NamedTuple


class Device(NamedTuple):
    name: str
    lanes: int
    times_s: dict[str, float]  # mean, by kind of task. It cannot run other kinds
    bus_bytes_per_s: float | None = None  # None for a CPU
    node: str = "head"

    @property
    def memory(self):
        return self.name if self.bus_bytes_per_s else self.node


class Step(NamedTuple):
    """A value, and the task that makes it. One with no kind is given, and starts on the first node."""

    kind: str | None
    inputs: tuple[int, ...] = ()  # earlier steps
    size_bytes: int = 0


def readers_of(steps):
    readers = [[] for _ in steps]
    for number, step in enumerate(steps):
        for source in step.inputs:
            readers[source].append(number)
    return readers


class Machine:
    """`real_s[task][device]` is how long a task really takes. A lane is an index into `lanes`."""

    def __init__(self, devices, steps, real_s, network_bytes_per_s=1.25e9):
        self.devices, self.steps, self.readers = devices, steps, readers_of(steps)
        self.lanes = [index for index, device in enumerate(devices) for _ in range(device.lanes)]
        self.now = 0.0
        self.copies = [set() if step.kind else {devices[0].node} for step in steps]
        self.held = {}  # by lane: the task that it runs, or whose inputs it waits for
        self.began = {}  # by lane, while it computes
        self.ran = {}  # by task: its lane, start and end
        self.moved_bytes = 0
        self.stored_bytes, self.peak_bytes = Counter(), Counter()  # of results with readers to come
        self._real_s, self._network_bytes_per_s = real_s, network_bytes_per_s
        self._gpus = {device.name: device for device in devices if device.bus_bytes_per_s}
        self._unread = [len(readers) for readers in self.readers]
        self._agenda, self._order = [], count()
        self._wanted = defaultdict(dict)  # by value and memory: how soon
        self._waiting, self._busy, self._moving = defaultdict(list), set(), set()
        self._scheduler = None

    def run(self, scheduler):
        """The makespan. The scheduler hears `finished(task, lane)`, and acts in `decide()`."""
        self._scheduler = scheduler
        scheduler.decide()
        while self._agenda:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            if action(*arguments):
                scheduler.decide()
        assert len(self.ran) == sum(step.kind is not None for step in self.steps)
        return max(end for *_, end in self.ran.values())

    def after(self, delay_s, action, *arguments):
        """If the action returns true, the scheduler decides again."""
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), action, arguments))

    def device_of(self, lane):
        return self.devices[self.lanes[lane]]

    def is_ready(self, task):
        return all(self.copies[source] for source in self.steps[task].inputs)

    def prefetch(self, task, lane, turn):
        """Move its inputs as soon as they exist. A link serves the lowest turn first."""
        memory = self.device_of(lane).memory
        for value in self.steps[task].inputs:
            if memory not in self.copies[value] and turn < self._wanted[value].get(memory, math.inf):
                self._wanted[value][memory] = turn
                self._forward(value)

    def give(self, task, lane):
        assert lane not in self.held
        self.held[lane] = task
        self.prefetch(task, lane, -math.inf)
        self._begin(lane)

    def abort(self, lane):
        self.began.pop(lane, None)
        return self.held.pop(lane)

    def transfer_s(self, value, memories, to):
        """From the nearest of those memories, on idle links."""
        seconds = 0.0
        while to not in memories:
            _, reached, bytes_per_s = self._hop(memories, to)
            seconds, memories = seconds + self.steps[value].size_bytes / bytes_per_s, {reached}
        return seconds

    def _hop(self, memories, to):
        """The next link on the way, the memory behind it, and its speed."""
        gpus = self._gpus
        node = gpus[to].node if to in gpus else to
        if node in memories:
            return ("up", to), to, gpus[to].bus_bytes_per_s
        source = min(memories, key=lambda m: (m not in gpus or gpus[m].node != node, m in gpus, m))
        if source in gpus:
            return ("down", source), gpus[source].node, gpus[source].bus_bytes_per_s
        return ("in", node), node, self._network_bytes_per_s

    def _forward(self, value):
        for to, turn in self._wanted[value].items() if self.copies[value] else ():
            if to not in self.copies[value]:
                link, reached, bytes_per_s = self._hop(self.copies[value], to)
                heapq.heappush(self._waiting[link], (turn, next(self._order), value, reached, bytes_per_s))
                self._carry(link)

    def _carry(self, link):
        while link not in self._busy and self._waiting[link]:
            *_, value, to, bytes_per_s = heapq.heappop(self._waiting[link])
            if to not in self.copies[value] and (value, to) not in self._moving:
                self._busy.add(link)
                self._moving.add((value, to))
                self.moved_bytes += self.steps[value].size_bytes
                self.after(self.steps[value].size_bytes / bytes_per_s, self._carried, link, value, to)

    def _carried(self, link, value, to):
        self._busy.remove(link)
        self._arrive(value, to)
        self._carry(link)

    def _arrive(self, value, memory):
        self.copies[value].add(memory)
        if self.steps[value].kind and self._unread[value]:
            self.stored_bytes[memory] += self.steps[value].size_bytes
            self.peak_bytes[memory] = max(self.peak_bytes[memory], self.stored_bytes[memory])
        self._forward(value)
        for lane in self.held.keys() - self.began.keys():
            self._begin(lane)

    def _begin(self, lane):
        task, memory = self.held[lane], self.device_of(lane).memory
        if all(memory in self.copies[value] for value in self.steps[task].inputs):
            self.began[lane] = self.now
            self.after(self._real_s[task][self.lanes[lane]], self._end, task, lane, self.now)

    def _end(self, task, lane, began):
        if self.held.get(lane) != task or self.began.get(lane) != began:
            return False
        self.ran[self.abort(lane)] = lane, began, self.now
        self._arrive(task, self.device_of(lane).memory)
        for value in self.steps[task].inputs:
            self._unread[value] -= 1
            if self.steps[value].kind and not self._unread[value]:
                self.stored_bytes.subtract(dict.fromkeys(self.copies[value], self.steps[value].size_bytes))
        self._scheduler.finished(task, lane)
        return True
