"""What a user asks of a bench. It is checked before a cluster is started for it."""

import inspect
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import ray

from passport.cluster.tasks.annotations import make_readable
from passport.cluster.tasks.ray_tasks import adopt, is_ray_function
from passport.cluster.tasks.sizing import identify
from passport.cluster.tasks.task import Task
from passport.model.bench_table import GROUPINGS
from passport.model.errors import UsageError, unknown
from passport.model.names import listed
from passport.model.prices import PriceList, load_prices

TOLERANCE = 1e-3
_TIMEOUT_S = 60.0


class Request(NamedTuple):
    task: Task
    args: list[Any]
    kwargs: dict[str, Any]
    kinds: tuple[str, ...]  # of device
    nodes: list[str]
    by: str
    prices: dict[str, float] | None
    timeout_s: float
    tolerance: float

    @classmethod
    def of(
        cls,
        fn: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        devices: Iterable[str] | str,
        nodes: Iterable[str] | str,
        by: str,
        prices: PriceList | None,
        timeout_s: float | None,
        tolerance: float,
    ) -> Self:
        task, kinds = _task_for(fn, [str(kind).lower() for kind in listed(devices)])
        timeout_s = (task if timeout_s is None else task.options(timeout=timeout_s)).timeout or _TIMEOUT_S
        if (by := str(by).replace("-", "_")) not in GROUPINGS:
            raise unknown("grouping", by, GROUPINGS)
        if not (isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < math.inf):
            raise UsageError(f"tolerance must be a number from 0, not {tolerance!r}")
        _check_call(task, args, kwargs)
        dollars = None if prices is None else load_prices(prices)
        values = [*map(_value, args)], {name: _value(each) for name, each in kwargs.items()}
        return cls(task, *values, kinds, listed(nodes), by, dollars, timeout_s, tolerance)


def _value(argument: Any) -> Any:
    """Futures and ObjectRefs arrive as their values, as in a Fleet."""
    if isinstance(argument, ray.ObjectRef):
        return ray.get(argument)
    return argument.result() if isinstance(argument, Future) else argument


def _task_for(fn: Any, kinds: list[str]) -> tuple[Task, tuple[str, ...]]:
    """Also the kinds of device to run it on."""
    task = (
        fn if isinstance(fn, Task) else adopt(fn) if is_ray_function(fn) else Task(fn, devices=kinds or "cpu")
    )
    if task.ray_options is not None:
        raise UsageError(f"a bench cannot give what this function asks of Ray: {', '.join(task.ray_options)}")
    able = task.settings().sizing.blank.devices
    for kind in set(kinds).difference(able):
        raise UsageError(f"this task has code for {' and '.join(able)}, but not for {kind!r}")
    return task, tuple(kinds or able)


def _check_call(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        make_readable(task.function)
        signature = inspect.signature(task.function, follow_wrapped=False)
    except (TypeError, ValueError):  # compiled code may have none
        return
    try:
        signature.bind(*[None] * bool(task.setup), *args, **kwargs)
    except TypeError as error:
        name = identify(task.function)[0]
        raise UsageError(f"{name} cannot be called with these arguments: {error}") from None
