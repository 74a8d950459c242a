"""A Ray Dataset as the rows of a `map_batches`."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray
from ray.exceptions import ObjectLostError

from passport.cluster.fleet.future import InStore, TaskFuture
from passport.cluster.fleet.row_sources import Rows, Run, Sent, for_batch
from passport.cluster.fleet.task_group import TaskGroup
from passport.cluster.tasks import blocks
from passport.cluster.tasks.task import Task
from passport.model.errors import TaskLostError, unknown
from passport.placement.batch_planner import BatchPlanner


class DatasetRows(Rows):
    """The caller holds only references to its blocks."""

    is_at_caller = False

    def __init__(self, data: Any, group: TaskGroup, task: Task, batch_format: str) -> None:
        if batch_format not in blocks.FORMATS:
            raise unknown("batch_format", batch_format, blocks.FORMATS)
        super().__init__(data, group, task)
        self._format = batch_format
        self._whole = task.within(partial(blocks.apply, batch_format))
        self._gather, self._to_block = Task(blocks.gather), Task(blocks.to_block)

    def feed(self, planner: BatchPlanner, delivered: int) -> None:
        while not self.has_ended and (planner.free_rows < planner.rows_ahead() or planner.lacks_block()):
            bundle = next(self._bundles, None)
            self.has_ended = bundle is None
            for ref, facts in zip(bundle.block_refs, bundle.metadata, strict=True) if bundle else ():
                if facts.num_rows:
                    self._starts.append(planner.known_rows)
                    self._blocks.append(_Block(ref, facts.num_rows, facts.size_bytes / facts.num_rows))
                    planner.add_rows(facts.num_rows, is_block=True)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple["_Block", int, int]]:
        for index in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)):
            block, first = self._blocks[index], self._starts[index]
            yield block, max(start - first, 0), min(stop - first, block.rows)

    def send(self, start: int, stop: int, device_id: str | None, kind: str | None) -> Sent:
        submit, pieces = self._group.submit, list(self._pieces(start, stop))
        cuts = [(block.ref, first, last) for block, first, last in pieces]
        size_bytes = sum(block.row_bytes * (last - first) for block, first, last in pieces)
        if self._task.arrays == "numpy" or (self._task.arrays, kind) == ("cupy", "cpu"):
            future = submit(for_batch(self._whole, stop - start, device_id), (cuts,))
            return Sent(future, future, size_bytes)
        # A lane converts arrays only on their way into a task and out of it.
        batch = submit(for_batch(self._gather, stop - start, None), (cuts, self._format))
        body = submit(for_batch(self._task, stop - start, device_id), (batch,))
        return Sent(body, submit(self._to_block, (body,)), size_bytes)

    def receive(self, future: TaskFuture, start: int, stop: int) -> Any:
        result = future.ref() if type(future.data) is InStore else future.result()
        for block, first, last in self._pieces(start, stop):
            block.done_rows += last - first
            if block.done_rows == block.rows:
                block.ref = None
        return result

    def join(self, run: Run) -> Any:
        options = self._data.context.execution_options
        kept, options.preserve_order = options.preserve_order, True
        try:
            # If a result is lost, the whole map starts again: its input blocks are gone by then, and a second
            # reading may give the rows in another order.
            for _ in range(1 + self._task.retries):
                self._starts: list[int] = []
                self._blocks: list[_Block] = []
                self._group.release_idle_cores()
                self._bundles, self.has_ended = self._data.iter_internal_ref_bundles(), False
                results = list(run())
                try:
                    result = self._joined(results)
                except ObjectLostError as error:
                    lost = error
                else:
                    result.context.execution_options.preserve_order = True
                    return result
            raise TaskLostError("results of map_batches were lost with their node") from lost
        finally:
            options.preserve_order, self._bundles = kept, iter(())

    def _joined(self, results: list[Any]) -> Any:
        if not any(isinstance(result, ray.ObjectRef) for result in results):
            return ray.data.from_blocks(results) if results else ray.data.from_items([])
        # Ray describes each block by a task of its own, and takes a second or two to start workers for that.
        self._group.release_idle_cores()
        refs: list[Any] = [each if isinstance(each, ray.ObjectRef) else ray.put(each) for each in results]
        return ray.data.from_arrow_refs(refs)


class _Block:
    def __init__(self, ref: Any, rows: int, row_bytes: float) -> None:
        self.ref, self.rows, self.row_bytes, self.done_rows = ref, rows, row_bytes, 0
