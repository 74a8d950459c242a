"""A lane's own process: it runs batches of calls on its cores."""

import os
import time
from collections.abc import Callable
from typing import Any

import ray

from passport.cluster.lanes.inputs import Fetcher, InputMissingError, each_once, opened, to_torch, wait_for
from passport.cluster.lanes.programs import Programs, module_advice
from passport.cluster.lanes.recent import RecentResults
from passport.cluster.lanes.threads import ThreadLimit
from passport.cluster.lanes.watchdog import Progress, Watchdog
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.failures import Failure, add_note
from passport.cluster.tasks.messages import Batch, Call, Local, Program, Receipt, Stored
from passport.cluster.tasks.outlines import outline
from passport.cluster.tasks.values import INLINE_BYTES, Packer, copied, is_scalar, read_only

_LONGEST_BATCH_S = 0.05  # a batch that takes longer was misjudged, so its remaining calls are handed back
# A call's arguments, and the seconds that they took. If they cannot be had: None, and its receipt.
Inputs = tuple[Any, Any, float]


class CpuLane:
    def __init__(self, relay_prefix: str) -> None:
        self._programs = Programs("cpu")
        self._limit = ThreadLimit()
        self._recent = RecentResults()
        self._watchdog = Watchdog(relay_prefix, self._recent.clear)

    def hello(self) -> tuple[int, str | None, str | None]:
        """Its process, Ray's name for its GPU, and why it will not work there."""
        return os.getpid(), None, None

    def prepare(self, batch: Batch) -> tuple[Receipt | None, float | None]:
        """Do what comes before the body of its one call, so that a timeout need not count that.

        Returns a receipt if it cannot run, and how long it waited for inputs from other nodes.
        """
        program, args, kwargs, _, _ = batch.calls[0]
        try:
            self._load(program, batch)
        except BaseException as error:
            return self._failed(error, 0.0, None), None
        inputs = {value.ref: value for value in (*args, *kwargs.values()) if type(value) is Stored}
        progress = Progress(batch, 0.0)
        for ref in wait_for(list(inputs.values()), progress):
            return InputMissingError(inputs[ref].key, False).receipt, None
        return None, progress.waited_s

    def run(self, batch: Batch) -> Any:
        progress = Progress(batch, 0.0)
        answer = self._run(progress), progress.receipts, progress.waited_s, progress.stamps()
        slots = [
            progress.slots.get(index) for index, call in enumerate(batch.calls) if call[4] & wire.HAS_SLOT
        ]
        return (answer, *slots) if slots else answer

    def _run(self, progress: Progress) -> int:
        calls = progress.batch.calls
        fetcher = Fetcher(progress)
        return self._execute(progress, lambda index: self._inputs(calls[index], fetcher))

    def _inputs(self, call: Call, fetcher: Fetcher) -> Inputs:
        program, args, kwargs, indirect, _ = call
        if not indirect:
            return args, kwargs, 0.0
        start = time.perf_counter()
        try:
            staged = each_once(lambda value: self._stage(value, program, fetcher), args, kwargs)
        except InputMissingError as missing:
            return None, missing.receipt, 0.0
        except Exception as error:
            return None, self._failed(error, 0.0, None), 0.0
        return *staged, time.perf_counter() - start

    def _stage(self, argument: Any, program: Program, fetcher: Fetcher) -> Any:
        return fetcher.stage(argument, to_torch if program.arrays == "torch" else read_only)

    def _execute(self, progress: Progress, inputs: Callable[[int], Inputs]) -> int:
        """Returns the lane's count of overruns."""
        clock, receipts = time.perf_counter, progress.receipts
        give_up = clock() + _LONGEST_BATCH_S
        self._recent.begin(progress)
        for index in range(len(progress.batch.calls)):
            now = clock()
            if (index and now - progress.excused_s > give_up) or not self._watchdog.may_start(progress, now):
                receipts.append(wire.SKIPPED)
            else:
                receipts.append(self._attempt(progress, index, *inputs(index)))
        self._end_batch(progress)
        return self._watchdog.end()

    def _end_batch(self, progress: Progress) -> None:
        progress.large.clear()

    def _attempt(self, progress: Progress, index: int, args: Any, kwargs: Any, fetch_s: float) -> Receipt:
        if args is None:
            return kwargs
        clock, batch = time.perf_counter, progress.batch
        call, start, has_begun = batch.calls[index], clock(), False
        try:
            if call[3]:
                try:
                    args, kwargs = each_once(lambda staged: self._open(staged, call[0]), args, kwargs)
                except InputMissingError as missing:
                    return missing.receipt
                fetch_s += clock() - start
            # The function is loaded last. Unpickling an argument may bring an older copy of a user's class.
            function, state = self._load(call[0], batch)
            start, has_begun = clock(), True
            value = self._call(function, (*state, *args), kwargs, call)
            compute_s = clock() - start
            if is_scalar(value):
                return wire.VALUE, value, compute_s, fetch_s + compute_s, 0, start - fetch_s
            outcome, payload, size_bytes = self._deliver(value, progress, index)
            return outcome, payload, compute_s, fetch_s + clock() - start, size_bytes, start - fetch_s
        except BaseException as error:  # SystemExit too: it is the task's, not the lane's
            compute_s = (clock() - start) * has_begun
            outcome, failure, *_ = self._failed(error, compute_s, call)
            return outcome, failure, compute_s, fetch_s + compute_s, 0, start - fetch_s

    def _open(self, staged: Any, program: Program) -> Any:
        if type(staged) is Local:
            staged = self._stage(self._recent.find(staged), program, Fetcher())
        return opened(staged)

    def _load(self, program: Program, batch: Batch) -> tuple[Any, tuple[Any, ...]]:
        state: tuple[Any, ...] = ()
        if program.setup:
            state = (
                self._programs.state(
                    program.setup, batch.live_setups, lambda: self._limit.apply(batch.threads)
                ),
            )
        function = self._programs.function(program)
        self._limit.apply(batch.threads)
        return function, state

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call) -> Any:
        return function(*args, **kwargs)

    def _packer(self) -> Packer:
        return Packer()

    def _is_last(self, progress: Progress, index: int) -> bool:
        """Whether Ray will have stored this call's result before any other call starts."""
        return index == len(progress.batch.calls) - 1

    def _deliver(self, value: Any, progress: Progress, index: int) -> tuple[int, Any, int]:
        packer = self._packer()
        packed = packer.pack(value)
        has_slot = progress.batch.calls[index][4] & wire.HAS_SLOT
        # The Fleet must see a result's ObjectRefs, to take them over. A parked one is copied by a plain Ray
        # task, which may lack this package, and so could not open a sealed one.
        if packed.size_bytes < INLINE_BYTES or packed.refs or (packed.needs_seal and not has_slot):
            return wire.VALUE, packed.frozen(), packed.size_bytes
        if packer.moved or (has_slot and not self._is_last(progress, index)):
            # The value may be a buffer that the next call fills anew.
            def own(array: Any) -> Any:
                return array if id(array) in packer.moved else copied(array)

            packed = packed.with_own(packed.converted(own, own))
            value = packed.open(packed.parts)
            if has_slot:
                progress.large[index] = packed._replace(parts=tuple(packed.converted(read_only, read_only)))
        if has_slot:
            progress.slots[index] = packed.storable(value)
            return wire.IN_SLOT, outline(value), packed.size_bytes
        return wire.PARKED, (outline(value), ray.put(packed.storable(value))), packed.size_bytes

    def _failed(self, error: BaseException, seconds: float, call: Call | None) -> Receipt:
        if isinstance(error, ModuleNotFoundError) and "runtime_env" not in str(error):
            add_note(error, f"It is missing {module_advice(error)}")
        return wire.RAISED, Failure.of(error), seconds, seconds, 0, time.perf_counter() - seconds
