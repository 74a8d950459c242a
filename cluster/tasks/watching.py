"""Telling that a function is unchanged, without pickling it again."""

import dis
import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from ray import cloudpickle

from passport.cluster.tasks.values import SCALARS

Watches = list[tuple[Callable[[], Any], Any]]  # how to read something, and what it was
_CONSTANT = (ModuleType, CodeType, np.ufunc, np.dtype, np.number, range)
_ABSENT = object()


def watch(function: Any) -> tuple[Watches, list[Any]]:
    """What can be rebound, and the objects that can change in place."""
    watches: Watches = []
    mutables: list[Any] = []
    _watch(function, watches, mutables, {})
    return watches, mutables


def is_unchanged(watches: Watches) -> bool:
    for read, value in watches:  # noqa: SIM110, as `all` is slower
        if read() is not value:
            return False
    return True


def is_constant(value: Any) -> bool:
    """Whether all copies of it are alike, whatever is done to them."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    if isinstance(value, BuiltinFunctionType):  # also a bound method, such as a list's `append`
        return is_constant(value.__self__)
    return type(value) in SCALARS or isinstance(value, _CONSTANT) or value is _ABSENT or _is_importable(value)


def _watch(value: Any, watches: Watches, mutables: list[Any], seen: dict[int, Any]) -> None:
    if is_constant(value) or id(value) in seen:
        return
    seen[id(value)] = value
    if type(value) in (tuple, frozenset):
        for item in value:
            _watch(item, watches, mutables, seen)
        return
    bind, readers = functools.partial, list[Callable[[], Any]]()
    if type(value) is functools.partial:
        tables = [value.keywords, vars(value)]
        readers += [bind(getattr, value, name) for name in ("func", "args")]
    elif isinstance(value, FunctionType):
        tables = [vars(value), *filter(None, [value.__kwdefaults__])]
        watches.append((bind(getattr, value, "__kwdefaults__"), value.__kwdefaults__))
        readers += [bind(getattr, value, name) for name in ("__code__", "__defaults__")]
        readers += [bind(value.__globals__.get, name, _ABSENT) for name in _globals(value.__code__)]
        readers += [bind(_contents, cell) for cell in value.__closure__ or ()]
    else:
        mutables.append(value)
        return
    for table in tables:
        readers += [table.__len__, *(bind(table.get, name, _ABSENT) for name in table)]
    captured = [(read, read()) for read in readers]
    watches += captured
    for _, item in captured:
        _watch(item, watches, mutables, seen)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _is_importable(value: Any) -> bool:
    """An importable function or class is pickled by name, so the lane uses its own copy."""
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
