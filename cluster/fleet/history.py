"""What ran where: the records behind `Fleet.summary` and `Fleet.trace`. Only the dispatcher writes them.

They hold names and numbers, and never a task, its function or its values.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

from passport.cluster.fleet.clocks import Clocks, Offset
from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.summary import Totals
from passport.cluster.fleet.timeline import FIGURES, OK, RAISED, Context, Timeline
from passport.cluster.tasks import messages as wire
from passport.placement.values import Value

Taken = Sequence[
    tuple[Value, int, wire.Receipt, Any]
]  # a task, its place in the batch, its receipt, its slot


class History:
    def __init__(self) -> None:
        self.totals = Totals()
        self.timeline = Timeline()
        self.clocks = Clocks()
        self.tasks = 0  # that have a result or an error. Any thread may read it

    # Tasks, each counted once, as its future resolves

    def ended(self, function: str, place: Placement | None, failed: bool) -> None:
        row = self.totals.row(function, place)
        row.tasks += 1
        row.failed += failed
        self.tasks += 1

    def cancelled(self, function: str, place: Placement | None) -> None:
        self.totals.row(function, place).cancelled += 1

    def retried(self, function: str, place: Placement | None) -> None:
        self.totals.row(function, place).retried += 1

    # Runs, of which a task may have several

    def ran_on_lane(self, place: Placement, lane: int, offset: Offset, taken: Taken) -> None:
        """Call it before the tasks are settled, which drops their jobs."""
        functions = {each[0].name for each in taken}
        if len(functions) > 1:  # tasks that were sent ahead: the prediction is only their mean
            place = place._replace(predicted_s=None)
        begun = [each for each in taken if each[2][0] < wire.INPUT_MISSING]
        for function in functions:
            if alike := begun if len(functions) == 1 else [e for e in begun if e[0].name == function]:
                self._ran(Context(function, place, lane, offset), alike)

    def _ran(self, context: Context, taken: Taken) -> None:
        """The loop runs for every task, so it adds up in local variables."""
        pack, shift_s, predicted_s = FIGURES.pack, context.offset.seconds, context.place.predicted_s or 0.0
        figures, good, waited = [], 0, False
        all_s = computing_s = waiting_s = good_s = error_s = 0.0
        for task, _, (outcome, _, compute_s, total_s, _, began), _ in taken:
            if (job := task.job) and (since := job.waits_since) is not None:
                wait_s = began + shift_s - since
                wait_s, waited, job.waits_since = wait_s if wait_s > 0 else 0.0, True, None
                waiting_s += wait_s
            else:
                wait_s = math.nan
            all_s += total_s
            computing_s += compute_s
            if outcome <= wire.PARKED:
                good += 1
                good_s += total_s
                error_s += abs(total_s - predicted_s)
            figures.append(pack(OK if outcome <= wire.PARKED else RAISED, began, total_s, compute_s, wait_s))
        self.timeline.add(context, figures)
        row = self.totals.row(context.function, context.place)
        row.compute_s = (row.compute_s or 0.0) + computing_s
        if context.lane is not None:  # Ray does not tell how long its copies take
            row.copy_s = (row.copy_s or 0.0) + max(all_s - computing_s, 0.0)
        if waited:
            row.wait_s = (row.wait_s or 0.0) + waiting_s
        if context.place.predicted_s is not None:
            row.predicted_s += good * predicted_s
            row.actual_s += good_s
            row.error_s += error_s

    def ran_on_ray(self, task: Value, place: Placement, sent_at: float, began: float, failed: bool) -> None:
        """`began` is on the node's clock."""
        seconds = place.actual_s or 0.0
        offset = self.clocks.offset(place.node, sent_at, began, began + seconds, time.perf_counter())
        receipt = wire.RAISED if failed else wire.VALUE, None, seconds, seconds, 0, began
        self._ran(Context(task.name, place, None, offset), [(task, 0, receipt, None)])

    def cut_short(self, function: str, place: Placement, lane: int, sent_at: float, outcome: int) -> None:
        """A lane ended without answering. All that is known is how long it had the batch."""
        figures = FIGURES.pack(outcome, sent_at, time.perf_counter() - sent_at, math.nan, math.nan)
        self.timeline.add(Context(function, place, lane), [figures])
