"""Passes events to the graph of tasks and values, and carries out the instructions that it returns."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from passport.cluster.fleet.forecasts import Forecasts
from passport.cluster.fleet.future import Placement, TaskFuture
from passport.cluster.fleet.history import History
from passport.cluster.fleet.job import Job
from passport.cluster.fleet.settlement import Settlement
from passport.cluster.fleet.stand_ins import likeness, work_of
from passport.cluster.fleet.threads import Post, Worker, log
from passport.cost import Work
from passport.placement import graph_messages as g
from passport.placement import messages as m
from passport.placement.graph import ACTIVE, WAITING, Graph
from passport.placement.values import Value


class Services(NamedTuple):
    """Who does what the graph asks for."""

    find: Callable[[Value], None]
    save: Callable[[Value, Any], None]
    run_on_ray: Callable[[Value], None]
    stop: Callable[[Value], None]  # a task that is no longer wanted, wherever it runs
    free: Callable[[bytes, frozenset[str]], None]
    forget: Callable[[Value], None]  # a value whose future was dropped
    consider: Callable[[Value], None]  # a waiting task that might now be sent ahead, to its inputs' lane


def on_cpu(work: Work) -> Work:
    """The same work, for CPUs only. That overrides `device="gpu"`, since a right answer comes first."""
    return work._replace(devices=("cpu",), forced=work.forced if "/cpu-" in str(work.forced) else "cpu")


class GraphDriver:
    def __init__(
        self,
        graph: Graph,
        forecasts: Forecasts,
        post: Post,
        tell: Callable[[m.Event], None],
        helper: Worker,
        services: Services,
        history: History,
    ) -> None:
        """`tell` passes an event to the planner. `helper` runs users' size functions."""
        self._graph = graph
        self._forecasts = forecasts
        self._post = post
        self._tell = tell
        self._helper = helper
        self._services = services
        self.futures = Settlement(post, self._released, history)
        self._cpu_only: set[tuple[str, str]] = set()  # functions that CuPy cannot run

    def submit(self, future: TaskFuture) -> None:
        task = future.value
        self.futures.add(future)
        self.report(g.Submitted(task))
        if task.state is WAITING and task.job.settings.ray_options is None:
            job: Job = task.job
            job.work, job.guessed = self._forecasts.work(task), True
            self._tell(m.Foreseen(task, job.work or job.settings.sizing.blank))
            self._services.consider(task)

    def report(self, event: g.Event) -> None:
        for instruction in self._graph.handle(event):
            if type(instruction) is g.Publish:
                self.futures.publish(instruction.value)
                if instruction.value.readers:
                    self.note_progress([instruction.value])
            elif type(instruction) is g.Ready:
                self._ready(instruction.task)
            elif type(instruction) is g.Find:
                self._services.find(instruction.value)
            elif type(instruction) is g.Save:
                self._services.save(*instruction)
            elif type(instruction) is g.Free:
                self._services.free(*instruction)

    def note_progress(self, values: Iterable[Value]) -> None:
        """These values' tasks were sent to a lane or have ended, so their readers might be sent ahead."""
        for value in values:
            for reader in value.readers:
                self._services.consider(reader)

    def _released(self, value: Value) -> None:
        self._services.forget(value)
        self.report(g.Released(value))

    def start(self, task: Value, placement: Placement | None) -> bool:
        """Whether a task that was ready can and should run. From here on only force cancels it."""
        if task.state is not ACTIVE:
            return False
        if task.inputs and not all(map(Graph.is_readable, task.inputs)):
            self.take_back(task)
            return False
        return self.start_ahead(task, placement)

    def start_ahead(self, task: Value, placement: Placement | None = None) -> bool:
        """As `start`, whatever the state of its inputs."""
        if not (wanted := self.futures.start(task, placement)):
            self.report(g.Failed(task, CancelledError()))
        return wanted

    def take_back(self, task: Value) -> None:
        """Its lane did not begin it. Unless it ran before, it can be cancelled again."""
        if task.state is ACTIVE and not task.faults and task.job.gpu_error is None:
            self.futures.undo_start(task)
        self.report(g.Returned(task))

    def retry(self, task: Value, fault: str | None = None) -> None:
        """Its run gave no answer that counts. A `fault` uses up one of its retries, and may so fail it."""
        if task.state is not ACTIVE:
            return
        task.job.waits_since = time.perf_counter()
        self.report(g.Returned(task) if fault is None else g.Faulted(task, fault))
        if task.error is None:
            self.futures.note_retry(task)

    def withdraw(self, task: Value) -> None:
        """Its future is cancelled, or is to be although it is running."""
        if (started := self.futures.cancel(task)) is None:
            return
        self._tell(m.Withdrawn(task))
        self.report(g.Failed(task, CancelledError()))
        if started:
            self._services.stop(task)

    def cancel_pending(self) -> None:
        # The newest first, so that they are cancelled before an input's cancelling fails them.
        for task in reversed(self.futures.not_started()):
            self.withdraw(task)

    def fail_all(self, error: BaseException | None) -> None:
        self.fail(list(self._graph.open_tasks), CancelledError() if error is None else error)

    def fail(self, tasks: list[Value], error: BaseException) -> None:
        for task in tasks:
            self._tell(m.Withdrawn(task))
            self.report(g.Failed(task, error))

    # Queueing

    def _ready(self, task: Value) -> None:
        if task.state is not ACTIVE:
            return
        job: Job = task.job
        if job.waits_since is None:  # its result was lost, and is made again
            job.waits_since = time.perf_counter()
        if job.settings.ray_options is not None:
            self._services.run_on_ray(task)
        elif job.work is not None and not job.guessed:
            self._queue(task, job.work)
        else:
            args, kwargs = job.arguments(likeness)
            if callable(job.settings.sizing.size):
                self._helper.add(
                    lambda: self._post(self._sized, task, work_of(job.settings.sizing, args, kwargs))
                )
            else:
                self._sized(task, work_of(job.settings.sizing, args, kwargs))

    def _sized(self, task: Value, work: Work | BaseException) -> None:
        if isinstance(work, BaseException):
            self.report(g.Failed(task, work))
        elif task.state is ACTIVE:
            task.job.work, task.job.guessed = work, False
            if callable(task.job.settings.sizing.size):
                self._forecasts.note_size(task, work)
            self._queue(task, work)

    def _queue(self, task: Value, work: Work) -> None:
        work = self.on_cpu_if_known_to_fail(work)
        if task.inputs:
            # Download inputs from GPUs now, so no core waits
            if "gpu" not in work.devices or work.forced == "cpu":
                for value in task.inputs:
                    self.report(g.Wanted(value))
            work = work._replace(sources=task.sources())
        if task.faults:  # so that if it kills its lane again, it takes no other along
            work = work._replace(solo=True)
        self._tell(m.Submitted(task, work))

    # Bodies that CuPy cannot run

    def is_cpu_only(self, work: Work) -> bool:
        return bool(self._cpu_only) and work[:2] in self._cpu_only and "cpu" in work.devices

    def on_cpu_if_known_to_fail(self, work: Work) -> Work:
        return on_cpu(work) if self.is_cpu_only(work) else work

    def keep_on_cpu(self, work: Work, why: str) -> None:
        if work[:2] not in self._cpu_only:
            self._cpu_only.add(work[:2])
            log.warning("%s runs on CPUs from now on, as it failed on a GPU: %s", work.function, why)
