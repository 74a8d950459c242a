"""`Fleet.map_batches`: carries out the batch planner's choices, in the caller's thread."""

import copy
import inspect
import math
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from passport.cluster.fleet.dataset_rows import DatasetRows
from passport.cluster.fleet.future import InStore, TaskFuture
from passport.cluster.fleet.progress import Progress
from passport.cluster.fleet.row_sources import Rows, Sent, is_of, rows_of
from passport.cluster.fleet.side_lanes import is_side_device
from passport.cluster.fleet.task_group import TaskGroup
from passport.cluster.tasks.failures import is_out_of_gpu_memory
from passport.cluster.tasks.task import Task
from passport.model.errors import PlacementError, TaskLostError, UsageError
from passport.placement.batch_planner import Batch, BatchPlanner

_LOOK_S = 0.1  # between two looks at the devices
_FAR_S = 0.02  # a result that takes longer to come is fetched by another thread
_FEEDER_CORES = 2  # left free for each lane of a GPU that has side lanes: feeding it is their best use


def map_batches(group: TaskGroup, fn: Any, data: Any, batch_format: str | None, progress: bool) -> Any:
    if inspect.isclass(fn) and "__call__" in dir(fn):  # as in Ray Data: an instance for each worker
        kind = fn
        fn = Task(lambda instance, batch: instance(batch), setup=lambda device: kind())
        fn.identity = f"{kind.__module__}.{kind.__qualname__}", ""
    task = group.prepare(fn)
    if task.ray_options is not None:
        raise UsageError("map_batches cannot run a function that asks for what only Ray can give")
    # A batch's cost is learned by its number of rows, whatever unit the task's class has.
    by_rows, (name, code_hash) = copy.copy(task), task.settings().sizing.blank[:2]
    by_rows.identity, by_rows.kernel_class = (name, f"{code_hash}/rows"), None
    if is_of(data, "ray.data", "Dataset"):
        rows: Rows = DatasetRows(data, group, by_rows, batch_format or "numpy")
    elif batch_format is None:
        rows = rows_of(data, group, by_rows)
    else:
        raise UsageError("batch_format is for a Ray Dataset: other batches are of the data's own kind")

    def run() -> Iterator[Any]:
        shown = Progress(name, "row", lambda: group.is_open) if progress else None
        return _Map(group, task, rows, shown).results()

    return rows.join(run)


class _Map:
    def __init__(self, group: TaskGroup, task: Task, rows: Rows, progress: Progress | None) -> None:
        self._progress = progress
        self._group = group
        self._task = task
        self._rows = rows
        self._planner = BatchPlanner(self._may_move)
        self._sent: dict[Batch, Sent] = {}
        self._done: dict[int, tuple[int, Any, BaseException | None]] = {}  # by first row
        self._kinds: dict[str, str] = {}  # of the devices in use
        self._refusing: set[str] = set()
        self._beside: dict[str, str] = {}  # for side lanes in use, their GPU
        self._narrow: set[str] = set()  # GPUs whose side lanes have failed
        self._speeds: dict[str, tuple[float, float]] = {}  # by node: from the caller, and back
        self._fetchers = ThreadPoolExecutor(thread_name_prefix="passport-fetch")
        self._fetching: dict[Batch, Future[Any]] = {}
        self._looked_at = -math.inf

    def results(self) -> Iterator[Any]:
        """One for each batch, in order."""
        planner, next_row, progress = self._planner, 0, self._progress
        if progress:
            progress.start(math.inf)
        try:
            while True:
                self._look_at_devices()
                self._rows.feed(planner, next_row)
                if progress and self._rows.has_ended:
                    progress.set_total(planner.known_rows)
                for batch in planner.plan(time.monotonic(), self._rows.has_ended):
                    self._send(batch)
                while next_row in self._done:
                    next_row, result, error = self._done.pop(next_row)
                    if error is not None:
                        raise error
                    yield result
                if self._rows.has_ended and next_row == planner.known_rows:
                    break
                futures = [self._fetching.get(batch, sent.result) for batch, sent in self._sent.items()]
                wait(futures, _LOOK_S * (not self._rows.is_behind), FIRST_COMPLETED)
                for batch in [batch for batch, sent in self._sent.items() if self._has_come(batch, sent)]:
                    self._fetching.pop(batch, None)
                    self._receive(batch, self._sent.pop(batch))
        except BaseException:
            self._group.cancel()
            raise
        finally:
            self._fetchers.shutdown(wait=False, cancel_futures=True)
            if progress:
                progress.close()
        for sent in self._sent.values():  # second runs of rows that are done
            sent.body.cancel()

    def _has_come(self, batch: Batch, sent: Sent) -> bool:
        """Whether its result is at hand. Other threads fetch over slow links, so this one keeps sending."""
        if not sent.result.done():
            return False
        is_far = not batch.span.is_done and self._link_s(batch, 0, _bytes_of(sent.result)) > _FAR_S
        if is_far and batch not in self._fetching:
            self._fetching[batch] = self._fetchers.submit(sent.result.result)
        return batch not in self._fetching or self._fetching[batch].done()

    def _link_s(self, batch: Batch, input_bytes: float, result_bytes: float) -> float:
        there, back = self._speeds.get(batch.device.node, (math.inf, math.inf))
        return max(input_bytes / there, result_bytes / back)

    def _look_at_devices(self) -> None:
        if time.monotonic() < self._looked_at + _LOOK_S:
            return
        work = self._task.settings().sizing.blank
        usable = {
            p: count for p, count in self._group.lanes(work).items() if p.device_id not in self._refusing
        }
        gpus = {p.device_id for p in usable if p.device_kind == "gpu"} - self._narrow
        self._beside, feeding = {}, Counter[str]()
        if gpus and self._task.retries:  # what fails on a side lane is run again
            behind = gpus & self._planner.behind(time.monotonic(), self._rows.has_ended)
            for side, count in self._group.side_lanes(self._rows.work, behind).items():
                if side.beside in gpus:
                    usable[side], self._beside[side.device_id] = count, side.beside
                    feeding[side.ray_node_id] += 1 + count
        free = {
            p: n - _FEEDER_CORES * feeding[p.ray_node_id] * (p.device_kind == "cpu")
            for p, n in usable.items()
        }
        self._planner.set_devices({p.device_id: (p.ray_node_id, n) for p, n in free.items() if n > 0})
        if self._rows.is_at_caller:
            self._speeds = self._group.link_speeds({p.ray_node_id for p in usable})
        self._kinds, self._looked_at = {p.device_id: p.device_kind for p in usable}, time.monotonic()
        for batch, sent in self._sent.items():
            if batch.device.id not in (None, *self._kinds):
                sent.body.cancel(force=self._task.retries > 0)

    def _may_move(self, batch: Batch) -> bool:
        return batch in self._sent and (self._sent[batch].body.cancel() or self._task.retries > 0)

    def _send(self, batch: Batch) -> None:
        span, device_id = batch.span, batch.device.id
        try:
            self._sent[batch] = self._rows.send(
                span.start, span.stop, device_id, self._kinds.get(device_id or "")
            )
        except PlacementError:
            if device_id is None:
                raise
            self._give_up_device(batch)

    def _give_up_device(self, batch: Batch) -> None:
        self._refusing.add(str(batch.device.id))
        self._looked_at, batch.device.lanes = -math.inf, 0
        self._planner.returned(batch)

    def _receive(self, batch: Batch, sent: Sent) -> None:
        span, planner, result = batch.span, self._planner, None
        if sent.body.cancelled() and batch.device.id is not None:
            planner.returned(batch)
            return
        try:
            if (error := sent.result.exception()) is None and not span.is_done:
                result = self._rows.receive(sent.result, span.start, span.stop)
        except Exception as failure:
            error = failure
        if error is not None and not span.is_done:
            if self._is_retried(batch, sent, error):
                return
            if not self._rows.is_lazy:
                raise error
        if not span.is_done:
            self._done[span.start] = span.stop, result, error
            if self._progress and error is None:
                self._progress.count(span.rows)
        placement = sent.body.placement
        if placement and batch.device.id not in (None, placement.device_id):
            self._refusing.add(str(batch.device.id))  # the body cannot run on a GPU, and a CPU stood in
        # Transfers overlap with computing, but a device's lanes share one link.
        result_bytes = _bytes_of(sent.result)
        link_s = batch.device.lanes * self._link_s(batch, sent.size_bytes, result_bytes)
        seconds = max((placement and placement.actual_s) or 0.0, link_s)
        planner.finished(batch, seconds, sent.size_bytes + result_bytes)

    def _is_retried(self, batch: Batch, sent: Sent, error: BaseException) -> bool:
        was_lost = isinstance(error, TaskLostError)  # the system ends a lane that takes too much memory
        if batch.device.id is None or (not self._task.retries and sent.body.placement):
            return False
        lacked_memory = isinstance(error, MemoryError) or is_out_of_gpu_memory(error)
        gpu = self._beside.get(batch.device.id, batch.device.id)
        if is_side_device(batch.device.id) or (lacked_memory and gpu in self._beside.values()):
            # Only a GPU's own lane, with all of its memory, can tell whether the task is at fault.
            self._narrow.add(gpu)
            self._group.end_side_lanes(gpu)
            self._looked_at = -math.inf
            self._planner.returned(batch)
        elif isinstance(error, PlacementError):
            self._give_up_device(batch)
        elif lacked_memory or (was_lost and batch.span.rows > 1):
            if again := self._planner.out_of_memory(batch, time.monotonic()):
                self._send(again)
        else:
            return False
        return True


def _bytes_of(future: TaskFuture) -> int:
    return future.data.size_bytes if type(future.data) is InStore else getattr(future.data, "size_bytes", 0)
