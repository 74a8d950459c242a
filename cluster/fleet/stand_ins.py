"""Working out a call's size without fetching its large arguments.

Each is replaced by its outline: a stand-in with the same shapes and dtypes, but no data.
"""

from typing import Any

from passport.cluster.tasks.shapes import largest_of
from passport.cluster.tasks.sizing import Sizing, is_size
from passport.cluster.tasks.values import Packed, unpack
from passport.cost import Work
from passport.placement.values import Value


def likeness(value: Value) -> Any:
    return value.facts.outline if value.facts else value.data


def size_of(sizing: Sizing, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(sizing.size):
        return sizing.size
    try:
        size = sizing.declared(tuple(map(unpack, args)), {k: unpack(v) for k, v in kwargs.items()}, False)
    except BaseException:  # a value that the caller cannot open is still fine for a lane
        return None
    return size if is_size(size) else None  # a stand-in holds zeros


def work_of(sizing: Sizing, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work | BaseException:
    largest = largest_of(v.largest for v in (*args, *kwargs.values()) if type(v) is Packed)
    try:
        return sizing.work(size_of(sizing, args, kwargs), largest)
    except Exception as error:
        return error
