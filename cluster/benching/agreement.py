"""Whether two results of a function are the same, but for rounding."""

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_ROUNDINGS = 10  # a coarse type may be off by so many units in its last place
_STRETCH = 2**20


def difference(first: Any, second: Any, tolerance: float) -> str | None:
    """The first way in which they differ. An array's `tolerance` is relative to its largest magnitude."""
    pending, seen = [(first, second)], {}
    while pending:
        a, b = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = pair  # held, so that their ids are not reused
        a, b = _plain(a), _plain(b)
        if _is_numeric(a) and _is_numeric(b):
            if found := _numeric_difference(np.asarray(a), np.asarray(b), tolerance):
                return found
        elif type(a) is not type(b):
            return f"{type(a).__name__} against {type(b).__name__}"
        elif isinstance(a, Mapping):
            if a.keys() != b.keys():
                return "other keys"
            pending += ((a[key], b[key]) for key in a)
        elif isinstance(a, list | tuple):
            if len(a) != len(b):
                return f"{len(a)} items against {len(b)}"
            pending += zip(reversed(a), reversed(b), strict=True)
        elif isinstance(a, str | bytes | bytearray | set | frozenset | numbers.Number | type):
            if a != b:
                return _against(a, b)
        elif callable(a) and hasattr(a, "__qualname__"):
            pending.append((a.__qualname__, b.__qualname__))
        else:
            pending.append((_contents(a), _contents(b)))
    return None


def _plain(value: Any) -> Any:
    """Other libraries' arrays and tables, whose inner layout may differ between equal ones."""
    if hasattr(type(value), "detach"):  # PyTorch, whose bfloat16 NumPy lacks
        value = value.detach()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        columns = [column.to_numpy() for _, column in value.items()] if value.ndim > 1 else value.to_numpy()
        return columns, *getattr(value, "axes", ())  # each column has a scale of its own
    if hasattr(type(value), "to_pydict"):
        return dict(zip(value.column_names, value.columns, strict=True))
    if type(value).__module__.startswith("pyarrow") and hasattr(value, "to_numpy"):
        return value.to_numpy(zero_copy_only=False)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getmaskarray(value), value.compressed()
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return value.tolist() if isinstance(value, np.ndarray) and not _is_numeric(value) else value


def _contents(value: Any) -> Any:
    """As pickle sees them."""
    reduced = value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return reduced
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | int | float | complex)
    return is_array and np.asarray(value).dtype.kind in "biufc"


def _numeric_difference(a: Any, b: Any, tolerance: float) -> str | None:
    if a.shape != b.shape:
        return f"shape {a.shape} against {b.shape}"
    if not (steps := [np.finfo(x.dtype).eps for x in (a, b) if x.dtype.kind in "fc"]):
        wrong = np.count_nonzero(a != b)
        found = f"{wrong} of {a.size} numbers" if a.ndim else _against(a.item(), b.item())
        return found if wrong else None
    gap = peak = 0.0
    wide = np.result_type(a, b, np.float64)
    flat = a.reshape(-1), b.reshape(-1)
    for start in range(0, a.size, _STRETCH):
        x, y = (each[start : start + _STRETCH].astype(wide) for each in flat)
        finite = np.isfinite(x) & np.isfinite(y)
        if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
            return "NaN or infinity in other places" if a.ndim else _against(a.item(), b.item())
        x, y = x[finite], y[finite]
        gap = max(gap, np.abs(x - y).max(initial=0))
        peak = max(peak, np.abs(x).max(initial=0), np.abs(y).max(initial=0))
    if gap <= max(tolerance, _ROUNDINGS * float(max(steps))) * peak:
        return None
    return f"up to {gap:.3g} in numbers of up to {peak:.3g}" if a.ndim else _against(a.item(), b.item())


def _against(a: Any, b: Any) -> str:
    return f"{reprlib.repr(a)} against {reprlib.repr(b)}"
