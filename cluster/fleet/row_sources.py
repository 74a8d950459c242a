"""The data that `map_batches` takes from the caller: how its rows are cut, and its results joined."""

import copy
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from passport.cluster.fleet.future import TaskFuture
from passport.cluster.fleet.task_group import TaskGroup
from passport.cluster.tasks.task import Task
from passport.model.errors import UsageError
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
    is_at_caller = True  # its rows start there, and its results end there
    is_lazy = False  # its results are read as they come

    def __init__(self, data: Any, group: TaskGroup, task: Task) -> None:
        self._data, self._group, self._task = data, group, task
        self.work = task.settings().sizing.blank  # of a batch, but for its size
        group.ship(task)

    def feed(self, planner: BatchPlanner, delivered: int) -> None:
        if not planner.known_rows:
            planner.add_rows(len(self._data))

    def send(self, start: int, stop: int, device_id: str | None, kind: str | None) -> Sent:
        future = self._group.submit(for_batch(self._task, stop - start, device_id), (self._cut(start, stop),))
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
        """None if the result is not rows. A tuple or a dict is not: it more likely holds columns."""
        is_array = hasattr(result, "__array__") and np.ndim(result) > 0 and not hasattr(result, "columns")
        return result if is_array or isinstance(result, list) else None

    def _joined(self, results: list[Any]) -> Any:
        return list(chain.from_iterable(results))


def for_batch(task: Task, rows: int, device_id: str | None) -> Task:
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
        joined = sys.modules["pandas"].concat(results)
        # pandas forgets that a column is categorical if the batches' categories differ.
        if joined.ndim == 1:
            return self._categorical(joined, [result.dtype for result in results])
        all_dtypes = [result.dtypes for result in results]
        if not all(result.columns.equals(joined.columns) for result in results):
            all_dtypes = [dtypes.reindex(joined.columns) for dtypes in all_dtypes]
        for place, dtypes in enumerate(zip(*all_dtypes, strict=True)):
            present = [dtype for dtype in dtypes if not isinstance(dtype, float)]  # NaN: the batch lacks it
            joined.isetitem(place, self._categorical(joined.iloc[:, place], present))
        return joined

    def _categorical(self, column: Any, dtypes: Sequence[Any]) -> Any:
        """Its categories go in the order of an input column that has them all, or else sorted."""
        if column.dtype == "category" or any(dtype != "category" for dtype in dtypes):
            return column
        used = dtypes[0].categories.append([dtype.categories for dtype in dtypes[1:]]).unique()
        given = [self._data.dtype] if self._data.ndim == 1 else self._data.dtypes
        orders = (d.categories for d in given if d == "category" and used.isin(d.categories).all())
        order = next((o[o.isin(used)] for o in orders), sys.modules["pandas"].Categorical(used).categories)
        if any(d.ordered and not order[order.isin(d.categories)].equals(d.categories) for d in dtypes):
            raise UsageError(f"the batches of column {column.name!r} order their categories differently")
        return column.astype(type(dtypes[0])(order, dtypes[0].ordered))


class _Table(Rows):
    kind = "pyarrow Table"

    def __init__(self, data: Any, group: TaskGroup, task: Task) -> None:
        if len(data) and not 0 < len(set(data.column_names)) == data.num_columns:
            raise UsageError(
                "Ray can send a table only with at least one column, each with a name of its own"
            )
        table = sys.modules["pyarrow"].Table
        super().__init__(data if isinstance(data, table) else table.from_batches([data]), group, task)

    def _cut(self, start: int, stop: int) -> Any:
        # Ray pickles a table's slice without its base, except for the text behind string and binary views.
        rows = self._data.slice(start, stop - start)
        plain = {"string_view": "large_string", "binary_view": "large_binary"}
        for place, field in enumerate(rows.schema):
            if wider := plain.get(str(field.type)):
                rows = rows.set_column(place, field, rows.column(place).cast(wider).cast(field.type))
        return rows

    def _as_rows(self, result: Any, start: int, stop: int) -> Any:
        arrow = sys.modules["pyarrow"]
        if is_of(result, "pandas", "DataFrame"):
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


def is_of(data: Any, module: str, *names: str) -> bool:
    """A library that has not been imported has made no data."""
    return any(isinstance(data, getattr(sys.modules.get(module), name, ())) for name in names)


def rows_of(data: Any, group: TaskGroup, task: Task) -> Rows:
    if isinstance(data, np.ndarray) and data.ndim:
        return _Array(data, group, task)
    if is_of(data, "pandas", "DataFrame", "Series"):
        return _Frame(data, group, task)
    if is_of(data, "pyarrow", "Table", "RecordBatch"):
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
