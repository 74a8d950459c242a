"""The Fleet: a `concurrent.futures.Executor` that runs each task where it finishes soonest."""

import atexit
import contextlib
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passport.cluster.fleet import closing, display, summary, timeline
from passport.cluster.fleet.batch_mapping import map_batches
from passport.cluster.fleet.dispatcher import Dispatcher
from passport.cluster.fleet.explaining import explain_call, explain_future
from passport.cluster.fleet.future import TaskFuture
from passport.cluster.fleet.lane_manager import Lane
from passport.cluster.fleet.mapping import Feed, Results
from passport.cluster.fleet.parts import Options
from passport.cluster.fleet.progress import Progress
from passport.cluster.fleet.submission import Submission
from passport.cluster.fleet.task_group import TaskGroup
from passport.cluster.fleet.threads import log
from passport.cluster.nodes.head import StorePath, start_head
from passport.cluster.runtime.connect import connect, head_address
from passport.cluster.runtime.ray_internals import before_shutdown
from passport.cluster.runtime.remote import Remote, fetch
from passport.cluster.runtime.runtime_env import Environment
from passport.model.errors import ClusterError, UsageError, unknown
from passport.model.files import write_file
from passport.model.names import listed
from passport.model.nodes import Node
from passport.placement import Policy
from passport.placement.explain import Verdict
from passport.placement.policy import find_policy

if TYPE_CHECKING:
    import pyarrow as pa

_IDLE_S = (1.0, 10.0)  # a CPU lane comes back in milliseconds, a GPU lane in seconds
_unfinished_maps: set["Fleet"] = set()  # kept alive until their maps have been submitted
# What Python's exit does for each: its head's address, and whether to stop its running tasks.
_at_exit: "weakref.WeakKeyDictionary[Dispatcher, tuple[str | None, bool]]" = weakref.WeakKeyDictionary()


class Fleet(Executor):
    """Takes lanes from Ray as tasks need them, and gives idle ones back.

    policy: "default", "fastest", "threshold", or a `passport.placement.Policy`.
    exclude: nodes, by name, id or address, and ids of devices, to stay off.
    max_cpus: the most cores to hold at once.
    share_gpus: also use a GPU that a process outside Ray is using.
    idle_s: how long to keep an idle lane. By default 1 s on a CPU and 10 s on a GPU.
    runtime_env: as in `ray.init`, for this Fleet's tasks.
    """

    def __init__(
        self,
        *,
        policy: str | Policy | None = None,
        exclude: Iterable[str] | str = (),
        max_cpus: int | None = None,
        share_gpus: bool = False,
        idle_s: float | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        store: StorePath = None,
        address: str | None = None,
    ) -> None:
        chosen, excluded = find_policy(policy), listed(exclude)
        for name, value in (("max_cpus", max_cpus), ("idle_s", idle_s)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise UsageError(f"{name} must be a number from 0, not {value!r}")
        connect(address)
        most_cpus, idle = (
            math.inf if max_cpus is None else max_cpus,
            _IDLE_S if idle_s is None else (idle_s, idle_s),
        )
        options = Options(chosen, excluded, most_cpus, share_gpus, idle, Environment(runtime_env))
        self._head = head_address()
        registry = start_head(store)
        learned = registry.send("read", "records", ["FROM task_runs"])
        benched = registry.send("read", "benched_times", [])
        self._dispatcher = dispatcher = Dispatcher(registry, options)
        self._submission = Submission(dispatcher, most_cpus)
        self._most_cpus = most_cpus
        self._feeds: dict[Feed, None] = {}  # of maps that have more to submit
        try:
            parts = dispatcher.parts
            _check_names(excluded, parts.membership.gather(parts.news), registry)
            dispatcher.post(parts.estimator.recall, fetch(learned), fetch(benched))
            parts.membership.start()
            self._await(lambda lane: not lane.process or lane.process.pid)
            if why := dispatcher.ask(parts.devices.why_all_are_broken):
                raise ClusterError(why)
        except BaseException:
            dispatcher.post(dispatcher.abort)
            with contextlib.suppress(ClusterError):
                closing.join(dispatcher, self._head)
            raise
        _at_exit[dispatcher] = self._head, False
        weakref.finalize(self, dispatcher.post, dispatcher.close, False).atexit = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TaskFuture:
        """Futures and ObjectRefs among the arguments arrive as their values."""
        return self._submission.submit(self._submission.task_for(fn), None, args, kwargs)

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[Any]:
        """Results in order. Lists are submitted whole; iterators, even endless ones, as results are taken.

        Shutdown submits the rest of an iterator, unless the caller has begun to read its results.
        `buffersize` bounds the tasks under way. `chunksize` has no effect: tiny tasks are batched anyway.
        `progress` shows on stderr how many tasks are done.
        """
        give_up = None if timeout is None else time.monotonic() + timeout
        self._submission.require_open()
        task = self._submission.task_for(fn)
        programs = self._submission.programs(task)
        lanes = sum(profile.cores for profile in self._dispatcher.parts.devices.profiles.values())
        name, stopped = task.settings().sizing.blank.function, self._dispatcher.stopped
        shown = Progress(name, "task", lambda: not stopped.is_set()) if progress else None
        feed = Feed(
            lambda args: self._submission.submit(task, programs, args, {}),
            iterables,
            buffersize,
            lanes,
            shown,
        )
        if not feed.is_exhausted:
            self._feeds[feed] = None
            _unfinished_maps.add(self)
            feed.on_exhausted = self._forget
        return Results(feed, give_up)

    def map_batches(
        self, fn: Callable[..., Any], data: Any, *, batch_format: str | None = None, progress: bool = False
    ) -> Any:
        """Apply `fn` to batches of rows, in sizes that suit each device, and join the results in order.

        data: an array, list, DataFrame, Arrow table, iterator or Ray Dataset. The result is of the same kind.
        batch_format: for a Dataset, as in Ray Data: "numpy" (the default), "pandas" or "pyarrow".
        progress: show on stderr how many rows are done.
        """
        return map_batches(self.task_group(), fn, data, batch_format, progress)

    def task_group(self) -> TaskGroup:
        """For this package's adapters."""
        return TaskGroup(self._dispatcher, self._submission, self._most_cpus)

    def _forget(self, feed: Feed) -> None:
        feed.on_exhausted = None
        self._feeds.pop(feed, None)
        if not self._feeds:
            _unfinished_maps.discard(self)

    def explain(self, fn: Callable[..., Any] | TaskFuture, /, *args: Any, **kwargs: Any) -> list[Verdict]:
        """Each device's compute, copy and queue time for this call as things stand, or why it is ruled out.

        Nothing runs. Given the future of a task that has not ended, it also counts that task's readers.
        """
        if isinstance(fn, TaskFuture):
            return explain_future(self._dispatcher, fn)
        return explain_call(self._dispatcher, self._submission.task_for(fn).settings().sizing, args, kwargs)

    def summary(self) -> "pa.Table":
        """What has run where: a row for each function and device. See docs/guides/observing.md."""
        return summary.to_table(self._dispatcher.read(self._dispatcher.parts.history.totals.snapshot))

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest 100,000 runs of tasks as a timeline, which https://ui.perfetto.dev opens."""
        if not isinstance(path, str | os.PathLike) or not os.path.basename(path):
            raise UsageError(f"trace takes the path of the file to write, not {path!r}")
        spans = self._dispatcher.read(self._dispatcher.parts.history.timeline.snapshot)
        write_file(Path(path).expanduser(), timeline.to_json(spans))

    def __repr__(self) -> str:
        dispatcher = getattr(self, "_dispatcher", None)  # a debugger may look while it is being made
        return f"<Fleet: {display.headline(dispatcher) if dispatcher else 'starting'}>"

    def _repr_html_(self) -> str:
        return display.as_html(self._dispatcher)

    def warm(self, timeout_s: float = 60) -> None:
        """Start every lane now rather than when tasks first need it, and wait for those that Ray grants."""
        self._dispatcher.ask(self._dispatcher.open_all)
        self._await(
            lambda lane: not lane.wanted or lane.blocked or (lane.process and lane.process.pid), timeout_s
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """With `wait=False, cancel_futures=True`, tasks that still run do not keep Python from exiting."""
        dispatcher = self._dispatcher
        try:
            for feed in list(self._feeds) if not cancel_futures else ():
                feed.finish(wait)
        except KeyboardInterrupt:
            dispatcher.post(dispatcher.abort)
            raise
        finally:
            self._stop_maps()
            self._submission.close()
            dispatcher.post(dispatcher.close, cancel_futures)
        if wait:
            _at_exit.pop(dispatcher, None)
            closing.join(dispatcher, self._head)
        elif cancel_futures and dispatcher in _at_exit:
            _at_exit[dispatcher] = self._head, True

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind:
            self._stop_maps()  # one that the error kept from being read may be endless
        if kind and issubclass(kind, KeyboardInterrupt):
            self._dispatcher.post(self._dispatcher.abort)
        self.shutdown()

    def _stop_maps(self) -> None:
        for feed in list(self._feeds):
            self._forget(feed)

    def _await(self, settled: Callable[[Lane], Any], timeout_s: float = 15) -> None:
        dispatcher, give_up = self._dispatcher, time.monotonic() + timeout_s
        lanes = dispatcher.parts.lanes.by_id.values()
        while not dispatcher.ask(lambda: all(map(settled, lanes))) and time.monotonic() < give_up:
            time.sleep(0.02)


def _check_names(excluded: list[str], nodes: list[Node], registry: Remote) -> None:
    """A mistyped exclusion would send work to the very node that it was meant to spare."""
    known = {name for node in nodes for name in node.aliases}
    known.update(device.device_id for node in nodes for device in node.devices)
    if not known.issuperset(excluded):
        known.update(*registry.ask("read", "rows", ["SELECT node, device_id FROM devices"])[1])
    for name in excluded:
        if name not in known:
            raise unknown("node or device", name, known - {node.ray_node_id for node in nodes})


@atexit.register
def _finish() -> None:
    """As with other executors, submitted work is finished before Python exits, unless on an error."""
    failed = hasattr(sys, "last_value")
    for fleet in list(_unfinished_maps) if not failed else ():
        fleet.shutdown()
    for dispatcher, (head, stop) in list(_at_exit.items()):
        dispatcher.post(*((dispatcher.abort,) if failed or stop else (dispatcher.close, False)))
        _see_out(dispatcher, head)


def _abort_all() -> None:
    for dispatcher, (head, _) in list(_at_exit.items()):
        dispatcher.post(dispatcher.abort, ClusterError("Ray was shut down under the Fleet"))
        _see_out(dispatcher, head)


def _see_out(dispatcher: Dispatcher, head: str | None) -> None:
    _at_exit.pop(dispatcher, None)
    try:
        closing.join(dispatcher, head)
    except ClusterError as error:
        log.error("%s", error)


before_shutdown(_abort_all)
