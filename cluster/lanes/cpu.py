"""A lane's own process: it runs batches of calls on its cores."""

import contextlib
import os
import pickle
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Container
from importlib import import_module
from typing import Any

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayTaskError
from threadpoolctl import threadpool_limits

from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.messages import Call, Failure, Packed, Receipt, Stored

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OVERRUN_S = 0.05  # a batch this long was misjudged: the rest of it may be sooner done elsewhere
_MOST_FUNCTIONS = 256
# An input that takes longer than this is asked about: its node may be frozen.
_PATIENCE_S, _SLOWEST_BYTES_PER_S = 5, 2e7


class _InputMissingError(Exception):
    pass


def map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply `convert` to what lies in tuples, lists and dicts. A long list of plain things is passed over."""
    kind = type(value)
    if kind is dict:
        return {key: map_arrays(convert, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_arrays(convert, item) for item in value)
    if kind in (list, tuple):
        plain = len(value) > 64 and type(value[0]) in wire.SCALARS
        return value if plain else kind(map_arrays(convert, item) for item in value)
    return convert(value)


def is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative


class CpuLane:
    device = "cpu"

    def __init__(self) -> None:
        self._functions: OrderedDict[bytes, Any] = OrderedDict()
        self._states: dict[bytes, Any] = {}  # what each setup returned
        self._limited = (0, 0)  # threads, and how many modules were loaded when that was set

    def hello(self) -> tuple[int, str | None, str | None]:
        """Its process, Ray's name for its GPU, and why it will not work there."""
        return os.getpid(), None, None

    def run(self, calls: list[Call], threads: int) -> Any:
        """The receipts, followed by a value for each call that has a slot."""
        slots: list[Any] = []
        receipts = self._run(calls, threads, slots)
        return (receipts, *slots) if slots else receipts

    def _run(self, calls: list[Call], threads: int, slots: list[Any]) -> list[Receipt]:
        return self._execute(self._prepare_all(calls), threads, slots)

    def _prepare_all(self, calls: list[Call], at_hand: Container[bytes] = ()) -> list[Any]:
        """A batch's inputs come in one request if they can: on a busy node each takes a millisecond."""
        start, fetched = time.perf_counter(), {}
        values = (value for call in calls if call[3] for value in (*call[1], *call[2].values()))
        refs = {v.key: v.ref for v in values if type(v) is Stored and v.key not in at_hand}
        if len(refs) > 1 and len(calls) > 1:
            with contextlib.suppress(Exception):  # each call then meets its own error
                fetched = dict(zip(refs, ray.get(list(refs.values()), timeout=_OVERRUN_S), strict=True))
        share_s = (time.perf_counter() - start) / len(calls)
        return [self._prepare(call, fetched, share_s) for call in calls]

    def _prepare(self, call: Call, fetched: dict[bytes, Any], spent_s: float) -> Any:
        _, args, kwargs, indirect, _ = call
        if not indirect:
            return call, args, kwargs, 0.0
        start, arrays = time.perf_counter() - spent_s, call[0][2]
        try:
            args = tuple(self._argument(value, arrays, fetched) for value in args)
            kwargs = {name: self._argument(value, arrays, fetched) for name, value in kwargs.items()}
        except _InputMissingError as missing:
            return call, None, (wire.INPUT_MISSING, missing.args, 0.0, 0.0, 0), 0.0
        except Exception as error:
            return (
                call,
                None,
                self._failed(error.cause if isinstance(error, RayTaskError) else error, 0.0),
                0.0,
            )
        return call, args, kwargs, time.perf_counter() - start

    def _argument(self, value: Any, arrays: str, fetched: dict[bytes, Any]) -> Any:
        if type(value) is Packed:
            value = value.open()
            if type(value) is np.ndarray:
                value.flags.writeable = False  # as large ones are, so that no bug depends on size
        elif type(value) is Stored:
            stored = value
            value = fetched.pop(stored.key) if stored.key in fetched else self._fetch(stored)
            if is_numeric(value):  # anything else could be changed by the task before
                fetched[stored.key] = value
        return map_arrays(_to_torch, value) if arrays == "torch" else value

    @staticmethod
    def _fetch(stored: Stored) -> Any:
        try:
            return ray.get(stored.ref, timeout=_PATIENCE_S + stored.size_bytes / _SLOWEST_BYTES_PER_S)
        except RayTaskError:
            raise
        except (GetTimeoutError, ObjectLostError) as error:
            raise _InputMissingError(stored.key, isinstance(error, ObjectLostError)) from error

    def _execute(self, prepared: list[Any], threads: int, slots: list[Any]) -> list[Receipt]:
        receipts: list[Receipt] = []
        clock = time.perf_counter
        give_up, program, function, state = clock() + _OVERRUN_S, None, print, ()
        for call, args, kwargs, fetch_s in prepared:
            value, start = None, clock()
            if args is None:
                receipt = kwargs
            elif receipts and start > give_up:
                receipt = (wire.NOT_STARTED, None, 0.0, 0.0, 0)
            else:
                try:
                    if call[0] is not program:
                        function, state = self._load(call[0], threads)
                        program, start = call[0], clock()
                    value, compute_s = self._call(function, state, args, kwargs, call)
                    outcome, payload, size_bytes = _deliver(value, call[4] is not None)
                    receipt = (outcome, payload, compute_s, fetch_s + clock() - start, size_bytes)
                except BaseException as error:  # SystemExit too: it is the task's, not the lane's
                    receipt = self._failed(error, fetch_s + clock() - start)
            receipts.append(receipt)
            if call[4] is not None:
                slots.append(value if receipt[0] == wire.IN_SLOT else None)
        return receipts

    def _call(
        self, function: Any, state: tuple[Any, ...], args: Any, kwargs: dict[str, Any], call: Call
    ) -> tuple[Any, float]:
        start = time.perf_counter()
        value = function(*state, *args, **kwargs)
        return value, time.perf_counter() - start

    def _failed(self, error: BaseException, seconds: float) -> Receipt:
        return wire.RAISED, Failure.of(error), 0.0, seconds, 0

    def _load(self, program: tuple[Any, Any, str], threads: int) -> tuple[Any, tuple[Any, ...]]:
        shipped, setup, _ = program
        function = self._unpickle(shipped)
        if setup and setup[0] not in self._states:
            prepare = self._unpickle(setup)
            self._limit(threads)
            self._states[setup[0]] = prepare(self.device)
        self._limit(threads)
        return function, (self._states[setup[0]],) if setup else ()

    def _unpickle(self, shipped: tuple[bytes, Any]) -> Any:
        digest, blob = shipped
        if digest not in self._functions:
            self._functions[digest] = pickle.loads(blob if isinstance(blob, bytes) else ray.get(blob))
            if len(self._functions) > _MOST_FUNCTIONS:
                self._functions.popitem(last=False)
        self._functions.move_to_end(digest)
        return self._functions[digest]

    def _limit(self, threads: int) -> None:
        """Hold every numerical library to the task's cores, also those that were loaded since last time."""
        if self._limited == (threads, len(sys.modules)):
            return
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        threadpool_limits(threads)
        if numba := sys.modules.get("numba"):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self._limited = threads, len(sys.modules)


def _to_torch(value: Any) -> Any:
    # A copy: PyTorch has no read-only tensors, and the array may be shared with other tasks.
    return import_module("torch").tensor(value) if is_numeric(value) else value


def _deliver(value: Any, has_slot: bool) -> tuple[int, Any, int]:
    if wire.is_scalar(value):
        return wire.VALUE, value, 0
    packed, size_bytes = wire.pack(value)
    if packed:
        return wire.VALUE, packed, size_bytes
    hollow = Packed(pickle.dumps(wire.stand_in(value)))
    return (
        (wire.IN_SLOT, hollow, size_bytes)
        if has_slot
        else (wire.PARKED, (hollow, ray.put(value)), size_bytes)
    )
