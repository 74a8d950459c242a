"""Ufuncs and indexing on a GPU. Each method gives NumPy's answer, or NotImplemented to ask the host."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from passport.cluster.lanes.host_calls import DEVICE_DTYPES, DeviceArrays
from passport.cluster.lanes.numpy_functions import casts_alike, within

_WEAK = frozenset({int, float, complex})  # scalars that take the other operand's precision
_BASIC = frozenset({int, slice, type(None), type(...), *(np.dtype(code).type for code in "bhilqBHILQ")})
_NUMPY_UFUNCS = frozenset(value for value in vars(np).values() if isinstance(value, np.ufunc))  # not SciPy's
_SHIFTS = (np.left_shift, np.right_shift)
# CuPy's other complex functions have their own answers for zero, infinity and NaN.
_COMPLEX_ARITHMETIC = (np.add, np.subtract, np.multiply, np.square, np.absolute, np.conjugate, np.exp)


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """For floats. CuPy floors the rounded quotient, which makes 1 // 0.1 ten where it should be nine."""
    rest = np.fmod(a, b)
    overshot = (rest != 0) & ((rest < 0) != (b < 0))
    nearly = (a - rest) / b - overshot
    whole = np.floor(nearly)
    quotient = np.where(b == 0, a / b, whole + (nearly - whole > 0.5))
    return quotient, np.copysign(np.where(overshot, rest + b, rest), b)


def _regular(*values: Any) -> bool:
    return all((np.isfinite(value) & (value != 0)).all() for value in values)


def _only_if(condition: Callable[..., Any], function: Any) -> Any:
    return lambda *inputs: function(*inputs) if condition(*inputs) else NotImplemented


class Operators:
    def __init__(self, arrays: DeviceArrays) -> None:
        self._arrays, self._cupy, self._ndarray = arrays, arrays.cupy, arrays.cupy.ndarray
        self._matmul = self._ndarray.__base__.__matmul__  # without the slow gufunc around cupy.matmul
        self._loop = cache(self._find_loop)

    def call(self, ufunc: Any, *inputs: Any, out: Any = None, dtype: Any = None, where: Any = None) -> Any:
        operands, kinds = list(inputs), list[Any]()
        for place, value in enumerate(inputs):
            if (kind := type(value)) in _WEAK:
                kinds.append(kind)
                continue
            if kind is not self._ndarray:
                if not isinstance(value, bool | np.generic | list | tuple) and kind is not np.ndarray:
                    return NotImplemented
                operands[place] = value = self._arrays.upload(np.asarray(value)[()])
            kinds.append(value.dtype)
        function, scalars, result_dtype = self._loop(ufunc, dtype, *kinds)
        if function is None:
            return NotImplemented
        for place, scalar_type in scalars:
            operands[place] = scalar_type(operands[place])  # refuses what overflows, as NumPy does
        if out is None:
            return function(*operands) if where is None else NotImplemented
        if out.dtype == result_dtype and where is None and type(function) is self._cupy.ufunc:
            return function(*operands, out)
        if (result := function(*operands)) is NotImplemented or result.shape != out.shape:
            return NotImplemented
        self._cupy.copyto(out, result, "same_kind", self._arrays.upload(where))
        return out

    def _find_loop(self, ufunc: Any, dtype: Any, *kinds: Any) -> tuple[Any, list[tuple[int, Any]], Any]:
        """CuPy's function if it picks NumPy's types, the types for the Python scalars, and the result's."""
        asked = {} if dtype is None else {"signature": (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout}
        loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), **asked)
        scalars = [(place, loop[place].type) for place, kind in enumerate(kinds) if isinstance(kind, type)]
        if ufunc not in _NUMPY_UFUNCS or not DEVICE_DTYPES.issuperset(loop):
            return None, scalars, None
        function = getattr(self._cupy, ufunc.__name__)
        if ufunc is np.matmul:
            return self._matmul if dtype is None and not scalars else None, scalars, loop[-1]
        # CuPy compiles nothing for empty arrays.
        given = [loop[place] if isinstance(kind, type) else kind for place, kind in enumerate(kinds)]
        trial = function(*(self._cupy.empty(0, kind) for kind in (given if dtype is None else loop[:-1])))
        if [result.dtype for result in (trial if ufunc.nout > 1 else [trial])] != list(loop[ufunc.nin :]):
            return None, scalars, None
        corrected = self._corrected(ufunc, function, loop)
        if corrected is None or (dtype is None and corrected is function):
            return corrected, scalars, loop[-1]
        return lambda *inputs: corrected(*map(self._cupy.asarray, inputs, loop)), scalars, loop[-1]

    def _corrected(self, ufunc: Any, function: Any, loop: Any) -> Any:
        kind = loop[0].kind
        if {dtype.kind for dtype in loop[: ufunc.nin]} == {"i", "u"}:  # CuPy would compare them as floats
            return None
        if kind == "f" and ufunc in (np.floor_divide, np.remainder, np.divmod):
            part: Any = {np.floor_divide: 0, np.remainder: 1, np.divmod: slice(2)}[ufunc]
            return None if loop[0] == np.float16 else lambda a, b: _divmod(a, b)[part]
        if (kind in "iu" and ufunc in (np.reciprocal, np.fmod, np.lcm)) or (
            kind == "c" and ufunc is np.expm1
        ):
            return None  # CuPy loses digits, or overflows differently
        if ufunc is np.ldexp:
            return _only_if(lambda _, exponent: within(exponent, -(2**31), 2**31), function)
        if kind == "c" and ufunc is np.divide:
            return _only_if(lambda _, divisor: _regular(divisor), function)
        if kind == "c" and ufunc not in _COMPLEX_ARITHMETIC:
            return _only_if(_regular, function)
        if kind == "i" and ufunc is np.power:
            return _only_if(lambda _, exponent: exponent.min() >= 0, function)
        if ufunc in _SHIFTS:
            return _only_if(lambda _, bits: within(bits, 0, 8 * loop[0].itemsize), function)
        return function

    def add_at(self, array: Any, key: Any, value: Any) -> Any:
        key, value = self._checked(array, key), self._arrays.upload(value)
        if key is None or np.result_type(array, value) != array.dtype or np.ndim(value) > array[key].ndim:
            return NotImplemented
        value = value.copy() if isinstance(value, self._ndarray) else array.dtype.type(value)
        return self._cupy.add.at(array, key, value)

    def get(self, array: Any, key: Any) -> Any:
        parts = _parts(key)
        if not _BASIC.issuperset(map(type, parts)) and (key := self._checked(array, key)) is None:
            return NotImplemented
        result = self._ndarray.__base__.__getitem__(array, key)
        if result.ndim or not any(part is ... for part in parts):
            return result
        return self.zero_dimensional(result)

    def zero_dimensional(self, view: Any) -> Any:
        """A view as a 0-d array on the host. It is read-only, since a write would not reach the GPU."""
        copy = view.get()
        copy.flags.writeable = False
        return copy

    def set(self, array: Any, key: Any, value: Any) -> Any:
        basic = _BASIC.issuperset(map(type, _parts(key)))
        if not basic and (key := self._checked(array, key)) is None:
            return NotImplemented
        if not isinstance(value, self._ndarray):
            converted = np.empty(np.shape(value), array.dtype)
            converted[()] = value
            value = self._arrays.upload(converted[()])
            if not value.ndim:
                return array.__setitem__(key, value)
        target = array[key]
        if value.ndim > target.ndim or not casts_alike(value, array.dtype):
            return NotImplemented
        if basic:
            if value.data.ptr == target.data.ptr and _layout(value) == _layout(target):
                return None  # the end of `array[key] += 1`
            return self._cupy.copyto(target, self._apart(value, array), "unsafe")
        value = self._apart(value, array).astype(array.dtype, copy=False)
        array[key] = value
        # Of several values for one place NumPy keeps the last, and CuPy any.
        stored = array[key]
        if ((stored == value) | ((stored != stored) & (value != value))).all():
            return None
        array[key] = target  # the value or the index may be a view of the array
        return NotImplemented

    def _apart(self, value: Any, array: Any) -> Any:
        return value.copy() if value.data.mem.ptr == array.data.mem.ptr else value

    def _checked(self, array: Any, key: Any) -> Any:
        """The index with its arrays on the GPU, or None unless it is in bounds: CuPy would wrap around."""
        parts = [
            part if type(part) in _BASIC or isinstance(part, self._ndarray) else np.asarray(part)[()]
            for part in _parts(key)
        ]
        is_mask = [getattr(part, "dtype", None) == np.dtype(bool) for part in parts]
        widths = [
            part.ndim if mask else int(part is not None and part is not ...)
            for part, mask in zip(parts, is_mask, strict=True)
        ]
        axis = 0
        for place, part in enumerate(parts):
            if is_mask[place]:
                if not part.ndim or part.shape != array.shape[axis : axis + part.ndim]:
                    return None
                parts[place] = self._apart(self._arrays.upload(part), array)
            elif part is ...:
                axis += array.ndim - sum(widths)
            elif part is not None and type(part) is not slice:
                part = np.int64(part) if type(part) is int else part
                if part.dtype.kind not in "iu" or not within(part, -array.shape[axis], array.shape[axis]):
                    return None
                parts[place] = self._arrays.upload(part).astype(np.int64) if part.ndim else int(part)
            axis += widths[place]
        return tuple(parts)


def _parts(key: Any) -> tuple[Any, ...]:
    parts = key if type(key) is tuple else (key,)
    for part in parts:
        if type(part) is slice:
            part.indices(0)  # raises for a float, which CuPy would truncate
    return parts


def _layout(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype
