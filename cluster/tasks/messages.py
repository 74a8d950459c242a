"""What passes between a Fleet and its lanes. Calls and receipts are plain tuples, which pickle fastest."""

import contextlib
import pickle
import traceback
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from passport.model.errors import TaskError

INLINE_BYTES = 100 * 1024  # as in Ray: anything larger goes through the object store
SCALARS = frozenset({int, float, complex, bool, type(None), str, bytes})

# A call: (program, args, kwargs, whether any argument is Packed or Stored, key of the result's own slot).
# A program: (shipped function, shipped setup or None, what arrays arrive as).
Call = tuple[Any, tuple[Any, ...], dict[str, Any], bool, bytes | None]
# A receipt: (outcome, payload, seconds computing, seconds with copies, the result's bytes).
Receipt = tuple[int, Any, float, float, int]

VALUE = 0  # payload: the result, or it Packed
IN_SLOT = 1  # payload: a stand-in, Packed. The result is a return value of its own
PARKED = 2  # payload: a stand-in and an ObjectRef that the lane owns. The result was large, and had no slot
RAISED = 3  # payload: a Failure
OUT_OF_MEMORY = 4  # likewise, on a GPU
BROKE_LANE = 5  # likewise, and the GPU's context is of no more use
INPUT_MISSING = 6  # payload: the input's key, and whether it is lost or only slow to come
NOT_STARTED = 7


class Packed(NamedTuple):
    """A small value, as it was when it was handed over."""

    blob: bytes

    def open(self) -> Any:
        return pickle.loads(self.blob)


class Stored(NamedTuple):
    """A value in the object store."""

    ref: Any
    key: bytes
    size_bytes: int
    keep: bool  # worth caching on a GPU


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in SCALARS and (kind not in (str, bytes) or len(value) < INLINE_BYTES)


def pack(value: Any) -> tuple[Packed | None, int]:
    """The value Packed if it is small, and its size either way. A large one's buffers are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    blob = cloudpickle.dumps(value, 5, buffers.append)
    size_bytes = len(blob) + sum(memoryview(buffer).nbytes for buffer in buffers)
    if size_bytes >= INLINE_BYTES:
        return None, size_bytes
    return Packed(cloudpickle.dumps(value) if buffers else blob), size_bytes


class _Hollow:
    """Unpickles as an array of the same shape and dtype that takes no memory."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._arguments = np.zeros((), dtype), shape

    def __reduce__(self) -> tuple[Any, ...]:
        return np.broadcast_to, self._arguments


def stand_in(value: Any, depth: int = 2) -> Any:
    """Enough of a large value to tell a task's size by: its shape or its length."""
    if is_scalar(value):
        return value
    if isinstance(getattr(value, "shape", None), tuple):
        name = str(getattr(value, "dtype", "")).removeprefix("torch.")
        return _Hollow(tuple(value.shape), np.dtype(name if name in np.sctypeDict else "float32"))
    if depth and type(value) in (tuple, list, dict) and len(value) <= 16:
        if isinstance(value, dict):
            return {key: stand_in(item, depth - 1) for key, item in value.items()}
        return type(value)(stand_in(item, depth - 1) for item in value)
    return range(len(value)) if isinstance(value, Sized) else None


def likeness(value: Any) -> Packed:
    """A small value whole, and the shape of a large one."""
    small = None if getattr(value, "nbytes", 0) >= INLINE_BYTES else pack(value)[0]
    return small or Packed(pickle.dumps(stand_in(value)))


class RemoteTracebackError(Exception):
    """The cause of a task's exception: it shows where that was raised."""


class Failure(NamedTuple):
    """An exception on its way to the caller."""

    blob: bytes  # empty if it cannot be pickled
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(_pickle_exception(error), summary, "".join(traceback.format_exception(error)))

    def rebuild(self, where: str) -> BaseException:
        try:
            error = pickle.loads(self.blob)
        except Exception:  # its class may not be installed here
            error = TaskError(self.summary)
        error.__cause__ = RemoteTracebackError(f"on {where}\n{self.trace}")
        return error


def _pickle_exception(error: BaseException) -> bytes:
    # Pickle calls an exception's constructor with its `args`, which a custom constructor may garble.
    for way in (error, _Bare(error, vars(error)), _Bare(error, {})):
        with contextlib.suppress(Exception):
            blob = cloudpickle.dumps(way)
            if way is not error or str(pickle.loads(blob)) == str(error):
                return blob
    return b""


class _Bare:
    def __init__(self, error: BaseException, state: dict[str, Any]) -> None:
        self._arguments = type(error), error.args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, self._arguments


def _without_constructor(
    kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
