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


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Goes by the exception's name: each library has its own class, which the caller may not have."""
    name = str(error).partition(":")[0] if type(error) is TaskError else type(error).__name__
    return name.rpartition(".")[2] == "OutOfMemoryError" or "ALLOC_FAILED" in str(error)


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
    with contextlib.suppress(Exception):
        return pack(_portable(error)).frozen()
    return None


def _portable(error: BaseException) -> Any:
    """Pickle calls an exception's constructor with its `args`, which a custom constructor may garble."""
    state: Any = object.__getstate__(error)  # its attributes, or a pair of them and its slots
    state = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    if isinstance(error, BaseExceptionGroup):
        return _Bare(type(error), (error.message, list(map(_portable, error.exceptions))), state)
    with contextlib.suppress(Exception):
        copy = pack(error).frozen().open()
        slots = state.keys() - vars(error).keys()  # an exception's pickle leaves them out
        if type(copy) is type(error) and str(copy) == str(error) and not slots:
            return error
    fields = ("errno", "strerror", "filename", "filename2") if isinstance(error, OSError) else ()
    state |= {name: value for name in fields if (value := getattr(error, name)) is not None}
    return _Bare(type(error), error.args, state)


def _can_pack(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(pack(value))
    return False


class _Bare:
    def __init__(self, kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._arguments = kind, args, {name: value for name, value in state.items() if _can_pack(value)}

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, self._arguments


def _without_constructor(
    kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]
) -> BaseException:
    error = (
        BaseExceptionGroup.__new__(kind, *args)
        if issubclass(kind, BaseExceptionGroup)
        else kind.__new__(kind)
    )
    for name, value in {"args": args, **state}.items():
        _set(error, name, value)
    return error
