"""A task's exception on its way to the caller."""

import contextlib
import traceback
from typing import Any, NamedTuple

from passport.cluster.tasks.values import Packed, pack
from passport.model.errors import TaskError

# An exception may refuse to have attributes set, as a frozen dataclass does.
_set = BaseException.__setattr__


class RemoteTracebackError(Exception):
    """The cause of a task's exception: it shows where that was raised."""


def with_trace(error: BaseException, trace: str) -> BaseException:
    _set(error, "__cause__", RemoteTracebackError(trace))
    return error


def add_note(error: BaseException, note: str) -> None:
    _set(error, "__notes__", [*getattr(error, "__notes__", ()), note])


class Failure(NamedTuple):
    packed: Packed | None  # None if it cannot be pickled
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(_pack_exception(error), summary, "".join(traceback.format_exception(error)))

    def rebuild(self, where: str) -> BaseException:
        error = None
        with contextlib.suppress(Exception):  # its class may not be installed here
            error = self.packed.open() if self.packed else None
        error = error if isinstance(error, BaseException) else TaskError(self.summary)
        return with_trace(error, f"on {where}\n{self.trace}")


def _pack_exception(error: BaseException) -> Packed | None:
    state: Any = object.__getstate__(error)  # its attributes, or a pair of them and its slots
    state = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    portable = {name: value for name, value in state.items() if _can_pack(value)}
    # Pickle calls an exception's constructor with its `args`, which a custom constructor may garble.
    for way in (error, _Bare(error, portable)):
        with contextlib.suppress(Exception):
            packed = pack(way).frozen()
            if way is not error or _is_like(packed.open(), error, state):
                return packed
    return None


def _can_pack(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(pack(value))
    return False


def _is_like(copy: Any, error: BaseException, state: dict[str, Any]) -> bool:
    slots = state.keys() - vars(error).keys()  # an exception's pickle leaves them out
    return type(copy) is type(error) and str(copy) == str(error) and not slots


class _Bare:
    def __init__(self, error: BaseException, state: dict[str, Any]) -> None:
        self._arguments = type(error), error.args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, self._arguments


def _without_constructor(
    kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    for name, value in {"args": args, **state}.items():
        _set(error, name, value)
    return error
