"""The commonest operations, with quick tests for calls that stock CuPy gets right.

A test takes the arguments of a method of `cupy.ndarray`. Calls that pass skip the slower rules.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

_FLOATS = frozenset(map(np.dtype, "fdFD"))
_NUMBERS = frozenset({int, float})
_UFUNCS = frozenset({np.add, np.subtract, np.multiply, np.divide, np.absolute, np.sqrt, np.exp, np.log})
_FUNCTIONS = frozenset({np.sum, np.mean, np.cumsum, np.fft.fft, np.fft.ifft})


def _slices(_: Any, key: Any, others: tuple[type, ...] = (int, type(None))) -> bool:
    for part in key if type(key) is tuple else (key,):
        if type(part) is slice:
            part.indices(0)  # raises for a float, which CuPy would truncate
        elif type(part) not in others:
            return False
    return True


def shortcuts(ndarray: Any, is_writable: Callable[[Any], bool]) -> dict[str, Callable[..., Any]]:
    def floats(a: Any, b: Any = 0) -> bool:
        return a.dtype in _FLOATS and (type(b) in _NUMBERS or (type(b) is ndarray and b.dtype in _FLOATS))

    def reals(a: Any, b: Any = 0) -> bool:
        return a.dtype.kind == "f" and (type(b) in _NUMBERS or b.dtype.kind == "f")

    def in_place(a: Any, b: Any) -> bool:
        alike = type(b) in _NUMBERS or (type(b) is ndarray and b.dtype == a.dtype)
        return alike and a.dtype in _FLOATS and is_writable(a)

    def assigns(a: Any, key: Any, value: Any) -> bool:
        apart = type(value) is ndarray and value.data.mem.ptr != a.data.mem.ptr
        return apart and value.dtype == a.dtype and _slices(a, key, ()) and is_writable(a)

    def reduces(a: Any, axis: Any = None) -> bool:
        return a.dtype in _FLOATS and a.size > 1 and (axis is None or type(axis) is int)

    tests: dict[str, Callable[..., Any]] = {
        "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __neg__ __abs__": floats,
        "__truediv__ __rtruediv__": lambda a, b: floats(a, b) and reals(a, b),
        "__itruediv__": lambda a, b: in_place(a, b) and reals(a),
        "__iadd__ __isub__ __imul__": in_place,
        "__pow__": lambda a, b: type(b) is int and b == 2 and a.dtype in _FLOATS,
        "__matmul__": lambda a, b: floats(a, b) and a.shape[-1] == b.shape[0] and 1 <= b.ndim <= 2,
        "__getitem__": _slices,
        "__setitem__": assigns,
        "sum mean cumsum": reduces,
        "reshape": lambda a, first, *_: a.size and bool(first),
        "copy": lambda a: True,
        "__array_ufunc__": lambda _, ufunc, method, a, b=0: (
            ufunc in _UFUNCS and method == "__call__" and type(a) is ndarray and floats(a, b) and reals(a, b)
        ),
        "__array_function__": lambda a, function, _, args, kwargs: (
            function in _FUNCTIONS and len(args) == 1 and not kwargs and reduces(a)
        ),
    }
    return {name: test for names, test in tests.items() for name in names.split()}
