"""What `map_batches` takes: for each kind of data, how rows are cut into batches, and results joined."""

import copy
import sys
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import ObjectLostError

from passport.cluster.fleet.future import InStore, TaskFuture
from passport.cluster.fleet.task_group import TaskGroup
from passport.cluster.tasks import blocks
from passport.cluster.tasks.task import Task
from passport.model.errors import TaskLostError, UsageError, unknown
from passport.placement.batch_planner import BatchPlanner

_PULL_S = 0.05  # a slow iterator must not hold back the results that are there
_WINDOW = 8  # how far an iterator is read beyond its reader, in what it takes to fill the lanes
Run = Callable[[], Iterator[Any]]


class Sent(NamedTuple):
    body: TaskFuture
    result: TaskFuture
    size_bytes: float  # of its rows


class Rows:
    """A list, and the base of the other kinds."""

    kind = "list"
    has_ended = True
    is_behind = False  # more rows are wanted at once
    is_lazy = False  # its results are read as they come

    def __init__(self, data: Any, group: TaskGroup, task: Task) -> None:
        self._data, self._group, self._task = data, group, task
        group.ship(task)

    def feed(self, planner: BatchPlanner, delivered: int) -> None:
        if not planner.known_rows:
            planner.add_rows(len(self._data))

    def send(self, start: int, stop: int, device_id: str | None, kind: str | None) -> Sent:
        future = self._group.submit(_for(self._task, stop - start, device_id), (self._cut(start, stop),))
        return Sent(future, future, future.input_bytes)

    def receive(self, future: TaskFuture, start: int, stop: int) -> Any:
        result = future.result()
        if (rows := self._as_rows(result, start, stop)) is None:
            raise UsageError(
                f"{self._task.settings().sizing.blank.function} returned a {type(result).__name__}, "
                f"which cannot be joined as the rows of a {self.kind}"
            )
        return rows

    def join(self, run: Run) -> Any:
        results = list(run())
        return self._joined(results) if results else self._cut(0, 0)

    def _cut(self, start: int, stop: int) -> Any:
        return list(self._data[start:stop])

    def _as_rows(self, result: Any, start: int, stop: int) -> Any:
        """Not a tuple or a dict, which would more likely hold columns."""
        is_array = hasattr(result, "__array__") and np.ndim(result) > 0 and not hasattr(result, "columns")
        return result if is_array or isinstance(result, list) else None

    def _joined(self, results: list[Any]) -> Any:
        return list(chain.from_iterable(results))


def _for(task: Task, rows: int, device_id: str | None) -> Task:
    twin = copy.copy(task)
    twin.size, twin.device = rows, device_id or task.device
    return twin


class _Array(Rows):
    kind = "NumPy array"

    def _cut(self, start: int, stop: int) -> Any:
        rows = self._data[start:stop]
        return np.asarray(rows) if isinstance(rows, np.memmap) else rows

    def _joined(self, results: list[Any]) -> Any:
        filled = [result for result in results if len(result)] or results  # an empty list has no dtype
        return (np.ma if any(map(np.ma.isMaskedArray, filled)) else np).concatenate(filled)


class _Frame(Rows):
    kind = "DataFrame"

    def _cut(self, start: int, stop: int) -> Any:
        return self._data.iloc[start:stop].copy()  # a view may be pickled with all of its base

    def _as_rows(self, result: Any, start: int, stop: int) -> Any:
        pandas = sys.modules["pandas"]
        parts = result.values() if isinstance(result, Mapping) else [result]
        has_index = any(isinstance(part, pandas.DataFrame | pandas.Series) for part in parts)
        if not (has_index or isinstance(result, Mapping)) and super()._as_rows(result, start, stop) is None:
            return None
        if not isinstance(result, pandas.DataFrame | pandas.Series):
            is_column = self._data.ndim == 1 and not isinstance(result, Mapping) and np.ndim(result) == 1
            result = pandas.Series(result) if is_column else pandas.DataFrame(result)
        # A new index would start again with each batch.
        if len(result) == stop - start and result.index.identical(pandas.RangeIndex(len(result))):
            return result.set_axis(self._data.index[start:stop])
        if not has_index:
            raise UsageError("a function that drops or adds rows of a DataFrame must return a DataFrame")
        return result

    def _joined(self, results: list[Any]) -> Any:
        results = [result for result in results if len(result)] or results
        joined, first = sys.modules["pandas"].concat(results), results[0]
        # pandas forgets that a column is categorical if the batches' categories differ.
        if joined.ndim == 1:
            return joined.astype("category") if first.dtype == "category" else joined
        return joined.astype(
            {name: "category" for name, dtype in first.dtypes.items() if dtype == "category"}
        )


class _Table(Rows):
    kind = "pyarrow Table"

    def _cut(self, start: int, stop: int) -> Any:
        # Ray pickles a table's slice without its base.
        return sys.modules["pyarrow"].table(self._data.slice(start, stop - start))

    def _as_rows(self, result: Any, start: int, stop: int) -> Any:
        arrow = sys.modules["pyarrow"]
        if _is(result, "pandas", "DataFrame"):
            return arrow.Table.from_pandas(result, preserve_index=False)
        return arrow.table(result) if isinstance(result, Mapping | arrow.Table | arrow.RecordBatch) else None

    def _joined(self, results: list[Any]) -> Any:
        return sys.modules["pyarrow"].concat_tables(results, promote_options="permissive")


class _Iterator(Rows):
    has_ended, is_lazy = False, True

    def __init__(self, data: Iterator[Any], group: TaskGroup, task: Task) -> None:
        super().__init__(data, group, task)
        self._held: list[Any] = []
        self._first = 0  # the number of the first row that is held
        self._error: Exception | None = None  # for the reader, once it gets that far

    def feed(self, planner: BatchPlanner, delivered: int) -> None:
        del self._held[: delivered - self._first]
        self._first, ahead, before = delivered, planner.rows_ahead(), len(self._held)
        wanted = min(before + ahead - planner.free_rows, _WINDOW * ahead)
        give_up = time.monotonic() + _PULL_S
        try:
            while not self.has_ended and len(self._held) < wanted and time.monotonic() < give_up:
                self._held.append(next(self._data))
        except Exception as error:
            self.has_ended, self._error = True, None if isinstance(error, StopIteration) else error
        self.is_behind = not self.has_ended and len(self._held) < wanted
        planner.add_rows(len(self._held) - before)

    def _cut(self, start: int, stop: int) -> Any:
        return self._held[start - self._first : stop - self._first]

    def join(self, run: Run) -> Iterator[Any]:
        for result in run():
            yield from result
        if self._error is not None:
            raise self._error


class _Dataset(Rows):
    """The caller holds only references to its blocks."""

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
            future = submit(_for(self._whole, stop - start, device_id), (cuts,))
            return Sent(future, future, size_bytes)
        # A lane converts arrays only on their way into a task and out of it.
        batch = submit(_for(self._gather, stop - start, None), (cuts, self._format))
        body = submit(_for(self._task, stop - start, device_id), (batch,))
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
            # Its inputs are gone when a result turns out to be lost, and need not come again in that order.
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


def _is(data: Any, module: str, *names: str) -> bool:
    """A library that has not been imported has made no data."""
    return any(isinstance(data, getattr(sys.modules.get(module), name, ())) for name in names)


def rows_of(data: Any, batch_format: str | None, group: TaskGroup, task: Task) -> Rows:
    if _is(data, "ray.data", "Dataset"):
        return _Dataset(data, group, task, batch_format or "numpy")
    if batch_format is not None:
        raise UsageError("batch_format is for a Ray Dataset: other batches are of the data's own kind")
    if isinstance(data, np.ndarray) and data.ndim:
        return _Array(data, group, task)
    if _is(data, "pandas", "DataFrame", "Series"):
        return _Frame(data, group, task)
    if _is(data, "pyarrow", "Table", "RecordBatch"):
        return _Table(data, group, task)
    if isinstance(data, list | tuple | range):
        return Rows(data, group, task)
    if isinstance(data, Iterator):
        return _Iterator(data, group, task)
    advice = ": pass list(data) or iter(data)" * (isinstance(data, Iterable) and not isinstance(data, str))
    raise UsageError(
        "map_batches takes an array, list, DataFrame, Arrow table, iterator or Ray Dataset, "
        f"not a {type(data).__name__}{advice}"
    )
