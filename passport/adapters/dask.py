"""A Dask scheduler that hands the whole graph to a Fleet."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from string import digits
from typing import Any

import numpy as np

from passport.cluster.fleet.executor import Fleet
from passport.cluster.fleet.future import TaskFuture
from passport.cluster.fleet.task_group import TaskGroup
from passport.cluster.tasks.dask_nodes import run_node
from passport.cluster.tasks.task import Task
from passport.model.errors import UsageError
from passport.model.extras import require

require("dask", "2025.4", "dask")

import dask  # noqa: E402
from dask._task_spec import Alias, DataNode, TaskRef, convert_legacy_graph, cull  # noqa: E402
from dask.core import flatten  # noqa: E402
from dask.order import order  # noqa: E402
from dask.utils import key_split  # noqa: E402

_SHUFFLE = "dataframe.shuffle.method"
_MOST_KINDS = 64  # kinds of key that get estimates of their own. Each one adds to the planner's time
_ON_DISK = ("partd", "zpartd")  # the keys that begin a shuffle through one machine's disk


def scheduler(fleet: Fleet) -> Callable[..., Any]:
    """For `x.compute(scheduler=...)`, or `dask.config.set(scheduler=...)`."""
    if not isinstance(fleet, Fleet):
        raise UsageError(f"give scheduler=passport.adapters.dask.scheduler(fleet), not {fleet!r:.60}")
    # Dask picks a shuffle method before it calls a scheduler. Its default would lose rows on several nodes.
    if not dask.config.get(_SHUFFLE, None):
        dask.config.set({_SHUFFLE: "tasks"})
    return partial(_get, fleet)


def _get(fleet: Fleet, graph: Any, keys: Any, **options: Any) -> Any:
    wanted = list(flatten([keys]))
    nodes = convert_legacy_graph(dict(graph if isinstance(graph, Mapping) else graph.__dask_graph__()))
    group = fleet.task_group()
    try:
        results = _submit(group, cull(nodes, set(wanted)), wanted)
        futures = [result for result in results.values() if isinstance(result, TaskFuture)]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            if (error := future.exception()) is not None:
                raise error
        return _nested(keys, results)
    except BaseException:
        group.cancel()
        raise


def _submit(group: TaskGroup, nodes: dict[Any, Any], wanted: list[Hashable]) -> dict[Hashable, Any]:
    """A future or a DataNode for each wanted key. The others are dropped, so their values can be freed."""
    kinds = {key: key_split(key).rstrip(digits) for key in nodes}
    if any(kind in _ON_DISK for kind in kinds.values()):
        raise UsageError(
            "a shuffle on disk cannot span nodes: pass shuffle_method='tasks', or for a bag shuffle='tasks'"
        )
    readers = Counter([*wanted, *(key for node in nodes.values() for key in node.dependencies)])
    if missing := readers.keys() - nodes.keys():
        raise KeyError(f"{missing.pop()!r} is not a key of the graph")
    if any(_stores_in_memory(nodes[key], nodes) for key, kind in kinds.items() if "store" in kind):
        raise UsageError("a task cannot store into an array of this process: use compute(), or store to Zarr")
    tasks = {kind: _task(kind) for kind, _ in Counter(kinds.values()).most_common(_MOST_KINDS)}
    other = _task("other")
    made: dict[Hashable, Any] = {}
    shared: dict[int, Any] = {}  # by the id of a DataNode

    def argument(key: Hashable) -> Any:
        if type(source := made[key]) is not DataNode:
            return source
        if id(source) not in shared:
            shared[id(source)] = group.share(source.value)
        return shared[id(source)]

    for key, _ in sorted(order(nodes).items(), key=lambda item: item[1]):
        node, inputs = nodes[key], tuple(nodes[key].dependencies)
        if type(node) is Alias or type(node) is DataNode:
            made[key] = made[inputs[0]] if inputs else node
        else:
            made[key] = group.submit(tasks.get(kinds[key], other), (node, inputs, *map(argument, inputs)))
        for each in inputs:
            readers[each] -= 1
            if not readers[each]:
                shared.pop(id(made.pop(each)), None)
    return made


def _stores_in_memory(node: Any, scope: Mapping[Any, Any]) -> bool:
    """Whether it is, or has fused into it, a step of `dask.array.store` whose target is a NumPy array."""
    name = getattr(getattr(node, "func", None), "__name__", "")
    if name == "_execute_subgraph":
        fused, _, keys, *values = node.args
        given = {key: _resolved(value, scope) for key, value in zip(keys, values, strict=True)}
        return any(_stores_in_memory(each, given) for each in fused.values())
    return name == "load_store_chunk" and isinstance(_resolved(node.args[1], scope), np.ndarray)


def _resolved(argument: Any, scope: Mapping[Any, Any]) -> Any:
    if type(argument) is TaskRef or type(argument) is Alias:
        argument = scope.get(argument.target if isinstance(argument, Alias) else argument.key)
    return argument.value if type(argument) is DataNode else argument


def _task(kind: str) -> Task:
    task = Task(run_node)
    task.identity = f"dask:{kind}", ""
    return task


def _nested(keys: Any, results: dict[Hashable, Any]) -> Any:
    if isinstance(keys, list):
        return tuple(_nested(each, results) for each in keys)
    return results[keys].value if type(results[keys]) is DataNode else results[keys].result()
