"""Stand-ins for large values: enough of one to tell a task's size by."""

from collections.abc import Sized
from functools import lru_cache
from typing import Any

import numpy as np

from passport.cluster.tasks.shapes import FEW, largest_array, shape_of
from passport.cluster.tasks.values import INLINE_BYTES, Packed, is_scalar, pack


class _Hollow:
    """Unpickles as an array of the same shape and dtype that takes no memory."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self._arguments = shape, dtype if dtype in np.sctypeDict else "float32"

    def __reduce__(self) -> tuple[Any, ...]:
        return _hollow_array, self._arguments


@lru_cache(1024)  # they are read-only
def _hollow_array(shape: tuple[int, ...], dtype: str) -> Any:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _stand_in(value: Any, depth: int) -> Any:
    if is_scalar(value):
        return value
    if array := shape_of(value):
        return _Hollow(*array)
    if depth and type(value) in (tuple, list, dict) and len(value) <= FEW:
        if isinstance(value, dict):
            return {key: _stand_in(item, depth - 1) for key, item in value.items()}
        return type(value)(_stand_in(item, depth - 1) for item in value)
    return range(len(value)) if isinstance(value, Sized) else None


@lru_cache(1024)
def _outline_of_array(shape: tuple[int, ...], dtype: str) -> Packed:
    return pack(_Hollow(shape, dtype))._replace(largest=(shape, dtype))


def outline(value: Any) -> Packed | None:
    """A stand-in with the value's shape or length. It is only a hint, so None if neither can be read."""
    if (array := shape_of(value)) and array[0]:
        return _outline_of_array(*array)
    try:
        packed = pack(_stand_in(value, 2))
    except Exception:
        return None
    small = packed.size_bytes < INLINE_BYTES
    return packed.frozen()._replace(largest=largest_array((value,))) if small else None


def likeness(value: Any) -> Packed | None:
    """A small value whole, and the outline of a large one."""
    if type(value) is np.ndarray and value.nbytes >= INLINE_BYTES:
        return outline(value)
    packed = pack(value)
    return packed.frozen() if packed.size_bytes < INLINE_BYTES and not packed.refs else outline(value)
