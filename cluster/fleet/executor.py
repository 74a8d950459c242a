"""The Fleet: a `concurrent.futures.Executor` that runs each task where it finishes soonest."""

import atexit
import math
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

from passport.cluster.fleet.arguments import Arguments, Datum
from passport.cluster.fleet.dispatcher import Dispatcher
from passport.cluster.fleet.future import TaskFuture
from passport.cluster.fleet.job import Job
from passport.cluster.fleet.mapping import stream
from passport.cluster.nodes.head import StorePath, start_head
from passport.cluster.runtime.connect import connect
from passport.cluster.runtime.remote import fetch
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.ray_tasks import RayTask, adopt, is_ray_function
from passport.cluster.tasks.task import Programs, Task
from passport.cost import Source, Work
from passport.model.errors import PlacementError, UsageError, unknown
from passport.model.nodes import SUFFIX_MARK, Node, find_device
from passport.placement import Planner, Policy
from passport.placement import messages as m
from passport.placement.explain import Verdict, explain
from passport.placement.fit import misfit, no_fit_message
from passport.placement.policy import find_policy

_IDLE_S = (1.0, 10.0)  # a CPU lane comes back in milliseconds, a GPU lane in seconds
_MOST_TASKS = 256
_running: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Fleet(Executor):
    """Takes lanes from Ray as tasks need them, and gives idle ones back.

    policy: "default", "fastest", "threshold", or a `passport.placement.Policy`.
    exclude: names of nodes and ids of devices to stay off.
    max_cpus: the most cores to hold at once.
    share_gpus: also use a GPU that a process outside Ray is using.
    idle_s: how long to keep an idle lane. By default 1 s on a CPU and 10 s on a GPU.
    """

    def __init__(
        self,
        *,
        policy: str | Policy | None = None,
        exclude: Iterable[str] | str = (),
        max_cpus: int | None = None,
        share_gpus: bool = False,
        idle_s: float | None = None,
        store: StorePath = None,
        address: str | None = None,
    ) -> None:
        chosen, excluded = find_policy(policy), [exclude] if isinstance(exclude, str) else list(exclude)
        for name, value in (("max_cpus", max_cpus), ("idle_s", idle_s)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise UsageError(f"{name} must be a number from 0, not {value!r}")
        connect(address)
        self._max_cpus = math.inf if max_cpus is None else max_cpus
        self._arguments = Arguments()
        self._tasks: OrderedDict[int, tuple[Any, Task]] = OrderedDict()  # for callables that are not Tasks
        self._checked: tuple[Any, set[Work]] = (None, set())  # for which devices, and what is known to fit
        self._lock = threading.Lock()
        self._shut_down = False
        registry = start_head(store)
        planner = Planner(None, chosen, self._max_cpus, _IDLE_S if idle_s is None else (idle_s, idle_s))
        learned = registry.send("read", "records", ["FROM task_runs"])
        self._dispatcher = dispatcher = Dispatcher(registry, planner, excluded, share_gpus)
        try:
            _check_names(excluded, dispatcher.roster.gather(), registry)
            rows = fetch(learned)
            dispatcher.ask(lambda: planner.estimator.recall(rows))
            dispatcher.roster.start()
            self._await(lambda slots: all(slot.process.pid for slot in slots if slot.process))
        except BaseException:
            dispatcher.post(dispatcher.abort)
            raise
        _running.add(dispatcher)
        weakref.finalize(self, dispatcher.post, dispatcher.close, False).atexit = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TaskFuture:
        """Futures and ObjectRefs among the arguments arrive as their values."""
        task = self._task(fn)
        return self._submit(task, None, args, kwargs)

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """Results in order. Lists are submitted whole; iterators, even endless ones, as results are taken.

        `buffersize` bounds the tasks under way. `chunksize` has no effect: tiny tasks are batched anyway.
        """
        task = self._task(fn)
        programs = task.programs()
        lanes = sum(profile.cores for profile in self._dispatcher.upkeep.profiles.values())
        return stream(
            lambda args: self._submit(task, programs, args, {}), iterables, timeout, buffersize, lanes
        )

    def explain(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Verdict]:
        """Each device's compute, copy and queue time for this call as things stand, or why it is ruled out.

        Nothing runs. Futures and ObjectRefs count only with a `size` that does not need them.
        """
        task, dispatcher = self._task(fn), self._dispatcher
        sizes = (getattr(value, "nbytes", 0) for value in (*args, *kwargs.values()))
        work = task.work(args, kwargs, tuple(Source(n) for n in sizes if n >= wire.INLINE_BYTES), False)
        return dispatcher.ask(lambda: explain(dispatcher.planner, work))

    def warm(self, timeout_s: float = 60) -> None:
        """Start every lane now rather than when tasks first need it, and wait for those that Ray grants."""
        self._dispatcher.ask(lambda: self._dispatcher.tell(m.OpenAll()))
        self._await(
            lambda slots: all(s.blocked or (s.process and s.process.pid) for s in slots if s.wanted),
            timeout_s,
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        dispatcher = self._dispatcher
        with self._lock:
            self._shut_down = True
            dispatcher.post(dispatcher.close, cancel_futures)
        if wait:
            _join(dispatcher)

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind and issubclass(kind, KeyboardInterrupt):
            self._dispatcher.post(self._dispatcher.abort)
        self.shutdown()

    def _await(self, settled: Callable[[Any], bool], timeout_s: float = 15) -> None:
        dispatcher, give_up = self._dispatcher, time.monotonic() + timeout_s
        while (
            not dispatcher.ask(lambda: settled(dispatcher.keeper.slots.values()))
            and time.monotonic() < give_up
        ):
            time.sleep(0.02)

    def _task(self, function: Any) -> Task:
        if isinstance(function, Task):
            return function
        # By identity: a callable need not be hashable, and equal ones need not do the same.
        if entry := self._tasks.get(id(function)):
            return entry[1]
        task = adopt(function) if is_ray_function(function) else Task(function)
        with self._lock:
            self._tasks[id(function)] = function, task
            if len(self._tasks) > _MOST_TASKS:
                self._tasks.popitem(last=False)
        return task

    def _submit(
        self, task: Task, programs: Programs | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TaskFuture:
        dispatcher = self._dispatcher
        if self._shut_down or dispatcher.stopped.is_set():
            raise RuntimeError("cannot schedule new futures after shutdown")
        task = self._placeable(task)
        future = TaskFuture(dispatcher)
        job = future.job = Job(task, programs or {}, args, kwargs, future)
        try:
            job.programs = programs or task.programs()
            if all(map(wire.is_scalar, args)) and all(map(wire.is_scalar, kwargs.values())):
                job.work = task.blank_work() if task.size is None else task.work(args, kwargs, (), True)
            else:
                self._capture(job, future)
        except Exception as error:  # as in a ProcessPoolExecutor, what cannot be pickled fails its future
            dispatcher.post(dispatcher.ledger.fail, job, error)
            return future
        with self._lock:
            if self._shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            dispatcher.post(dispatcher.ledger.admit, job)
        return future

    def _capture(self, job: Job, future: TaskFuture) -> None:
        args, kwargs, capture = job.args, job.kwargs, self._arguments.capture
        job.args, job.kwargs = (
            tuple(map(capture, args)),
            {name: capture(value) for name, value in kwargs.items()},
        )
        job.indirect, at_hand = True, True
        for given, taken in zip((*args, *kwargs.values()), (*job.args, *job.kwargs.values()), strict=True):
            if type(taken) is Datum:
                if isinstance(given, TaskFuture) and given.dispatcher is not self._dispatcher:
                    raise UsageError("that future is another Fleet's: pass future.ref() instead")
                at_hand &= not isinstance(given, TaskFuture) and given is not taken.ref
                if taken.facts:
                    taken.facts.uses += 1
                    future.input_bytes += taken.facts.size_bytes * (taken.facts.uses == 1)
        if at_hand:
            job.assess(args, kwargs)

    def _placeable(self, task: Task) -> Task:
        """Raises at once if no live device could ever run it."""
        profiles, work = self._dispatcher.upkeep.profiles, task.blank_work()
        if self._checked[0] is not profiles or len(self._checked[1]) > 1024:
            self._checked = profiles, set()
        if work in self._checked[1] or type(task) is RayTask:
            return task
        if task.device not in (None, "cpu", "gpu", *profiles):
            try:
                return self._placeable(
                    task.options(device=find_device(str(task.device), profiles.values()).device_id)
                )
            except UsageError as error:
                raise PlacementError(str(error)) from None
        reasons = {id_: misfit(work, p, int(min(p.cores, self._max_cpus))) for id_, p in profiles.items()}
        wanted = task.device or ("gpu" if work.devices == ("gpu",) else None)
        joining = any(not member.joined for member in self._dispatcher.roster.members.values())
        if wanted == "gpu" and not joining and not any(p.device_kind == "gpu" for p in profiles.values()):
            raise PlacementError(f"{work.function} needs a GPU, and this Fleet has none")
        if all(reasons.values()) and self._dispatcher.roster.members and not joining:
            raise PlacementError(no_fit_message(work, reasons or {"every device": "excluded"}))  # type: ignore[arg-type]
        self._checked[1].add(work)
        return task


def _check_names(excluded: list[str], nodes: list[Node], registry: Any) -> None:
    """A mistyped exclusion would send work to the very node that it was meant to spare."""
    known = {
        name for node in nodes for name in (node.name, node.name.partition(SUFFIX_MARK)[0], node.ray_node_id)
    }
    known.update(device.device_id for node in nodes for device in node.devices)
    if not known.issuperset(excluded):
        known.update(*registry.ask("read", "rows", ["SELECT node, device_id FROM devices"])[1])
    for name in excluded:
        if name not in known:
            raise unknown("node or device", name, known - {node.ray_node_id for node in nodes})


def _join(dispatcher: Dispatcher) -> None:
    try:
        dispatcher.join()
    except KeyboardInterrupt:
        dispatcher.post(dispatcher.abort)
        dispatcher.stopped.wait(5)
        raise


@atexit.register
def _finish() -> None:
    """As with other executors, submitted work is finished before Python exits, unless on an error."""
    for dispatcher in list(_running):
        dispatcher.post(*((dispatcher.abort,) if hasattr(sys, "last_value") else (dispatcher.close, False)))
        _join(dispatcher)
