"""A lane that owns a GPU. One batch's inputs are copied in while the batch before it computes."""

import os
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import ray

from passport.cluster.lanes.cpu import CpuLane
from passport.cluster.lanes.gpu_values import DEVICE, Cached, GpuValues
from passport.cluster.lanes.inputs import Fetcher, Staged, opened
from passport.cluster.lanes.programs import Programs
from passport.cluster.lanes.watchdog import Progress
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.messages import Batch, Call, Program, Receipt
from passport.cluster.tasks.values import Packer
from passport.kernels import gpus
from passport.kernels.cuda.backend import import_cupy
from passport.kernels.driver import DriverCall, DriverHangError

_OPENING_S = 120  # a context takes seconds to open, and far longer on a crowded node


class GpuLane(CpuLane):
    def __init__(
        self,
        relay_prefix: str,
        gpu_ids: dict[str, str],
        share: bool,
        excused: Collection[int],
        copy_threads: int,
    ) -> None:
        """`gpu_ids` maps Ray's names for the node's GPUs to ours."""
        super().__init__(relay_prefix)
        self._token = str(ray.get_gpu_ids()[0])
        gpus.confine_to(self._token)
        device_id, cupy = gpu_ids[self._token], None
        try:
            self._obstacle = None if share else gpus.outside_use(device_id, excused)
            if not self._obstacle and find_spec("cupy"):
                cupy = import_cupy()
                DriverCall(device_id, cupy.cuda.runtime.memGetInfo, _OPENING_S).result()
        except DriverHangError as error:
            self._obstacle, cupy = str(error), None
        self._values = GpuValues(cupy, copy_threads)
        if cupy:
            from passport.cluster.lanes.numpy_rules import NumpyRules  # like CuPy, it needs NumPy 2

            self._rules = NumpyRules(cupy)
        self._programs = Programs(DEVICE, self._values.used_bytes)
        self._arguments: list[Any] = []  # the present call's arrays on the GPU
        self._copying = threading.Lock()
        self._broken = False
        # Always the same thread: cuFFT's plans, cuBLAS's handles and a setup's thread state hang on it.
        self._computer = ThreadPoolExecutor(1, "passport-compute")

    def hello(self) -> tuple[int, str | None, str | None]:
        return os.getpid(), self._token, self._obstacle

    def prepare(self, batch: Batch) -> Receipt | None:
        return self._computer.submit(super().prepare, batch).result()

    def _run(self, progress: Progress) -> int:
        with self._copying:
            fetcher = Fetcher(progress.batch.calls, self._values.cache)
            staged = dict(enumerate(self._inputs(call, fetcher) for call in progress.batch.calls))
            computing = self._computer.submit(self._execute, progress, staged.pop)
        del fetcher, staged
        return computing.result()

    def _stage(self, argument: Any, program: Program, fetcher: Fetcher) -> Any:
        if program.arrays == "numpy":
            return super()._stage(argument, program, fetcher)
        return self._values.stage(argument, fetcher, program.like_numpy)

    def _attempt(self, progress: Progress, index: int, args: Any, kwargs: Any, fetch_s: float) -> Receipt:
        try:
            return wire.SKIPPED if self._broken else super()._attempt(progress, index, args, kwargs, fetch_s)
        finally:
            self._arguments = []

    def _open(self, staged: Any) -> Any:
        value = staged.array.copy("A") if type(staged) is Cached else opened(staged)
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
        finally:
            self._values.synchronize()
        if call[4]:
            self._values.keep_result(call[4], value)
        return value

    def _packer(self) -> Packer:
        return Packer(to_host=self._values.to_host)

    def _is_last(self, progress: Progress, index: int) -> bool:
        return False

    def _failed(self, error: BaseException, seconds: float, call: Call | None) -> Receipt:
        outcome, *rest = super()._failed(error, seconds, call)
        if type(error).__name__ == "OutOfMemoryError" or "ALLOC_FAILED" in str(error):
            outcome, error.__traceback__ = wire.OUT_OF_MEMORY, None  # its frames hold the arrays
            self._values.free_memory()
        elif call and call[0].like_numpy and self._arguments:
            outcome = wire.NOT_ON_GPU
        try:
            self._values.synchronize()
        except Exception:  # after an illegal access, every later call would fail too
            outcome, self._broken = wire.BROKE_LANE, True
        return outcome, *rest  # type: ignore[return-value]
