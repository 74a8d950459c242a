"""Makes CuPy arrays behave as NumPy's do, while a body that serves both kinds of device runs.

Each operation is tried on the GPU, where CuPy is known to give NumPy's answer. Otherwise, or if CuPy
raises, NumPy does that one operation on the host, and its result or exception stands.
"""

import re
import sys
import warnings
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import lru_cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

from passport.cluster.lanes.host_calls import DeviceArrays, HostCall, Refused, ThreadState, map_nested
from passport.cluster.lanes.numpy_corrections import CORRECTIONS
from passport.cluster.lanes.numpy_functions import CONDITIONS, VIEWS
from passport.cluster.lanes.numpy_operators import Operators
from passport.cluster.lanes.numpy_shortcuts import shortcuts

_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "matmul": np.matmul,
    "floordiv": np.floor_divide, "mod": np.remainder, "divmod": np.divmod, "pow": np.power,
    "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_OTHER_OPERATORS = {
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "gt": np.greater, "ge": np.greater_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
# What NumPy's `**` does for these exponents.
_POWERS: dict[Any, Any] = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_METHODS = """__bool__ all any argmax argmin argpartition argsort astype byteswap choose clip compress conj
    conjugate copy cumprod cumsum diagonal dot fill flatten item max mean min nonzero partition prod put ravel
    repeat reshape round searchsorted sort squeeze std sum swapaxes take trace var"""
# These write to their first argument.
_WRITING_METHODS = ("fill", "partition", "put", "sort")
_WRITING_FUNCTIONS = ("copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask")
_READ_ONLY_VIEWS = ("broadcast_to", "diag", "diagonal", "sliding_window_view")
_UFUNC_METHODS = {
    (np.add, "reduce"): "sum", (np.multiply, "reduce"): "prod",
    (np.maximum, "reduce"): "max", (np.minimum, "reduce"): "min",
    (np.add, "accumulate"): "cumsum", (np.multiply, "accumulate"): "cumprod",
}  # fmt: skip
# NumPy shuffles a foreign array by swapping views, which duplicates rows. It only warns of that.
_SHUFFLE_IS_AN_ERROR = ("error", re.compile("you are shuffling a 'ndarray'"), UserWarning, None, 0)
# Changes with each np.errstate. np.geterr() is too slow to call for every operation.
_float_errors = import_module("numpy._core.umath")._extobj_contextvar.get
_DEFAULT_FLOAT_ERRORS = Context().run(_float_errors)


@lru_cache(16)
def _stops_at_float_errors(_settings: Any) -> bool:
    return not {"ignore", "warn"}.issuperset(np.geterr().values())


def _called_by_cupy() -> bool:
    """Whether the caller's caller is CuPy's own code, which expects stock arrays."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("cupy.", "cupyx."))


class NumpyRules:
    def __init__(self, cupy: Any) -> None:
        """Wraps the methods of `cupy.ndarray` for good, so make only one in a process."""
        self._cupy, self._ndarray, self._thread = cupy, cupy.ndarray, ThreadState()
        self._arrays = DeviceArrays(cupy, self._thread)
        self._operators = operators = Operators(self._arrays)
        self._shortcuts = shortcuts(cupy.ndarray, self._arrays.is_writable)
        self._wrap("__array_function__", self._array_function)
        self._wrap("__array_ufunc__", self._array_ufunc)
        self._wrap("__array__", partial(self._refuse, "a GPU's array cannot become a NumPy array"))
        for name in _METHODS.split():
            if hasattr(cupy.ndarray, name):
                self._wrap(name, partial(self._method, name, getattr(cupy.ndarray, name)))
        self._wrap_operator("__getitem__", operators.get)
        self._wrap_operator("__setitem__", operators.set, writes=True)
        for name, ufunc in (_ARITHMETIC | _OTHER_OPERATORS).items():
            attempt = self._power if name == "pow" else partial(operators.call, ufunc)
            self._wrap_operator(f"__{name}__", attempt)
        for name, ufunc in _ARITHMETIC.items():
            self._wrap_operator(f"__r{name}__", lambda b, a, ufunc=ufunc: operators.call(ufunc, a, b))
            if name != "divmod":
                in_place = partial(lambda ufunc, a, b: operators.call(ufunc, a, b, out=a), ufunc)
                self._wrap_operator(f"__i{name}__", in_place, writes=True)
        for name in ("real", "imag"):
            stock = getattr(cupy.ndarray, name)
            assign = self._wrapper(stock.__set__, partial(self._assign_part, name))
            read = self._wrapper(stock.__get__, partial(self._part, name))
            setattr(cupy.ndarray, name, property(read, assign))
        refuse = partial(self._refuse, "`flat` is not supported on a GPU")
        cupy.ndarray.flat = property(self._wrapper(cupy.ndarray.flat.__get__, refuse))

    def run(self, body: Callable[[], Any], read_only: Sequence[Any]) -> Any:
        """Call `body` under the rules. It may not write to the arrays in `read_only`, or to their views."""
        thread, filters = self._thread, warnings.filters
        memory = [array.data.mem for array in read_only]  # kept, so that no id is reused
        thread.protected, thread.refusal, thread.active = frozenset(map(id, memory)), None, True
        filters.insert(0, _SHUFFLE_IS_AN_ERROR)  # type: ignore[attr-defined]
        try:
            result = body()
            if thread.refusal:  # the body caught it, and went a way that it would not go on a CPU
                raise thread.refusal
            return result
        finally:
            thread.active, thread.refusal = False, None
            if _SHUFFLE_IS_AN_ERROR in filters:
                filters.remove(_SHUFFLE_IS_AN_ERROR)  # type: ignore[attr-defined]

    def _wrapper(self, stock: Any, ruled: Any, shortcut: Any = None) -> Any:
        thread = self._thread

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not thread.active:
                return stock(*args, **kwargs)
            thread.active = False
            try:
                if shortcut and not kwargs and _float_errors() is _DEFAULT_FLOAT_ERRORS:
                    try:
                        if shortcut(*args):
                            result = stock(*args)
                            if result is None or result.ndim or _called_by_cupy():
                                return result
                            return result.get()[()]
                    except Exception:
                        pass  # the rules find out what NumPy makes of this call
                return (stock if _called_by_cupy() else ruled)(*args, **kwargs)
            except (Refused, MemoryError) as error:
                thread.refusal = error
                raise
            finally:
                thread.active = True

        return wrapper

    def _wrap(self, name: str, ruled: Any) -> None:
        stock = getattr(self._ndarray, name, lambda *_: NotImplemented)  # CuPy has no `@=`
        setattr(self._ndarray, name, self._wrapper(stock, ruled, self._shortcuts.get(name)))

    def _wrap_operator(self, name: str, attempt: Any, writes: bool = False) -> None:
        original, call = getattr(np.ndarray, name), self._call
        self._wrap(name, lambda *args: call(attempt, original, args, {}, args[:1] if writes else ()))

    def _call(self, attempt: Any, original: Any, args: Any, kwargs: Any, written: Any) -> Any:
        """Do an operation on the GPU by `attempt`, or else on the host by NumPy's `original`."""
        for array in written:
            if not self._arrays.is_writable(array):
                return self._on_host(original, args, kwargs, written)
        try:
            result = NotImplemented if _stops_at_float_errors(_float_errors()) else attempt(*args, **kwargs)
        except (Refused, MemoryError):
            raise
        except Exception:
            result = NotImplemented
        if type(result) is self._ndarray and result.ndim:
            return result
        if result is NotImplemented:
            return self._on_host(original, args, kwargs, written)
        return map_nested(self._scalar, result)

    def _scalar(self, value: Any) -> Any:
        return value.get()[()] if isinstance(value, self._ndarray) and not value.ndim else value

    def _on_host(self, original: Any, args: Any, kwargs: Any, written: Any) -> Any:
        call = HostCall(self._arrays, written)
        args = map_nested(call.download, args)
        kwargs = {name: map_nested(call.download, value) for name, value in kwargs.items()}
        self._thread.active = True  # NumPy may call back into the body
        try:
            result = original(*args, **kwargs)
        finally:
            self._thread.active = False
        call.write_back()
        return map_nested(call.upload, result)

    def _refuse(self, reason: str, *_: Any, **__: Any) -> None:
        raise Refused(reason)

    def _power(self, base: Any, exponent: Any) -> Any:
        simpler = np.isscalar(exponent) and _POWERS.get((type(exponent), exponent))
        if simpler and base.dtype.kind in "fc":
            return self._operators.call(simpler, base)
        return NotImplemented if base.dtype.kind == "b" else self._operators.call(np.power, base, exponent)

    def _part(self, name: str, array: Any) -> Any:
        part = getattr(array, name)
        return self._arrays.read_only_view(part) if name == "imag" and array.dtype.kind != "c" else part

    def _assign_part(self, name: str, array: Any, value: Any) -> None:
        def attempt(array: Any, value: Any) -> Any:
            has_part = name == "real" or array.dtype.kind == "c"
            return self._operators.set(getattr(array, name), ..., value) if has_part else NotImplemented

        self._call(attempt, getattr(np.ndarray, name).__set__, (array, value), {}, [array])

    def _array_ufunc(self, _: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = inputs[:1] if method == "at" else [a for a in kwargs.get("out", ()) if a is not None]
        if method == "at" and type(inputs[0]) is self._ndarray and not self._arrays.is_writable(inputs[0]):
            raise Refused("output array is read-only")  # some versions of NumPy write all the same
        attempt = partial(self._ufunc, ufunc, method)
        return self._call(attempt, getattr(ufunc, method), inputs, kwargs, written)

    def _ufunc(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        if method == "outer":
            first, second = map(self._cupy.asarray, inputs)
            inputs = first.reshape(first.shape + (1,) * second.ndim), second
        if method in ("__call__", "outer"):
            return self._operators.call(ufunc, *inputs, **kwargs)
        if (ufunc, method) == (np.add, "at"):
            return self._operators.add_at(*inputs)
        name, kwargs = _UFUNC_METHODS[ufunc, method], {"axis": 0} | kwargs
        if kwargs["axis"] is None and method == "accumulate":
            return NotImplemented
        return self._function(name, getattr(self._cupy, name), *inputs, **kwargs)

    def _array_function(self, _: Any, original: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{original.__module__}.{original.__name__}".removeprefix("numpy.")
        function = attrgetter(name)(self._cupy) if name in CONDITIONS else None
        writes = name in _WRITING_FUNCTIONS or (name == "nan_to_num" and not kwargs.get("copy", True))
        return self._named(name, function, original, args, kwargs, writes)

    def _method(self, name: str, stock: Any, *args: Any, **kwargs: Any) -> Any:
        return self._named(name, stock, getattr(np.ndarray, name), args, kwargs, name in _WRITING_METHODS)

    def _named(self, name: str, function: Any, original: Any, args: Any, kwargs: Any, writes: bool) -> Any:
        written = args[:1] if writes else ()
        if kwargs.get("out") is not None:
            written += (kwargs["out"],)
        if name not in CONDITIONS or not args:
            result = self._on_host(original, args, kwargs, written)
        else:
            result = self._call(partial(self._function, name, function), original, args, kwargs, written)
        if original.__name__ not in _READ_ONLY_VIEWS or type(result) is not self._ndarray:
            return result
        # `diag` of a vector is a new matrix.
        return result if name == "diag" and result.ndim == 2 else self._arrays.read_only_view(result)

    def _function(self, name: str, function: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if kwargs or len(args) > 1 or type(args[0]) is not self._ndarray:
            args = map_nested(self._arrays.upload, args)
            kwargs = {key: self._arrays.upload(value) for key, value in kwargs.items()}
        for value in args:
            if type(value) is self._ndarray and not value.size:
                return NotImplemented
        if not CONDITIONS[name](*args, **kwargs):
            return NotImplemented
        correction = CORRECTIONS.get(name)
        result = correction(function, *args, **kwargs) if correction else function(*args, **kwargs)
        if out is not None:
            if (result.shape, result.dtype) != (out.shape, out.dtype) or not out.flags.c_contiguous:
                return NotImplemented
            self._cupy.copyto(out, result)
            return out
        if name in VIEWS and not result.ndim:
            return self._operators.zero_dimensional(result)
        return result
