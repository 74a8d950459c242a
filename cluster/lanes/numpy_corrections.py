"""CuPy's functions that give NumPy's answer after a small change. Each takes CuPy's function first."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

_SlogdetResult = type(np.linalg.slogdet(np.eye(1)))
_count_type = type(np.count_nonzero(np.ones(1)))  # depends on NumPy's version


def _in_double(function: Any, *arrays: Any, **options: Any) -> Any:
    """NumPy's linear algebra works in double precision whatever it is given, and reports failures."""
    single = all(a.dtype.char in "fF" for a in arrays)
    with import_module("cupyx").errstate(linalg="raise"):
        result = function(
            *(a.astype(np.result_type(a.dtype, np.float64), copy=False) for a in arrays), **options
        )

    def narrowed(part: Any) -> Any:
        return part.astype("F" if part.dtype.kind == "c" else "f") if single else part

    return _SlogdetResult(*map(narrowed, result)) if isinstance(result, tuple) else narrowed(result)


def _solved(function: Any, a: Any, *b: Any) -> Any:
    """Rounding decides whether a singular matrix is noticed, so anything near one is left to NumPy."""
    wide = a.astype(np.result_type(a.dtype, *(each.dtype for each in b), np.float64), copy=False)
    if a.ndim == 2:
        linalg = import_module("cupyx.scipy.linalg")
        factors = linalg.lu_factor(wide, check_finite=False)
        pivots = abs(factors[0].diagonal())
        regular = pivots.min() > 1e-12 * pivots.max()

        def by_factors(_: Any, right: Any = None) -> Any:
            right = import_module("cupy").eye(len(a), dtype=wide.dtype) if right is None else right
            return linalg.lu_solve(factors, right.astype(wide.dtype, copy=False), check_finite=False)

        function = by_factors if all(each.ndim <= 2 for each in b) else function
    else:
        # Compared with the largest determinant that rows of these lengths can have.
        lengths = np.linalg.norm(wide, axis=-1)
        regular = (np.linalg.slogdet(wide)[1] - np.log(lengths).sum(-1) > -25 - a.shape[-1]).all()
    return _in_double(function, a, *b) if regular else NotImplemented


def _irfft(function: Any, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    """NumPy ignores the imaginary parts that no real signal has. With them, cuFFT's result is undefined."""
    a = a.astype(np.result_type(a.dtype, np.complex64 if a.dtype.kind in "fc" else np.complex128))
    n = 2 * (a.shape[axis] - 1) if n is None else n
    imaginary = a.imag.swapaxes(axis, 0)
    imaginary[0] = 0
    if n % 2 == 0:
        imaginary[n // 2 : n // 2 + 1] = 0
    return function(a, n, axis, norm)


def _irfftn(_: Any, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    axes = range(-len(s or a.shape), 0) if axes is None else axes
    *others, (n, last) = zip(s or [None] * len(axes), axes, strict=True)
    for length, axis in others:
        a = np.fft.ifft(a, length, axis, norm)
    return _irfft(np.fft.irfft, a, n, last, norm)


def _histogram(function: Any, a: Any, bins: Any = 10, range: Any = None, density: bool = False) -> Any:
    """With NumPy's edges, since their last digit decides where a value on an edge is counted."""
    extremes = np.array([a.min().item(), a.max().item()], a.dtype)
    edges = np.histogram_bin_edges(extremes, bins.get() if hasattr(bins, "get") else bins, range)
    if abs(float(edges[-1])) >= 2**53:  # CuPy includes the last edge by way of adding 1 to it
        return NotImplemented
    counts, _ = function(a.astype(np.float64, copy=False), edges.astype(np.float64), density=density)
    return counts, import_module("cupy").array(edges)


def _then(change: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda function, *args, **kwargs: change(function(*args, **kwargs))


CORRECTIONS: dict[str, Callable[..., Any]] = {
    "allclose": _then(bool),
    "array_equal": _then(bool),
    "count_nonzero": _then(lambda count: count if count.ndim else _count_type(count.item())),
    "diag": lambda function, v, k=0: v.diagonal(k) if v.ndim == 2 else function(v, k),
    "interp": lambda function, *arrays: function(*(a.astype(np.float64, copy=False) for a in arrays)),
    # CuPy's indices can be of C's `long long`, which is another scalar type than NumPy's.
    **dict.fromkeys(("argmax", "argmin", "nanargmax", "nanargmin"), _then(lambda found: found.view(np.intp))),
    "gradient": _then(lambda result: tuple(result) if isinstance(result, list) else result),
    "histogram": _histogram,
    "meshgrid": _then(tuple),
    **dict.fromkeys(("cov", "tensordot"), _then(lambda result: result if result.ndim else result.get())),
    **dict.fromkeys(
        ("round", "around"), lambda _, a, decimals=0: np.rint(a * 10.0**decimals) / 10.0**decimals
    ),
    "fft.irfft": _irfft,
    "fft.irfft2": lambda _, a, s=None, axes=(-2, -1), norm=None: _irfftn(_, a, s, axes, norm),
    "fft.irfftn": _irfftn,
    "linalg.inv": _solved,
    "linalg.solve": _solved,
    **{f"linalg.{name}": _in_double for name in ("det", "slogdet", "cholesky", "eigvalsh", "svd")},
}
