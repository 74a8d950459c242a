"""Each job's way from submission to its future: waiting for inputs, being redone, and settling once."""

from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import ray

from passport.cluster.fleet.arguments import NOTHING, Datum
from passport.cluster.fleet.job import Job
from passport.cluster.tasks.ray_tasks import RayTask
from passport.model.errors import TaskLostError
from passport.placement import messages as m


class Ledger:
    describe: Callable[[Datum], None]  # an ObjectRef of which nothing is known yet
    launch: Callable[[Job], None]  # a job that Ray runs itself

    def __init__(self, tell: Callable[[m.Event], None], lost_nodes: Collection[str]) -> None:
        self._tell = tell
        self._lost_nodes = lost_nodes
        self.open: set[Job] = set()
        self._due: deque[Callable[[], None]] = deque()  # in turn, or a long chain would overflow the stack

    def admit(self, job: Job) -> None:
        self.open.add(job)
        self.advance(job)

    def advance(self, job: Job) -> None:
        """Queue a job, or have it wait for its inputs."""
        if job.output is None:
            return
        missing = [datum for datum in job.inputs() if datum.error or not datum.ready or self.is_lost(datum)]
        if missing:
            self._await(job, missing)
            return
        if type(job.task) is RayTask:
            self.launch(job)
            return
        if job.work is None:
            try:
                job.assess()
            except Exception as error:
                self.fail(job, error)
                return
        assert job.work
        self._tell(m.Submitted(job, job.work))

    def _await(self, job: Job, missing: list[Datum]) -> None:
        left = len(missing)

        def arrived(datum: Datum) -> None:
            nonlocal left
            left -= 1
            if datum.error:
                self.fail(job, datum.error)
            elif not left:
                self.advance(job)

        for datum in missing:
            if datum.error:
                self.fail(job, datum.error)
            elif datum.ready or (datum.maker and datum.maker.output is None):
                self.remake(datum, datum.ref, partial(arrived, datum))
            else:
                datum.waiters.append(partial(arrived, datum))
                if datum.facts and not datum.maker and len(datum.waiters) == 1:
                    self.describe(datum)

    def start(self, job: Job) -> bool:
        """Whether it is still wanted. From here on its future cannot be cancelled."""
        if job.output is not None and not job.started and job.future:
            job.started = True
            if not job.future.set_running_or_notify_cancel():
                job.future.job = None
                job.future = None
                self.fail(job, CancelledError())
        return job.output is not None

    def withdraw(self, job: Job) -> None:
        if job.output is not None:
            self._tell(m.Withdrawn(job))
            self.start(job)

    def succeed(self, job: Job) -> None:
        """Its output holds the value now."""
        datum, future = job.output, job.future
        if datum is None:
            return
        datum.maker = job if datum.facts and job.retire() else None
        self._close(job, datum)
        if future:
            future.set_result(None)
        self.resolve(datum)

    def fail(self, job: Job, error: BaseException) -> None:
        if not self.start(job):
            return
        datum, future = job.output, job.future
        assert datum
        datum.error, datum.maker = error, None
        self._close(job, datum)
        if future:
            future.set_exception(error)
        self.resolve(datum)

    def _close(self, job: Job, datum: Datum) -> None:
        self.open.discard(job)
        if job.future:
            job.future.job = None
        job.output = job.future = None
        datum.ready = True

    def resolve(self, datum: Datum) -> None:
        datum.ready = True
        if not datum.waiters:
            return
        running = bool(self._due)
        self._due += datum.waiters
        datum.waiters = []
        while self._due and not running:
            self._due[0]()
            self._due.popleft()

    def retry(self, job: Job, cause: str) -> None:
        """After a fault. It runs alone from now on, so that if it kills its lane it takes no other along."""
        if job.output is None:
            return
        job.faults += 1
        if job.faults > job.task.retries:
            name = job.task.blank_work().function
            self.fail(job, TaskLostError(f"{name} was lost {job.faults} time(s), the last because {cause}"))
        else:
            job.work = job.work and job.work._replace(solo=True)
            self.advance(job)

    def is_lost(self, datum: Datum) -> bool:
        facts = datum.facts
        return bool(self._lost_nodes and facts and facts.origin in self._lost_nodes)

    def remake(self, datum: Datum, lost: Any, then: Callable[[], None]) -> None:
        """Replace the value that `lost` referred to, unless that has been done, and then call `then`."""
        datum.waiters.append(then)
        maker = datum.maker
        if maker and maker.output is not None:
            return
        if datum.ref is not lost or datum.error:
            self.resolve(datum)
        elif datum.fetched is not NOTHING and datum.facts:
            datum.ref, datum.facts.origin, datum.facts.nodes = ray.put(datum.fetched), None, frozenset()
            self.resolve(datum)
        elif maker is None:
            datum.error = TaskLostError("a value was lost with its node, and cannot be made again")
            self.resolve(datum)
        else:
            datum.ready = False
            maker.revive(datum)
            self.open.add(maker)
            self.retry(maker, "its result went down with its node")
