"""A dispatch: the tasks that the planner gave to one lane together, and the batch that carries them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from passport.cluster.fleet.lane_manager import Lane, Process
from passport.cluster.fleet.memory import Memory
from passport.cluster.fleet.receipts import Origin
from passport.cluster.fleet.transfers import Fetch
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.task import Setup
from passport.placement import messages as m
from passport.placement.values import State, Value

_SHORT_S = 0.2  # nothing is queued behind a longer task


@dataclass(eq=False, slots=True)
class Dispatch:
    number: int
    run: m.Run
    lane: Lane
    process: Process
    origin: Origin
    function: str
    solo: bool
    tasks: dict[int, Value]  # by their place in the batch; only those that it still has to answer for
    slots: dict[int, Any] = field(default_factory=dict)  # by place: a ref that Ray returns for a large result
    overruns: int = 0  # its process's count of them when it was sent. See `wire.Overrun`
    memory: Memory | None = None
    fetch: Fetch | None = None  # of its inputs that lie on other nodes
    turn: int = -1  # its place among the batches sent to that process; -1 until it is sent
    sent_at: float = field(default_factory=time.perf_counter)
    is_cut_short: bool = False  # the trace shows it as stopped or lost

    def batch(self, flags: Mapping[int, int], places: "Places", dropped: list[bytes]) -> wire.Batch:
        """`flags` are those of its calls, by their place."""

        def argument(value: Value) -> Any:
            facts, last = value.facts, not value.held and len(value.readers) == 1
            if value.state is not State.DONE:
                maker, place = places[value]
                return wire.Local(wire.result_key(maker.origin.key, place), maker.slots.get(place), last)
            if facts is None:
                return value.data
            if facts.on_card:
                return wire.Local(facts.key, None, last)
            return wire.Stored(value.data, facts.key, facts.size_bytes, self.origin.eager or facts.uses > 1)

        kind, run = self.lane.kind, self.run
        calls = [task.job.call(kind, flags.get(place, 0), argument) for place, task in self.tasks.items()]
        live = tuple(setup.key for setup in Setup.alive()) if any(call[0].setup for call in calls) else ()
        self.overruns, short = self.process.overruns, run.predicted_s < _SHORT_S
        batch = wire.Batch(
            self.number, calls, run.cores, self.overruns, short, live, self.origin.key, self.turn, dropped
        )
        if fetch := self.fetch:
            return batch._replace(remote=frozenset(f.key for f in fetch.values), remote_s=fetch.expected_s)
        return batch


Places = dict[Value, tuple[Dispatch, int]]  # of the tasks that have been sent
