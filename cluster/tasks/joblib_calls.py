"""In a lane: some calls of joblib's `Parallel`. They lie apart from the adapter, which imports the Fleet."""

from typing import Any, NamedTuple

import numpy as np

from passport.cluster.tasks.values import repack, writable

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


class Slot(NamedTuple):
    """Stands for a value that travels as an argument of its own, and so is stored only once."""

    place: int


class Calls:
    """Arrays within it arrive as writable copies."""

    def __init__(self, calls: list[Call], nested: tuple[Any, int | None], copied_bytes: float) -> None:
        self.calls, self.nested, self.copied_bytes = calls, nested, copied_bytes


def run_calls(calls: Calls, *shared: Any) -> list[Any]:
    import joblib

    values = [_as_in_joblib(value, calls.copied_bytes) for value in shared]

    def each(value: Any) -> Any:
        return values[value.place] if type(value) is Slot else value

    with joblib.parallel_config(backend=calls.nested[0], n_jobs=calls.nested[1]):
        return [
            each(function)(*map(each, args), **{name: each(value) for name, value in kwargs.items()})
            for function, args, kwargs in calls.calls
        ]


def _as_in_joblib(value: Any, copied_bytes: float) -> Any:
    """In joblib, only arrays above `max_nbytes` are read-only. So smaller ones are copied here."""

    def own(array: Any) -> Any:
        return writable(array) if array.nbytes <= copied_bytes or array.dtype.hasobject else array

    if type(value) is np.ndarray:
        return own(value)
    if isinstance(value, tuple | list | dict) and (packed := repack(value)):
        return packed.open(packed.converted(own, own))
    return value
