"""A lane that owns a GPU. One thread computes, while others copy the next inputs in and results out."""

import contextlib
import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from statistics import fmean
from typing import Any

import psutil
import ray

from passport.cluster.lanes.card import Borrowed
from passport.cluster.lanes.cpu import CpuLane, Inputs
from passport.cluster.lanes.gpu_results import GpuResults
from passport.cluster.lanes.gpu_values import DEVICE, GpuValues
from passport.cluster.lanes.inputs import Fetcher, Staged, opened
from passport.cluster.lanes.programs import Programs
from passport.cluster.lanes.staging import Staging
from passport.cluster.lanes.unfinished import Unfinished
from passport.cluster.lanes.watchdog import Progress
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.failures import is_out_of_gpu_memory
from passport.cluster.tasks.messages import Batch, Call, Local, Program, Receipt, Stored
from passport.cluster.tasks.outlines import outline
from passport.cluster.tasks.values import Packed, Packer, is_scalar
from passport.kernels import gpus
from passport.kernels.cuda.backend import import_cupy
from passport.kernels.driver import DriverCall, DriverHangError

_OPENING_S = 120  # a context takes seconds to open, and far longer on a crowded node
_EXIT_S = 10
_READINGS, _READING_S = 10, 0.1  # one reading of a GPU's use may span less than one batch


def _await_exit(pids: Collection[int]) -> None:
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            psutil.Process(pid).wait(_EXIT_S)


class GpuLane(CpuLane):
    def __init__(
        self,
        relay_prefix: str,
        gpu_ids: dict[str, str],
        share: bool,
        excused: Collection[int],
        copy_threads: int,
        token: str | None = None,
    ) -> None:
        """`gpu_ids` maps Ray's names for the node's GPUs to ours. A side lane gets the `token` of its GPU."""
        super().__init__(relay_prefix)
        self._token = token or str(ray.get_gpu_ids()[0])
        gpus.confine_to(self._token)
        self._device_id = device_id = gpu_ids[self._token]
        cupy, self._others_share = None, 0.0  # of the GPU's memory
        try:
            self._obstacle = None if share or token else gpus.outside_use(device_id, excused)
            self._others_share = (gpus.usage(device_id) or (0.0, 0.0))[1]
            if not self._obstacle and find_spec("cupy"):
                cupy = import_cupy()
                DriverCall(device_id, cupy.cuda.runtime.memGetInfo, _OPENING_S).result()
        except DriverHangError as error:
            self._obstacle, cupy = str(error), None
        self._values = GpuValues(cupy, copy_threads)
        self._card, self._results = self._values.card, GpuResults(cupy, self._values.to_host)
        if cupy:
            from passport.cluster.lanes.numpy_rules import NumpyRules  # like CuPy, it needs NumPy 2

            self._rules = NumpyRules(cupy)
        self._programs = Programs(DEVICE, self._values.used_bytes)
        # Of the present call:
        self._arguments: list[Any] = []  # its arrays on the GPU
        self._borrowed: list[Borrowed] = []  # held, so that no upload takes their memory while they are read
        self._made: tuple[Packed, Packed | None] | None = None  # its result on the GPU, and an outline
        self._may_leave = False  # the next call may begin while its kernels run
        self._unfinished: Unfinished | None = None  # the call before it
        self._cupy, self._staging = cupy, Staging(self._values, self._inputs)
        self._broken = False
        # Always the same thread: cuFFT's plans, cuBLAS's handles and a setup's thread state hang on it.
        self._computer = ThreadPoolExecutor(1, "passport-compute")

    def hello(self) -> tuple[int, str | None, str | None]:
        return os.getpid(), self._token, self._obstacle

    def prepare(self, batch: Batch) -> tuple[Receipt | None, float | None]:
        return self._computer.submit(super().prepare, batch).result()

    def load(self) -> tuple[float, float, float] | None:
        """The fields of a `Load`: how busy and full the GPU is. None if the driver does not say."""
        readings = []
        for _ in range(_READINGS):
            time.sleep(_READING_S)
            if used := gpus.usage(self._device_id):
                readings.append(used)
        if not readings:
            return None
        busy, memory = zip(*readings, strict=True)
        ours = (max(memory) - self._others_share) / (1 - self._others_share)
        return fmean(busy), ours, psutil.Process().memory_info().rss / psutil.virtual_memory().available

    def export(self, keys: list[bytes]) -> tuple[Any, ...]:
        """Download results. Returns a list that says which were found, and then a value for each key."""
        values: list[Any] = [None] * len(keys)
        for index, key in enumerate(keys):
            with contextlib.suppress(Exception):  # the task that is run again will meet the same error
                values[index] = self._card.export(key)
        return [value is not None for value in values], *values

    def drop(self, keys: list[bytes]) -> None:
        self._card.drop(keys)

    def _run(self, progress: Progress) -> int:
        self._card.drop(progress.batch.dropped)
        if progress.batch.outlives:
            self._computer.submit(_await_exit, progress.batch.outlives).result()
        computing = self._staging.run(
            progress, lambda inputs: self._computer.submit(self._compute, progress, inputs)
        )
        return computing.result()

    def _compute(self, progress: Progress, inputs: Callable[[int], Inputs]) -> int:
        try:
            return self._execute(progress, inputs)
        except BaseException:
            self._broken = True
            raise

    def _end_batch(self, progress: Progress) -> None:
        super()._end_batch(progress)
        self._finish(None)

    def _finish(self, next_one: Unfinished | None) -> None:
        earlier, self._unfinished = self._unfinished, next_one
        if earlier:
            earlier.finish()

    def _stage(self, argument: Any, program: Program, fetcher: Fetcher) -> Any:
        if program.arrays == "numpy":
            return super()._stage(argument, program, fetcher)
        return self._values.stage(argument, fetcher, program)

    def _attempt(self, progress: Progress, index: int, args: Any, kwargs: Any, fetch_s: float) -> Receipt:
        if self._broken:
            return wire.SKIPPED
        calls = progress.batch.calls
        program, flags = calls[index][0], calls[index][4]
        # Only a plain NumPy-style body may leave its kernels running. Any other may still be copying from
        # host memory that its next call writes to.
        plain = self._cupy and program.like_numpy and not program.setup
        self._may_leave = bool(plain and flags & wire.MAY_STAY and index + 1 < len(calls))
        timer = (
            Unfinished(self._cupy, progress.receipts, index) if self._may_leave or self._unfinished else None
        )
        receipt = super()._attempt(progress, index, args, kwargs, fetch_s)
        reads = self._return_inputs(receipt[0], program), args, kwargs
        made, self._made = self._made, None
        left = self._may_leave and receipt[0] == wire.KEPT
        try:
            packed = made and receipt[0] <= wire.PARKED and self._results.secure(made[0])
        except Exception as error:
            packed, left = None, False
            receipt = self._failed(error, receipt[3], None) if receipt[0] == wire.KEPT else receipt
        if timer and not self._broken:
            end = timer.launched(reads)
            if left:
                self._values.written = end
            else:
                receipt = timer.timed(receipt, waited=True)
        elif made and packed is not made[0] and not self._broken:
            self._values.synchronize()
        self._finish(timer if left else None)
        if packed:
            self._card.add(
                wire.result_key(progress.batch.key, index), packed, original=receipt[0] == wire.KEPT
            )
        return receipt

    def _return_inputs(self, outcome: int, program: Program) -> list[Any]:
        """Let go of the present call's inputs. Returns those to hold while its kernels run."""
        given = [borrowed for borrowed in self._borrowed if borrowed.given]
        # The call may be sent again. A body that serves CPUs too cannot write to its arguments.
        if outcome == wire.INPUT_MISSING or (outcome > wire.PARKED and program.like_numpy):
            for packed, key, _ in given:
                self._card.add(key or b"", packed, original=True)
        # An input that the task was given to keep, and returned, is now its result. Holding it here too would
        # make it look shared, and `GpuResults.secure` would copy it.
        result = self._made[0].parts if self._made else ()
        returned = {id(array.data.mem) for array in filter(self._values.is_array, result)}
        arrays = filter(self._values.is_array, (part for each in given for part in each.packed.parts))
        own = {*map(id, given), *(id(array) for array in arrays if id(array.data.mem) in returned)}
        others = [each for each in (*self._arguments, *self._borrowed) if id(each) not in own]
        self._arguments, self._borrowed = [], []
        return others if self._may_leave else []

    def _open(self, staged: Any, program: Program) -> Any:
        if type(staged) is Local:
            found = self._card.take(staged.key, staged.last) or self._recent.find(staged)
            if type(found) is Stored:
                found = found._replace(keep=not staged.last)
            elif type(found) is Borrowed and found.is_copy and self._cupy:
                self._values.transfers.mark().synchronize()  # it may be on its way for a later call
            staged = found if type(found) is Borrowed else self._stage(found, program, Fetcher())
        if type(staged) is Borrowed:
            self._borrowed.append(staged)
            staged = self._values.lend(staged, program)
        value = opened(staged)
        self._arguments += filter(self._values.is_array, staged.parts if type(staged) is Staged else [value])
        return value

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call) -> Any:
        program = call[0]
        if program.arrays == "torch":
            state = bool(program.setup)
            args, kwargs = (
                (*args[:state], *map(self._values.to_torch, args[state:])),
                self._values.to_torch(kwargs),
            )
        try:
            if program.like_numpy and self._arguments:
                value = self._rules.run(lambda: function(*args, **kwargs), self._arguments)
            else:
                value = function(*args, **kwargs)
            # Take the result over now, so that this work overlaps with its kernels.
            if call[4] and not is_scalar(value) and (packed := self._results.claim(value)):
                self._made = packed, outline(value)
        finally:
            if not (self._may_leave and self._made):
                self._values.synchronize()
        return value

    def _deliver(self, value: Any, progress: Progress, index: int) -> tuple[int, Any, int]:
        if self._made and progress.batch.calls[index][4] & wire.MAY_STAY:
            return wire.KEPT, self._made[1], self._made[0].size_bytes
        return super()._deliver(value, progress, index)

    def _packer(self) -> Packer:
        return Packer(to_host=self._values.to_host)

    def _is_last(self, progress: Progress, index: int) -> bool:
        return False

    def _failed(self, error: BaseException, seconds: float, call: Call | None) -> Receipt:
        outcome, *rest = super()._failed(error, seconds, call)
        if is_out_of_gpu_memory(error):
            error.__traceback__ = None  # its frames hold the arrays
            outcome = wire.CROWDED_OUT if self._values.free_memory() else wire.OUT_OF_MEMORY
        elif call and call[0].like_numpy and self._arguments:
            outcome = wire.NOT_ON_GPU
        try:
            self._values.synchronize()
        except Exception:  # after an illegal access, every later call would fail too
            outcome, self._broken = wire.BROKE_LANE, True
        return outcome, *rest  # type: ignore[return-value]
