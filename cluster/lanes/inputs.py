"""A call's arguments: fetched and converted first, and unpickled just before it runs."""

import contextlib
import time
from collections.abc import Container
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayTaskError

from passport.cluster.lanes.programs import advice_on_modules
from passport.cluster.lanes.watchdog import Progress
from passport.cluster.runtime.remote import patience_s
from passport.cluster.tasks.messages import INPUT_MISSING, Receipt, Stored
from passport.cluster.tasks.values import Convert, Packed, read_only, repack, writable

_TOGETHER_S = 0.05
_LATE = 2  # times as long as expected


class InputMissingError(Exception):
    """Its arguments are the input's key, and whether it is lost."""

    @property
    def receipt(self) -> Receipt:
        return INPUT_MISSING, self.args, 0.0, 0.0, 0, 0.0


class Staged(NamedTuple):
    packed: Packed
    parts: list[Any]


def is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative


def to_torch(array: Any) -> Any:
    # A copy: PyTorch has no read-only tensors, and the array may be shared with other tasks.
    return import_module("torch").tensor(array) if is_numeric(array) else read_only(array)


class Fetcher:
    """For one batch."""

    def __init__(self, progress: Progress | None = None, at_hand: Container[bytes] = ()) -> None:
        self._progress, self._at_hand = progress, at_hand
        self._fetched: dict[bytes, Any] = {}
        self._late: set[Any] = set()

    def _gather(self, progress: Progress) -> None:
        """Its inputs come in one request if they can: on a busy node each takes a millisecond."""
        batch = progress.batch
        values = (value for call in batch.calls if call[3] for value in (*call[1], *call[2].values()))
        stored = {v.key: v for v in values if type(v) is Stored and v.key not in self._at_hand}
        if batch.remote:
            self._late = wait_for([stored[key] for key in batch.remote & stored.keys()], progress)
        refs = {key: value.ref for key, value in stored.items() if value.ref not in self._late}
        if len(refs) > 1 and len(batch.calls) > 1:
            with contextlib.suppress(Exception):  # each call then meets its own error
                self._fetched = dict(
                    zip(refs, ray.get(list(refs.values()), timeout=_TOGETHER_S), strict=True)
                )

    def fetch(self, stored: Stored) -> Any:
        if progress := self._progress:  # only now, since the watchdog guards only a call that has begun
            self._progress = None
            self._gather(progress)
        if stored.ref in self._late:
            raise InputMissingError(stored.key, False)
        value = self._fetched.pop(stored.key) if stored.key in self._fetched else _get(stored)
        if is_numeric(value) and not value.flags.writeable:  # anything else could be changed by a task
            self._fetched[stored.key] = value
        return value

    def stage(self, argument: Any, convert: Convert) -> Any:
        """`convert` is for arrays, bare or in tuples, lists and dicts. Other objects get copies of theirs."""
        if type(argument) is Stored:
            value = self.fetch(argument)
            if type(value) is np.ndarray and not value.dtype.hasobject:
                return convert(value)
            if (argument := repack(value)) is None:
                return read_only(value) if type(value) is np.ndarray else value
        if type(argument) is Packed:
            return Staged(argument, argument.converted(convert, writable))
        return argument


def wait_for(inputs: list[Stored], progress: Progress) -> set[Any]:
    """Bring them to this node, and time that apart from unpickling. Returns the refs that are late."""
    refs, start = list({stored.ref for stored in inputs}), time.perf_counter()
    limit_s = patience_s(sum(stored.size_bytes for stored in inputs)) + _LATE * progress.batch.remote_s
    try:
        late = set(ray.wait(refs, num_returns=len(refs), timeout=limit_s)[1])
    except Exception:  # the call will meet the same error
        return set()
    if not late and progress.batch.remote <= {stored.key for stored in inputs}:
        progress.waited_s = time.perf_counter() - start
    return late


def _get(stored: Stored) -> Any:
    try:
        return ray.get(stored.ref, timeout=patience_s(stored.size_bytes))
    except RayTaskError as error:
        raise error.cause from None
    except (GetTimeoutError, ObjectLostError) as error:
        raise InputMissingError(stored.key, isinstance(error, ObjectLostError)) from error
    except ray.exceptions.RaySystemError as error:  # it could not be unpickled
        if isinstance(error.client_exc, ModuleNotFoundError):
            with advice_on_modules():
                raise error.client_exc from None
        raise


def opened(staged: Any) -> Any:
    if type(staged) is not Staged:
        return staged
    try:
        value = staged.packed.open(staged.parts)
    except ModuleNotFoundError:
        with advice_on_modules():
            raise
    return read_only(value) if type(value) is np.ndarray and value.flags.writeable else value


def each_once(convert: Convert, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Convert all arguments. An object that was passed twice is converted once, and so stays one object."""
    done: dict[int, Any] = {}

    def once(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = convert(value)
        return done[id(value)]

    return list(map(once, args)), {name: once(value) for name, value in kwargs.items()}
