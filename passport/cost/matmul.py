"""Which tiled matrix kernel is quickest for a shape."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from passport.cost.estimator import Vector
from passport.model.errors import UsageError, unknown

if TYPE_CHECKING:
    import pyarrow as pa

_COLUMNS = ("kernel", "mr", "nr", "m", "k", "n", "seconds")
_CACHES = 4.0 ** np.arange(6, 11)  # trial cache sizes, in elements. Some lie near any core's real ones
_BASIC = 3  # padded multiply-adds, tiles and a constant
_ROWS_PER_TERM = 2  # with fewer timings, only the basic terms are fitted


def _terms(mr: Any, nr: Any, m: Any, k: Any, n: Any) -> Vector:
    """What a product's time is made of. No term can save time, so the fitted weights are non-negative."""
    down, across = np.ceil(m / mr), np.ceil(n / nr)
    tiles, whole = down * across, (m // mr) * (n // nr)
    steps = tiles * k
    basic = [steps * mr * nr, tiles, np.ones_like(tiles)]
    edges = [tiles - whole, m * n - whole * mr * nr, m * n]  # a cut tile goes through a scratch one
    panels = [down, across, down * k, across * k]  # each is packed, and fetched a first time
    # The share of a working set that a cache cannot hold: one tile's panels, all of A, all of B.
    held = k * (mr + nr), down * mr * k, across * nr * k
    misses = [steps * np.maximum(1 - cache / np.maximum(size, 1), 0) for size in held for cache in _CACHES]
    return np.stack([*basic, *edges, *panels, *misses], axis=-1)


def _restreamed(mr: Any, nr: Any, m: Any, k: Any, n: Any) -> Any:
    """Elements of packed A that are read again, for each panel of B but the first."""
    return np.ceil(m / mr) * mr * k * np.maximum(np.ceil(n / nr) - 1, 0)


class Fit(NamedTuple):
    mr: int
    nr: int
    weights: Vector  # seconds for one of each term


@dataclass(frozen=True)
class MatmulModel:
    kernels: dict[str, Fit]
    default_kernel: str | None
    restream_s: float = 0.0  # for each element of A that is streamed again; 0 without cold runs

    @classmethod
    def fit(
        cls, table: "pa.Table", default_kernel: str | None = None, cold: "pa.Table | None" = None
    ) -> Self:
        """Both tables have the columns kernel, mr, nr, m, k, n and seconds.

        Without a `default_kernel`, it is the matrix kernel that is quickest over all the shapes given.
        """
        names, numbers = _read(table)
        kernels = {name: _fit(name, numbers[:, names == name]) for name in sorted(set(names))}
        model = cls(kernels, default_kernel)
        if default_kernel is None and kernels:
            rivals = [name for name, fit in kernels.items() if fit.nr != 1] or list(kernels)
            default_kernel = min(rivals, key=lambda name: np.log(model._seconds(name, *numbers[2:5])).mean())
        return cls(kernels, default_kernel, 0.0 if cold is None else model._calibrate(*_read(cold)))

    def predict(self, kernel: str, m: int, k: int, n: int) -> float:
        """Seconds."""
        if kernel not in self.kernels:
            raise unknown("kernel", kernel, self.kernels)
        if not all(d is not None and 0 <= d < np.inf for d in (m, k, n)):
            raise UsageError(f"m, k and n must be numbers from 0, not {(m, k, n)}")
        return float(self._seconds(kernel, float(m), float(k), float(n)))

    def preferred(
        self,
        m: int | None,
        k: int | None,
        n: int | None,
        suitable: Collection[str] | Callable[[str], bool] | None = None,
    ) -> str | None:
        """The quickest of the `suitable` kernels; the default if a dimension is None, or none is fitted."""
        if m is None or k is None or n is None:
            return self.default_kernel
        if not callable(suitable):
            chosen = (
                self.kernels if suitable is None else [suitable] if isinstance(suitable, str) else suitable
            )
            suitable = set(chosen).__contains__
        rivals = [name for name, fit in self.kernels.items() if (fit.nr != 1 or n == 1) and suitable(name)]
        return min(rivals, key=lambda name: self.predict(name, m, k, n), default=self.default_kernel)

    def _seconds(self, kernel: str, *shape: Any) -> Any:
        mr, nr, weights = self.kernels[kernel]
        return _terms(mr, nr, *shape) @ weights + self.restream_s * _restreamed(mr, nr, *shape)

    def _calibrate(self, names: Any, numbers: Vector) -> float:
        """Least squares on the relative excess of cold runs over the warm fit."""
        product = square = 0.0
        for name in sorted(self.kernels.keys() & set(names)):
            *given, seconds = numbers[:, names == name]
            volume, excess = _restreamed(*given) / seconds, 1 - self._seconds(name, *given[2:]) / seconds
            product, square = product + volume @ excess, square + volume @ volume
        return max(float(product / square), 0.0) if square else 0.0


def _read(table: "pa.Table") -> tuple[Any, Vector]:
    if lacking := [name for name in _COLUMNS if name not in table.column_names]:
        raise UsageError(f"the timings lack these columns: {', '.join(lacking)}")
    numbers = np.array([table[name].to_numpy() for name in _COLUMNS[1:]], float)
    for name, values in zip(_COLUMNS[1:], numbers, strict=True):
        if (bad := np.flatnonzero(~(np.isfinite(values) & (values > 0)))).size:
            raise UsageError(
                f"{name} must be above 0, but is {values[bad[0]]} in row {bad[0]} of the timings"
            )
    return np.array(table["kernel"].to_pylist(), object), numbers


def _fit(name: str, numbers: Vector) -> Fit:
    from scipy.optimize import nnls

    mr, nr, *shape, seconds = numbers
    if np.ptp(mr) or np.ptp(nr):
        raise UsageError(f"kernel {name!r} comes with more than one tile")
    # On relative error, or the largest shapes alone would decide.
    terms = _terms(mr, nr, *shape) / seconds[:, None]
    if len(seconds) < _ROWS_PER_TERM * terms.shape[1]:
        terms[:, _BASIC if len(seconds) >= _BASIC else 1 :] = 0
    scale = np.maximum(terms.max(axis=0), 1e-300)
    return Fit(int(mr[0]), int(nr[0]), nnls(terms / scale, np.ones(len(seconds)), maxiter=10_000)[0] / scale)
