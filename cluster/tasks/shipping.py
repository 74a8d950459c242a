"""Getting a function to a lane as it is now, without pickling it for every task."""

import dis
import functools
import hashlib
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import ray
from ray import cloudpickle

from passport.cluster.tasks.messages import INLINE_BYTES, SCALARS

Shipped = tuple[bytes, Any]  # a digest, and the pickle or an ObjectRef to it
_CONSTANT = (ModuleType, BuiltinFunctionType, np.ufunc, np.dtype, np.number, range, ray.ObjectRef)
_ABSENT = object()


def identify(function: Callable[..., Any]) -> tuple[str, str]:
    """A name and a hash of the code, under which what the function costs is remembered."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__wrapped__", function)
    named = function if hasattr(function, "__qualname__") else type(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = getattr(function, "__name__", None) if isinstance(function, np.ufunc) else named.__qualname__
    return f"{getattr(named, '__module__', None) or 'builtins'}.{name}", _hash_code(code) if code else ""


@functools.lru_cache(4096)
def _hash_code(code: CodeType) -> str:
    # A set's order differs from one process to the next.
    constants = [
        _hash_code(c) if isinstance(c, CodeType) else sorted(map(repr, c)) if isinstance(c, frozenset) else c
        for c in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:12]


class Shipper:
    """Pickles a function again whenever a value that it captured may have changed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._shipped: Shipped | None = None
        self._watched: list[tuple[Callable[[], Any], Any]] | None = None  # None: it holds something mutable

    def ship(self) -> Shipped:
        if self._shipped and self._watched is not None:
            for read, value in self._watched:
                if read() is not value:
                    break
            else:
                return self._shipped
        watched: list[tuple[Callable[[], Any], Any]] = []
        stable = _watch(self._function, watched, set())
        blob = cloudpickle.dumps(self._function)
        digest = hashlib.sha256(blob).digest()[:16]
        if not self._shipped or self._shipped[0] != digest:
            self._shipped = digest, blob if len(blob) < INLINE_BYTES else ray.put(blob)
        self._watched = watched if stable else None
        return self._shipped


def _watch(value: Any, watched: list[tuple[Callable[[], Any], Any]], seen: set[int]) -> bool:
    """Whether the pickle of `value` can change only by rebinding a name. Notes how to read each such name."""
    if type(value) in SCALARS or isinstance(value, _CONSTANT) or value is _ABSENT or id(value) in seen:
        return True
    seen.add(id(value))
    if isinstance(value, tuple | frozenset):
        return all(_watch(item, watched, seen) for item in value)
    if _is_importable(value):
        return True
    if isinstance(value, functools.partial):
        return _watch((value.func, *value.args, *value.keywords.values()), watched, set(seen))
    if not isinstance(value, FunctionType):
        return False
    readers: list[Callable[[], Any]] = [
        functools.partial(value.__globals__.get, n) for n in _globals(value.__code__)
    ]
    readers += [functools.partial(_contents, cell) for cell in value.__closure__ or ()]
    captured = [(read, read()) for read in readers]
    watched += captured
    fixed = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values())
    return all(_watch(item, watched, seen) for item in (*(item for _, item in captured), *fixed))


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _is_importable(value: Any) -> bool:
    """Such a thing is pickled by name, so the lane sees its own copy."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module == "__main__":
        return False
    by_value = any(
        f"{module}.".startswith(f"{known}.") for known in cloudpickle.list_registry_pickle_by_value()
    )
    return not by_value and getattr(sys.modules.get(module), name, None) is value


@functools.lru_cache(4096)
def _globals(code: CodeType) -> frozenset[str]:
    names = frozenset(
        op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    return names.union(*(_globals(c) for c in code.co_consts if isinstance(c, CodeType)))
