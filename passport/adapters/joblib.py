"""A joblib backend that runs the calls of a `Parallel` on a Fleet."""

import copy
import hashlib
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import ray

from passport.cluster.fleet.executor import Fleet
from passport.cluster.fleet.future import TaskFuture
from passport.cluster.fleet.threads import Worker
from passport.cluster.tasks.joblib_calls import Call, Calls, Slot, run_calls
from passport.cluster.tasks.shapes import largest_array
from passport.cluster.tasks.sizing import identify
from passport.cluster.tasks.task import Task
from passport.cluster.tasks.values import is_scalar, plainly_within, writes_to_file
from passport.model.extras import require

require("joblib", "1.5", "joblib")

import joblib  # noqa: E402
from joblib.parallel import FallbackToBackend, ParallelBackendBase  # noqa: E402

_TASK_S = 0.1  # shorter calls share a task
# joblib keeps two batches under way for each job. With several tasks in each, the planner sees far enough
# ahead to give work to a slow core too.
_TASKS_IN_BATCH = 4
_AHEAD_BYTES = 2**23  # calls with more input of their own are not read ahead like that
_starting = threading.Lock()
_own: list[Fleet] = []


def register(fleet: Fleet | None = None) -> None:
    """Make `joblib.parallel_config(backend="passport")` known. By default it has a Fleet of its own."""
    joblib.register_parallel_backend("passport", lambda **options: Backend(**{"fleet": fleet} | options))


class Backend(ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, fleet: Fleet | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._given = fleet

    def _fleet(self) -> Fleet:
        with _starting:
            if not self._given and not (_own and _own[0].task_group().is_open):
                _own[:] = [Fleet()]
            return self._given or _own[0]

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        # With 1, joblib would run all in the caller, and the cluster's only core may be elsewhere.
        return (
            n_jobs if n_jobs > 0 else max(self._fleet().task_group().cores() + 1 + n_jobs, 1 + (n_jobs == -1))
        )

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        """A `parallel_config` has one backend, and each `Parallel` in it needs a state of its own."""
        raise FallbackToBackend(_OneParallel(self._given, nesting_level=self.nesting_level))


@dataclass(eq=False)
class _Batch:
    callback: Callable[["_Batch"], None]
    results: list[list[Any]] = field(default_factory=list)  # by task
    left: int = 0
    error: BaseException | None = None


class _OneParallel(Backend):
    _run: Any = None  # none with n_jobs=1, where joblib makes the calls itself

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        self.parallel = parallel
        most_bytes = options.get("max_nbytes") if options.get("mmap_mode") == "r" else None
        self._copied_bytes: float = math.inf if most_bytes is None else most_bytes
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        # After an error joblib keeps batches that it had cut, and would give their results to the next call.
        while (stale := getattr(self.parallel, "_ready_batches", None)) and not stale.empty():
            stale.get()
        self._run = _Run(self, self._fleet(), self._copied_bytes)

    def stop_call(self) -> None:
        self._run.worker.finish()

    def compute_batch_size(self) -> int:
        return self._run.batch_size() if self._run else 1

    def submit(self, func: Any, callback: Any = None) -> _Batch:
        return self._run.submit(func.items, callback)

    def retrieve_result_callback(self, out: _Batch) -> list[Any]:
        if out.error is not None:
            raise out.error
        return [result for results in out.results for result in results]

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._run:
            self._run.abort()


class _Run:
    """One call of a `Parallel`."""

    def __init__(self, backend: _OneParallel, fleet: Fleet, copied_bytes: float) -> None:
        parallel, self._group = backend.parallel, fleet.task_group()
        n_jobs, has_timeout = backend.effective_n_jobs(parallel.n_jobs), parallel.timeout is not None
        self._nested, self._copied_bytes = backend.get_nested_backend(), copied_bytes
        # joblib times its wait for the oldest call, which a later one must then not overtake.
        self._room = n_jobs if has_timeout or n_jobs < self._group.cores() else math.inf
        self._looks_ahead = self._room == math.inf and not parallel.return_generator
        self._calls_in_task, self._own_bytes = 1, 0
        self._waiting: deque[tuple[_Batch, int, list[Call]]] = deque()
        self._template = Task(run_calls)
        self._lock = threading.Lock()
        # joblib's callback reads the user's iterator, which may wait for another Parallel's callbacks.
        self.worker = Worker("joblib")

    def batch_size(self) -> int:
        ahead = self._looks_ahead and 0 < self._own_bytes < _AHEAD_BYTES
        return self._calls_in_task * (_TASKS_IN_BATCH if ahead else 1)

    def submit(self, calls: list[Call], callback: Any) -> _Batch:
        batch, step = _Batch(callback), self._calls_in_task
        alike = [list(group) for _, group in groupby(calls, lambda call: id(_unwrapped(call[0])))]
        if len(alike) > _TASKS_IN_BATCH:  # such as a new lambda for each call
            alike = [calls]
        pieces = [group[i : i + step] for group in alike for i in range(0, len(group), step)]
        batch.results, batch.left = [[] for _ in pieces], len(pieces)
        with self._lock:
            self._waiting += ((batch, place, piece) for place, piece in enumerate(pieces))
        self._send()
        return batch

    def abort(self) -> None:
        with self._lock:
            self._room = -math.inf
            self._waiting.clear()
        self._group.cancel()

    def _send(self) -> None:
        with self._lock:
            while self._waiting and self._room > 0:
                batch, place, calls = self._waiting.popleft()
                self._room -= 1
                try:
                    future = self._group.submit(self._task(calls), self._arguments(calls))
                except Exception as error:  # raised in a callback, it would leave the caller waiting
                    self.worker.add(self._end, batch, error)
                    continue
                self._own_bytes = 1 + future.input_bytes
                future.add_done_callback(
                    lambda done, at=(batch, place): self.worker.add(self._receive, done, *at)  # type: ignore[misc]
                )

    def _task(self, calls: list[Call]) -> Task:
        function, args, kwargs = calls[0]
        name, code_hash = identify(function)
        # scikit-learn fits every estimator through one function, so argument types must tell them apart.
        types = hashlib.sha256(repr([type(each).__name__ for each in args]).encode()).hexdigest()[:6]
        task, largest = copy.copy(self._template), largest_array((*args, *kwargs.values()))
        task.identity = name, f"{code_hash}/{types}"
        task.size = len(calls) * max(math.prod(largest[0] if largest else ()), 1)
        return task

    def _arguments(self, calls: list[Call]) -> tuple[Any, ...]:
        """What the first and last call share is likely in other tasks too, so it is passed separately."""
        first, last = ({id(x): x for x in (c[0], *c[1], *c[2].values())} for c in (calls[0], calls[-1]))
        shared = [value for id_, value in first.items() if id_ in last and self._may_share(value)]
        slots = {id(value): Slot(place) for place, value in enumerate(shared)}
        slotted = [
            (
                slots.get(id(function), function),
                tuple([slots.get(id(value), value) for value in args]),
                {name: slots.get(id(value), value) for name, value in kwargs.items()},
            )
            for function, args, kwargs in calls
        ]
        return Calls(slotted, self._nested, self._copied_bytes), *shared

    def _may_share(self, value: Any) -> bool:
        """Not if it is an ObjectRef, which the Fleet would fetch.

        Nor if it holds a small view of a memmap, which would become writable.
        """
        if is_scalar(value) or isinstance(value, ray.ObjectRef):
            return False
        views = (each for each in plainly_within(value).values() if type(each) is np.ndarray)
        return not any(view.nbytes <= self._copied_bytes and writes_to_file(view) for view in views)

    def _receive(self, future: TaskFuture, batch: _Batch, place: int) -> None:
        try:
            batch.results[place] = results = future.result()
        except BaseException as error:
            self._end(batch, error)
            return
        seconds = max((future.placement and future.placement.actual_s) or 0, 1e-6)
        self._calls_in_task = max(int(min(_TASK_S / seconds, 4) * len(results)), 1)
        with self._lock:
            self._room += 1
        self._send()
        batch.left -= 1
        if not batch.left:
            self._end(batch, None)

    def _end(self, batch: _Batch, error: BaseException | None) -> None:
        if batch.error is None:
            batch.error = error
            batch.callback(batch)


def _unwrapped(function: Any) -> Any:
    return getattr(function, "__wrapped__", function)
