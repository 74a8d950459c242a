"""A call that is to be benched: what the nodes need to run it, and the names under which it is stored."""

import functools
import hashlib
import inspect
import os
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import ray

from passport.cluster.benching.sources import Sources, sources_of
from passport.cluster.tasks.messages import Stored
from passport.cluster.tasks.shapes import largest_array, shape_of
from passport.cluster.tasks.shipping import Shipper
from passport.cluster.tasks.sizing import hash_code
from passport.cluster.tasks.task import Programs, Task
from passport.cluster.tasks.values import INLINE_BYTES, Packer, is_scalar, pack
from passport.cost import Work
from passport.model.errors import UsageError, one_line

_LONGEST_TEXT = 200


class Subject(NamedTuple):
    work: Work
    programs: Programs
    args: tuple[Any, ...]  # as a lane takes them
    kwargs: dict[str, Any]
    sources: list[Sources]
    folder: str  # the caller's working directory
    columns: dict[str, Any]  # of `benches`


def subject_of(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    sizing, given = task.settings().sizing, (*args, *kwargs.values())
    work = sizing.work(sizing.declared(args, kwargs, True), largest_array(given))
    code = [*task.bodies, task.setup]
    sources = sources_of(map(_unwrapped, filter(None, code)))
    try:
        programs, taken = task.programs(Shipper()), {id(value): _capture(value) for value in given}
        hashes = (
            _likeness([code, [each.digest for each in sources]]),
            _likeness((args, sorted(kwargs.items()))),
        )
    except Exception as error:
        raise UsageError(
            f"{work.function} or an argument cannot be sent to a node: {one_line(error)}"
        ) from error
    words = [*map(_describe, args), *(f"{name}={_describe(value)}" for name, value in kwargs.items())]
    columns = {
        "function": work.function,
        "code_hash": work.code_hash,
        "revision": hashes[0],
        "arguments": ", ".join(words)[:_LONGEST_TEXT].encode(errors="replace").decode(),
        "arguments_hash": hashes[1],
        "kernel_class": work.kernel_class,
        "dtype": work.dtype,
        "size": work.size,
        "threads": work.cores,
    }
    sent = tuple(taken[id(value)] for value in args), {k: taken[id(v)] for k, v in kwargs.items()}
    return Subject(work, programs, *sent, sources, os.getcwd(), columns)


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)


def _capture(value: Any) -> Any:
    if is_scalar(value):
        return value
    if (packed := pack(value, own=True)).size_bytes < INLINE_BYTES:
        return packed.frozen()
    return Stored(ray.put(packed.storable(value)), secrets.token_bytes(16), packed.size_bytes, False)


def _describe(value: Any) -> str:
    if (array := shape_of(value)) and array[0]:
        return f"{array[1] or type(value).__name__}{list(array[0])}"
    return reprlib.repr(value) if is_scalar(value) or isinstance(value, np.generic) else type(value).__name__


class _LikenessPacker(Packer):
    """Leaves out what differs from one run of a program to the next."""

    def persistent_id(self, value: Any) -> Any:
        return sorted(map(_likeness, value)) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return str, (hash_code(value),)
        if hasattr(type(value), "detach"):
            return str, (_describe(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:  # cloudpickle gives it a random id
            return str, (value.__qualname__,), *reduced[2:]
        return reduced


def _likeness(value: Any) -> str:
    """Arrays count by their type and shape, so that random inputs make one series."""
    packed = _LikenessPacker().pack(value)
    return hashlib.sha256(packed.blob + repr(list(map(shape_of, packed.parts))).encode()).hexdigest()[:12]
