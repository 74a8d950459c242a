"""From a callable and its arguments to a future, in the caller's own thread."""

import threading
from collections.abc import Mapping
from operator import length_hint
from typing import Any

from passport.cluster.fleet.arguments import Arguments, Shared
from passport.cluster.fleet.dispatcher import Dispatcher
from passport.cluster.fleet.future import TaskFuture
from passport.cluster.fleet.job import Job
from passport.cluster.fleet.side_lanes import is_side_device
from passport.cluster.tasks.ray_tasks import adopt, is_ray_function
from passport.cluster.tasks.shapes import largest_array
from passport.cluster.tasks.shipping import Shipper
from passport.cluster.tasks.task import Programs, Settings, Task
from passport.cluster.tasks.values import Packed, is_scalar
from passport.cost import Profile, Work
from passport.model.errors import PlacementError, UsageError
from passport.model.nodes import find_device
from passport.placement.fit import misfit, no_fit_message
from passport.placement.values import State, Value

_MOST_REMEMBERED = 256
_JOB_BYTES = 2**11  # about what Python takes for a job


class Submission:
    def __init__(self, dispatcher: Dispatcher, max_cpus: float) -> None:
        self._dispatcher = dispatcher
        self._max_cpus = max_cpus
        self._arguments = Arguments(dispatcher.parts.home)
        self._shipper = Shipper()
        self._tasks: dict[int, tuple[Any, Task]] = {}  # for small callables that are not Tasks
        self._checked: tuple[Any, set[Work]] = (None, set())  # for which devices, and what is known to fit
        self._lock = threading.RLock()  # reentrant: the garbage collector may drop a map, which submits
        self._closed = False

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._tasks.clear()
        self._shipper.clear()

    def require_open(self) -> None:
        if self._closed or self._dispatcher.stopped.is_set():
            raise RuntimeError("cannot schedule new futures after shutdown")

    def task_for(self, function: Any) -> Task:
        if isinstance(function, Task):
            return function
        # By identity: a callable need not be hashable, and equal ones need not do the same.
        if entry := self._tasks.get(id(function)):
            return entry[1]
        task = adopt(function) if is_ray_function(function) else Task(function)
        if task.function is not function or self._shipper.remembers(function):
            if len(self._tasks) >= _MOST_REMEMBERED:
                self._tasks.clear()
            self._tasks[id(function)] = function, task
        return task

    def programs(self, task: Task) -> Programs | Exception:
        """As in a ProcessPoolExecutor, what cannot be pickled fails its future."""
        try:
            return {} if task.ray_options is not None else task.programs(self._shipper)
        except Exception as error:
            return error

    def submit(
        self, task: Task, programs: Programs | Exception | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TaskFuture:
        self.require_open()
        task = self.placeable(task)
        settings, programs = task.settings(), self.programs(task) if programs is None else programs
        value = Value(None, (), settings.sizing.blank.function, settings.retries, _JOB_BYTES)
        future = TaskFuture(self._dispatcher, value)
        try:
            if isinstance(programs, Exception):
                raise programs
            if task.ray_options is not None:
                args = task.function, *args
            value.job = self._job(future, settings, programs, args, kwargs)
        except Exception as error:
            value.state, value.error = State.FAILED, error
            self._dispatcher.post(self._dispatcher.parts.history.ended, value.name, None, True)
            future.set_exception(error)
            return future
        with self._lock:
            self.require_open()
            self._dispatcher.submit(future)
        return future

    def _job(
        self, future: TaskFuture, settings: Settings, programs: Programs, args: Any, kwargs: dict[str, Any]
    ) -> Job:
        sizing, value, given = settings.sizing, future.value, (*args, *kwargs.values())
        for program in programs.values():
            value.job_bytes += 0 if program.reusable else program.size_bytes
        if all(map(is_scalar, given)):
            value.job_bytes += sum(map(length_hint, given))
            work = (
                sizing.blank
                if sizing.size is None
                else sizing.work(sizing.declared(args, kwargs, True), None)
            )
            return Job(settings, programs, args, kwargs, False, work)
        taken: dict[int, Any] = {}
        at_hand = True
        for each in given:
            if id(each) not in taken:
                taken[id(each)] = kept = self._capture(each)
                at_hand &= not isinstance(each, TaskFuture | Shared) and not (
                    type(kept) is Value and kept.data is each
                )
                if type(kept) is Packed:
                    value.job_bytes += kept.size_bytes
                elif type(kept) is Value and not kept.held and kept.facts and not kept.facts.uses:
                    future.input_bytes += kept.facts.size_bytes
        value.inputs = tuple(dict.fromkeys(kept for kept in taken.values() if type(kept) is Value))
        known = sizing.work(sizing.declared(args, kwargs, True), largest_array(given)) if at_hand else None
        args, kwargs = tuple(taken[id(each)] for each in args), {k: taken[id(v)] for k, v in kwargs.items()}
        return Job(settings, programs, args, kwargs, True, known)

    def share(self, value: Any) -> Shared:
        return Shared(self._capture(value))

    def _capture(self, argument: Any) -> Any:
        if type(argument) is Shared:
            return argument.captured
        if not isinstance(argument, TaskFuture):
            return self._arguments.capture(argument)
        if argument.owner is not self._dispatcher:
            raise UsageError("that future is another Fleet's: pass future.ref() instead")
        return argument.value

    def placeable(self, task: Task) -> Task:
        """Raises at once if no live device could ever run it."""
        profiles, work = self._dispatcher.parts.devices.profiles, task.settings().sizing.blank
        if self._checked[0] is not profiles or len(self._checked[1]) > 1024:
            self._checked = profiles, set()
        if work in self._checked[1] or task.ray_options is not None or is_side_device(task.device):
            return task
        if task.device not in (None, "cpu", "gpu", *profiles):
            try:
                device_id = find_device(str(task.device), profiles.values()).device_id
            except UsageError as error:
                raise PlacementError(str(error)) from None
            return self.placeable(task.options(device=device_id))
        self._require_fit(work, profiles)
        self._checked[1].add(work)
        return task

    def _require_fit(self, work: Work, profiles: Mapping[str, Profile]) -> None:
        census = self._dispatcher.parts.membership.census
        if census.joining:
            return
        wanted = work.forced or ("gpu" if work.devices == ("gpu",) else None)
        if wanted == "gpu" and not any(profile.device_kind == "gpu" for profile in profiles.values()):
            raise PlacementError(f"{work.function} needs a GPU, and this Fleet has none")
        reasons = {
            id_: misfit(work, p, int(min(p.cores, self._max_cpus))) or "" for id_, p in profiles.items()
        }
        if all(reasons.values()) and census.nodes:
            raise PlacementError(no_fit_message(work, reasons or {"every device": "excluded"}))
