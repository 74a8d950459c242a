"""When CuPy's version of a NumPy function or method gives NumPy's answer.

A condition takes the call's arguments. A function that has none runs on the host, and so does a call
that does not fit its condition's signature. Methods share the entry of the function with their name.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from passport.cluster.lanes.host_calls import DEVICE_DTYPES, Refused


def within(values: Any, low: float, high: float) -> bool:
    """Whether low <= values < high. A NaN is not."""
    return not values.size or (low <= values.min().item() and values.max().item() < high)


def casts_alike(a: Any, dtype: Any) -> bool:
    """A GPU clamps a float that does not fit an integer type, and a CPU does not."""
    dtype = np.dtype(dtype)
    if a.dtype.kind == "f" and dtype.kind in "iu":
        return within(a, np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    return dtype in DEVICE_DTYPES and (a.dtype.kind != "c" or dtype.kind == "c")


def _always(*_: Any, **__: Any) -> bool:
    return True


def _real(*arrays: Any) -> bool:
    return all(np.result_type(a).kind != "c" for a in arrays)


def _floats(*arrays: Any) -> bool:
    return all(a.dtype.char in "fdFD" for a in arrays)


def _ordered(*arrays: Any) -> bool:
    return _real(*arrays) and not any(np.isnan(a).any() for a in arrays)


def _finite(*arrays: Any) -> bool:
    return all(np.isfinite(a).all() for a in arrays)


def _fit(a: Any, *values: Any) -> bool:
    """Whether the values can join `a` without changing its type. Raises if one overflows it."""
    values = tuple(value for value in values if value is not None)
    scalars = [a.dtype.type(value) for value in values if np.isscalar(value)]
    return np.result_type(a, *values, *scalars) == a.dtype


def _reduces(a: Any, axis: Any = None, *, keepdims: bool = False) -> bool:
    return axis is None or type(axis) in (int, tuple)


def _accumulates(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> bool:
    return _reduces(a, axis) and (dtype is None or np.can_cast(a.dtype, dtype))


def _averages(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> bool:
    return _accumulates(a, axis, dtype) and (dtype is None or np.dtype(dtype).char in "fdFD")


def _spreads(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> bool:
    return _reduces(a, axis) and ddof < (a.size if axis is None else np.prod(np.take(a.shape, axis)))


def _untied(a: Any, axis: Any = -1, kind: Any = None) -> bool:
    """Only a stable sort puts equal values in the same order everywhere."""
    if kind == "stable" or not _ordered(a):
        return kind == "stable" and _real(a)
    ranked = np.sort(a, axis).swapaxes(axis or 0, 0)
    return not (ranked[1:] == ranked[:-1]).any()


def _quantiles(a: Any, q: Any, axis: Any = None) -> bool:
    return a.dtype.char in "fd" and -a.ndim <= (axis or 0) < a.ndim and _finite(a, q)


def _in_c_or_f_order(order: Any) -> bool:
    if order in ("A", "K", "a", "k"):
        raise Refused("the order of an array in memory differs between a CPU and a GPU")
    return True


def _square(a: Any, b: Any = None) -> bool:
    square = a.ndim >= 2 and a.shape[-1] == a.shape[-2] and a.dtype != np.float16 and _finite(a)
    return square and (b is None or (b.dtype != np.float16 and _finite(b)))


def _bins(a: Any, bins: Any = 10, range: Any = None, *, density: bool = False) -> bool:
    return a.dtype.char in "fdil" and _finite(a) and not isinstance(bins, str)


def _joins(arrays: Any, axis: Any = 0) -> bool:
    return isinstance(arrays, list | tuple) and all(hasattr(a, "dtype") for a in arrays)


def _like(a: Any, dtype: Any = None, *, shape: Any = None) -> bool:
    return shape != () and (dtype is None or np.dtype(dtype) in DEVICE_DTYPES)


def _transforms(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> bool:
    return a.dtype != np.float16 and (n is None or n > 1) and -a.ndim <= axis < a.ndim and a.shape[axis] > 1


def _transforms_axes(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> bool:
    distinct = axes is None or 0 < len(axes) == len({range(a.ndim)[axis] for axis in axes})
    long_enough = a.ndim > 1 and min(a.shape) > 1 and (s is None or min(s) > 1)
    return a.dtype != np.float16 and distinct and long_enough


# Names that return a view, so that a 0-d result is an array and not a scalar.
VIEWS = frozenset({"reshape", "squeeze"})

_CONDITIONS: dict[str, Callable[..., Any]] = {
    "shape ndim size result_type can_cast iscomplexobj isrealobj may_share_memory shares_memory": _always,
    "transpose matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims real imag": _always,
    "flip fliplr flipud rot90 roll tile split array_split hsplit vsplit dsplit broadcast_to": _always,
    "diagonal diag diagflat tril triu nonzero flatnonzero argwhere fft.fftshift fft.ifftshift": _always,
    "reshape": lambda a, *shape, order="C": _in_c_or_f_order(order) and _in_c_or_f_order(str(shape[-1])),
    "ravel flatten": lambda a, order="C": _in_c_or_f_order(order),
    "copy": lambda a, order="K": True,
    "atleast_1d atleast_2d atleast_3d item __bool__": lambda a: True,
    "astype": lambda a, dtype, order="K", casting=None, subok=None, copy=True: (
        casting is None and casts_alike(a, dtype)
    ),
    "zeros_like ones_like empty_like": _like,
    "full_like": lambda a, fill_value: np.isscalar(fill_value) and _fit(a, fill_value),
    "fill": lambda a, value: np.isscalar(value) and _fit(a, value),
    "fill_diagonal": lambda a, val: np.isscalar(val) and _fit(a, val),
    "copyto": lambda dst, src: _fit(dst, src) and not np.may_share_memory(dst, src),
    "concatenate stack vstack hstack dstack column_stack": _joins,
    "append": lambda arr, values, axis=None: hasattr(arr, "dtype"),
    "meshgrid": lambda *xi, indexing="xy": all(x.ndim == 1 for x in xi),
    "repeat": lambda a, repeats, axis=None: np.result_type(repeats).kind == "i" and np.min(repeats) >= 0,
    "pad": lambda array, pad_width, mode="constant": mode in ("constant", "edge", "wrap", "reflect"),
    "take": lambda a, indices, axis=None: _indexes(indices, a.size if axis is None else a.shape[axis]),
    "take_along_axis": lambda arr, indices, axis: _indexes(indices, arr.shape[axis]),
    "where": lambda condition, *choices: all(_fit(np.empty(0, np.result_type(*choices)), c) for c in choices),
    "sum prod cumsum cumprod nansum nanprod nancumsum nancumprod": _accumulates,
    "mean nanmean": _averages,
    "average": lambda a, axis=None, weights=None: weights is None or _floats(a, weights),
    "var std": _spreads,
    "any all count_nonzero": _reduces,
    "max min amax amin nanmax nanmin nanvar nanstd ptp": lambda a, axis=None, *, keepdims=False: (
        _reduces(a, axis) and a.dtype.kind in "iuf"
    ),
    "argmax argmin nanargmax nanargmin": lambda a, axis=None, *, keepdims=False: (
        not isinstance(axis, tuple) and _ordered(a)
    ),
    "median": lambda a, axis=None, *, keepdims=False: a.dtype.kind in "iuf" and _finite(a),
    "percentile quantile": _quantiles,
    "sort": lambda a, axis=-1, kind=None: _real(a),
    "argsort": _untied,
    "searchsorted": lambda a, v, side="left": (
        side in ("left", "right") and _ordered(a, v) and _fit(a, v) and (a[1:] >= a[:-1]).all()
    ),
    "unique": lambda ar, return_index=False, return_inverse=False, return_counts=False: _ordered(ar),
    "isin": lambda element, test_elements, *, invert=False: _ordered(element, test_elements),
    "union1d intersect1d setdiff1d": lambda ar1, ar2: ar1.dtype == ar2.dtype and _ordered(ar1, ar2),
    "bincount": lambda x, weights=None, minlength=0: (
        x.dtype.kind == "i" and (weights is None or weights.dtype.kind == "f")
    ),
    "histogram": _bins,
    "cov corrcoef": lambda m, y=None, rowvar=True: _floats(m) and min(m.shape) > 1,
    "clip": lambda a, low, high: a.dtype.kind in "iuf" and _fit(a, low, high) and _bounds(low, high),
    "round around": lambda a, decimals=0: a.dtype.char in "fd" and 0 <= decimals <= 10,
    "nan_to_num": lambda x: x.dtype.kind == "f",
    "conj conjugate": lambda z: _floats(z),
    "angle": lambda z: z.dtype.kind == "c",
    "sinc": lambda x: _floats(x) and _finite(x),
    "isclose allclose": lambda a, b, rtol=0, atol=0, equal_nan=False: _floats(a) and _fit(a, b),
    "array_equal": lambda a1, a2: a1.dtype == a2.dtype,
    "diff": lambda a, n=1, axis=-1: True,
    "gradient": lambda f, *, axis=None: _floats(f),
    "trapezoid": lambda y, x=None, dx=1.0, axis=-1: _floats(y),
    "interp": lambda x, xp, fp: _finite(x, xp, fp) and _real(x, xp, fp) and (xp[1:] > xp[:-1]).all(),
    "convolve correlate": lambda a, v, mode="full": a.ndim == v.ndim == 1 and _floats(a, v) and _finite(a, v),
    "trace": lambda a, offset=0, axis1=0, axis2=1: True,
    "dot": lambda a, b: a.shape[-1] == b.shape[max(-2, -b.ndim)],
    "inner": lambda a, b: a.shape[-1] == b.shape[-1],
    "vdot outer kron": lambda a, b: a.ndim > 0 and b.ndim > 0,
    "cross": lambda a, b: a.shape[-1] == b.shape[-1] == 3 and _floats(a, b),
    "tensordot": lambda a, b, axes=2: _floats(a, b),
    "einsum": lambda subscripts, *operands, optimize=False: _floats(*operands),
    "linalg.norm": lambda x, ord=None, axis=None, keepdims=False: _floats(x) and (ord is None or _finite(x)),
    "linalg.solve linalg.inv linalg.det linalg.slogdet linalg.cholesky linalg.eigvalsh": _square,
    "linalg.matrix_power": lambda a, n: n > 1 and _floats(a),
    "linalg.svd": lambda a, *, compute_uv=True: not compute_uv and _floats(a) and _finite(a),
    "fft.fft fft.ifft fft.irfft": _transforms,
    "fft.rfft": lambda a, *options, **named: _real(a) and _transforms(a, *options, **named),
    "fft.fft2 fft.ifft2 fft.fftn fft.ifftn fft.irfft2 fft.irfftn": _transforms_axes,
    "fft.rfft2 fft.rfftn": lambda a, *options, **named: _real(a) and _transforms_axes(a, *options, **named),
}
CONDITIONS = {name: condition for names, condition in _CONDITIONS.items() for name in names.split()}


def _indexes(indices: Any, length: int) -> bool:
    return indices.dtype == np.int64 and within(indices, -length, length)


def _bounds(*bounds: Any) -> bool:
    given = [bound for bound in bounds if bound is not None]
    return _ordered(*given) and (len(given) < 2 or bool(np.all(given[0] <= given[1])))
