"""The shapes of users' values, which may be anything."""

import math
from collections.abc import Iterable
from typing import Any

Largest = tuple[tuple[int, ...], str]  # an array's shape, and its dtype's name
FEW = 16  # a longer collection is not looked into


def shape_of(value: Any) -> Largest | None:
    """None unless it is like an array. Many things have a `shape`, such as a layer with (None, 3)."""
    try:
        shape = getattr(value, "shape", None)
        if isinstance(shape, tuple) and all(type(length) is int and length >= 0 for length in shape):
            dtype: Any = getattr(value, "dtype", "")
            # NumPy takes microseconds to spell a dtype out.
            name = dtype.type.__name__ if hasattr(dtype, "kind") else str(dtype).removeprefix("torch.")
            return tuple(shape), name
    except Exception:
        pass
    return None


def largest_array(values: Iterable[Any], depth: int = 1) -> Largest | None:
    found = []
    for value in values:
        if type(value) not in (list, tuple, dict):
            found.append(shape_of(value))
        elif depth and len(value) <= FEW:
            found.append(largest_array(value.values() if type(value) is dict else value, depth - 1))
    return largest_of(found)


def largest_of(arrays: Iterable[Largest | None]) -> Largest | None:
    largest = None
    for array in arrays:
        if array and array[0] and (largest is None or math.prod(array[0]) > math.prod(largest[0])):
            largest = array
    return largest
