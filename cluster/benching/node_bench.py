"""Benching one node's devices: they warm up together, and are timed in turn."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray.util.placement_group import PlacementGroup

from passport.cluster.benching.request import Request
from passport.cluster.benching.subject import Subject
from passport.cluster.benching.timer import STEP_S, Answer, Timer, Timing
from passport.cluster.lanes.threads import CPU_ENVIRONMENT, copy_threads
from passport.cluster.runtime.remote import ActorLostError, NoAnswerError, Remote, fetch, ready_among
from passport.cluster.runtime.reservations import is_granted, release, reserved
from passport.model.errors import ClusterError, PassportError, one_line
from passport.model.nodes import Node
from passport.model.records import Device

_RESERVE_S = 15  # an idle Fleet gives its GPUs back after 10 s
_STARTING_S = 300  # for a process, its runtime environment, imports and `setup`
_LOAD_S = 1.0
_GLANCE_S = 0.25
_BUSY = "reserved by other work in Ray"


class Plan(NamedTuple):
    request: Request
    subject: Subject
    actor_options: dict[str, Any]
    home: str | None  # the caller's node
    stop: threading.Event
    started: dict[str, Remote]  # CPU timers that are not yet in use, by their node's id


@dataclass(eq=False)
class Trial:
    """One device's part of a bench."""

    node: Node
    device: Device
    status: str = "ok"
    reason: str | None = None
    timing: Timing | None = None
    answer: Answer | None = None
    result: Any = None  # an ObjectRef
    runs_per_s: float | None = None


def start_cpu_timer(node_id: str, **options: Any) -> Remote:
    return Remote(Timer, where=node_id, environment=CPU_ENVIRONMENT, **options)


class NodeBench:
    def __init__(self, plan: Plan, trials: Sequence[Trial]) -> None:
        self._plan, self._trials, self._node = plan, trials, trials[0].node
        self._stack = ExitStack()
        self._timers: dict[Trial, Remote] = {}
        self._lanes = 1  # runs at once on its CPU

    def run(self) -> None:
        """Fills the trials in."""
        with self._stack, ThreadPoolExecutor(len(self._trials)) as threads:
            self._reserve()
            list(threads.map(lambda trial: self._attempt(trial, self._warm_up), list(self._timers)))
            # GPUs first: they go back to Ray sooner.
            for trial in sorted(self._timers, key=lambda trial: trial.device.device_kind == "cpu"):
                self._attempt(trial, self._time)

    def _attempt(self, trial: Trial, step: Callable[[Trial, Remote], None]) -> None:
        try:
            return step(trial, self._timers[trial])
        except PassportError as error:
            trial.status = "timeout" if isinstance(error, NoAnswerError) else "failed"
            trial.reason = _reason(error)
        return self._timers.pop(trial).kill()

    def _reserve(self) -> None:
        plan, node, cores = self._plan, self._node, self._plan.subject.work.cores
        cpu = next((trial for trial in self._trials if trial.device.cores), None)
        wishes: list[dict[str, float]] = []
        if cpu:
            self._lanes = self._most_lanes(cpu.device) if plan.request.prices else 1
            wishes.append({"CPU": cores * self._lanes})
        if any(trial is not cpu for trial in self._trials):
            wishes += [{"GPU": 1}] * len(node.gpu_tokens)  # Ray cannot be asked for a particular one
        asked = [self._stack.enter_context(reserved(wish, node.ray_node_id, "")) for wish in wishes]
        give_up, on_gpus = time.monotonic() + _RESERVE_S, []
        for wish, reservation in zip(wishes, asked, strict=True):
            if not self._is_granted(reservation, give_up):
                release(reservation)
            elif cpu and "CPU" in wish:
                self._timers[cpu] = self._start_on_cpu()
            else:
                on_gpus.append((self._start_on_gpu(reservation), reservation))
        for trial in self._trials:
            if trial not in self._timers:
                trial.status, trial.reason = "busy", _BUSY
        for timer, reservation in on_gpus:
            if not self._assign(timer):
                timer.kill()
                release(reservation)

    def _most_lanes(self, cpu: Device) -> int:
        work = self._plan.subject.work
        fitting = (cpu.memory_bytes or 0) // work.memory_bytes if work.memory_bytes else cpu.cores or 1
        return max(min((cpu.cores or 1) // work.cores, fitting), 1)

    def _is_granted(self, reservation: PlacementGroup, give_up: float) -> bool:
        while not reservation.wait(_GLANCE_S) and time.monotonic() < give_up:
            self._stop_if_asked()
        return is_granted(reservation, 0.05)

    def _start_on_cpu(self) -> Remote:
        plan, id_ = self._plan, self._node.ray_node_id
        started = plan.started.pop(id_, None)
        return self._own(started or start_cpu_timer(id_, **plan.actor_options))

    def _start_on_gpu(self, reservation: PlacementGroup) -> Remote:
        node = self._node
        ids = {token: node.devices[index].device_id for token, index in node.gpu_tokens.items()}
        excused = [os.getpid()] * (node.ray_node_id == self._plan.home)  # it may hold an idle context
        settings = ids, False, excused, copy_threads(node)
        return self._own(Remote(Timer, *settings, where=reservation, num_gpus=1, **self._plan.actor_options))

    def _own(self, timer: Remote) -> Remote:
        self._stack.callback(timer.kill)
        return timer

    def _assign(self, timer: Remote) -> bool:
        """To the trial of the GPU that Ray gave it. False if it is of no use."""
        waiting = [t for t in self._trials if t.device.device_kind == "gpu" and t.reason == _BUSY]
        try:
            _, token, obstacle = self._await(timer.send("hello"), _STARTING_S, "starting")
        except PassportError as error:
            self._stack.callback(_blame, waiting, _reason(error))  # on whichever gets no timer
            return False
        for trial in waiting:
            if trial.device == self._node.devices[self._node.gpu_tokens[token]]:
                trial.reason = obstacle
                if not obstacle:
                    trial.status, self._timers[trial] = "ok", timer
        return timer in self._timers.values()

    def _warm_up(self, trial: Trial, *timers: Remote) -> None:
        plan = self._plan
        for answer in [
            timer.send("load", plan.subject, trial.device, plan.request.tolerance) for timer in timers
        ]:
            self._await(answer, _STARTING_S, "starting")
        for answer in [timer.send("warm_up") for timer in timers]:
            self._await(answer, plan.request.timeout_s)

    def _time(self, trial: Trial, timer: Remote) -> None:
        while not (outcome := self._await(timer.send("advance"), self._plan.request.timeout_s)):
            pass
        trial.result = timer.send("first_result")
        ready_among([trial.result], _STARTING_S, fetching=False)
        trial.timing, trial.answer = outcome
        if trial.device.device_kind == "gpu" or self._most_lanes(trial.device) == 1:
            trial.runs_per_s = 1 / outcome[0].round_trip_s
        elif self._lanes > 1:
            try:
                trial.runs_per_s = self._load_all_cores(trial, timer)
            except PassportError as error:
                trial.reason = f"on all cores at once: {_reason(error)}"

    def _load_all_cores(self, trial: Trial, first: Remote) -> float:
        """Cores share memory and caches, so one core's rate times their number would be too high."""
        others = [self._start_on_cpu() for _ in range(self._lanes - 1)]
        self._warm_up(trial, *others)
        answers = [timer.send("rate", _LOAD_S) for timer in (first, *others)]
        return sum(self._await(answer, _LOAD_S + self._plan.request.timeout_s) for answer in answers)

    def _await(self, answer: Any, limit_s: float, what: str = "a run") -> Any:
        give_up = time.monotonic() + limit_s + STEP_S
        while not ready_among([answer], _GLANCE_S):
            self._stop_if_asked()
            if time.monotonic() > give_up:
                raise NoAnswerError(f"{what} took over {limit_s:g} s")
        return fetch(answer)

    def _stop_if_asked(self) -> None:
        if self._plan.stop.is_set():
            raise ClusterError("the bench was stopped")


def _reason(error: PassportError) -> str:
    if isinstance(error, ActorLostError) and "runtime_env" in str(error.__cause__).lower():
        return f"its runtime_env failed: {' '.join(str(error.__cause__).split())[-300:]}"
    return one_line(error).encode(errors="replace").decode()


def _blame(trials: list[Trial], reason: str) -> None:
    for trial in trials:
        if trial.reason == _BUSY:
            trial.status, trial.reason = "failed", reason
