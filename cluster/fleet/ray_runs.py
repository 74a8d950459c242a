"""Tasks that ask for what a lane cannot give, and that Ray therefore runs itself."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayTaskError

from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.graph_driver import GraphDriver
from passport.cluster.fleet.history import History
from passport.cluster.fleet.job import new_key
from passport.cluster.fleet.summary import UNKNOWN
from passport.cluster.fleet.threads import Post, Worker, when_ready
from passport.cluster.runtime.connect import require_connection
from passport.cluster.runtime.ray_internals import locations_of
from passport.cluster.runtime.reservations import NODE_ID
from passport.cluster.tasks.failures import with_trace
from passport.cluster.tasks.values import unpack
from passport.model.errors import TaskLostError, one_line
from passport.model.nodes import Node
from passport.placement import graph_messages as g
from passport.placement.graph import Graph
from passport.placement.values import Facts, State, Value

_RAN = "_passport_ran"  # the attribute in which a task's exception carries where and when it ran


class RayRuns:
    """Runs each as a plain Ray task. Its job holds the user's function as its first argument."""

    def __init__(
        self,
        driver: GraphDriver,
        history: History,
        post: Post,
        helper: Worker,
        options: dict[str, Any],
        shunned_nodes: Callable[[], list[str]],
        find_node: Callable[[str], Node | None],
    ) -> None:
        def run(function: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            start = time.perf_counter()

            def receipt() -> tuple[str, list[str], float, float]:
                seconds, gpus = time.perf_counter() - start, [str(token) for token in ray.get_gpu_ids()]
                return ray.get_runtime_context().get_node_id(), gpus, start, seconds

            try:
                value = function(*args, **kwargs)
            except Exception as error:  # Ray must see it, for `retry_exceptions`
                vars(error)[_RAN] = receipt()
                raise
            # Ray notes returns in order, so the value's node is known by the time the receipt arrives.
            return value, receipt()

        self._driver = driver
        self._history = history
        self._post = post
        self._helper = helper  # unpickling arguments runs users' code
        self._options = options
        self._shunned_nodes = shunned_nodes
        self._find_node = find_node
        self._runner: Any = ray.remote(run)
        self._running: dict[Value, Any] = {}

    def launch(self, task: Value) -> None:
        if not self._driver.start(task, None):
            return
        options = self._options | task.job.settings.ray_options | {"num_returns": 2}
        avoid = self._shunned_nodes()
        if avoid and options.get("scheduling_strategy") in (None, "DEFAULT", "SPREAD"):
            options["label_selector"] = {NODE_ID: f"!in({','.join(avoid)})"} | (
                options.get("label_selector") or {}
            )
        self._helper.add(self._submit, task, options, *task.job.arguments(lambda value: value.data))

    def stop(self, task: Value) -> None:
        if (receipt := self._running.pop(task, None)) is not None:
            self._helper.add(_cancel, receipt)

    def stop_all(self) -> None:
        for task in list(self._running):
            self.stop(task)

    def _submit(self, task: Value, options: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> None:
        try:
            require_connection()
            sent_at = time.perf_counter()
            refs = self._runner.options(**options).remote(
                *map(unpack, args), **{name: unpack(value) for name, value in kwargs.items()}
            )
        except Exception as error:
            self._post(self._driver.report, g.Failed(task, error))
        else:
            self._post(self._submitted, task, sent_at, *refs)

    def _submitted(self, task: Value, sent_at: float, value: Any, receipt: Any) -> None:
        self._running[task] = receipt
        when_ready(receipt, self._post, self._finished, task, sent_at, value)
        if task.state is not State.ACTIVE:
            self.stop(task)

    def _finished(self, task: Value, sent_at: float, value: Any, answer: Any) -> None:
        self._running.pop(task, None)
        if isinstance(getattr(answer, "cause", answer), ObjectLostError) and not all(
            map(Graph.is_readable, task.inputs)
        ):
            self._driver.retry(task)
        elif isinstance(answer, RayTaskError):
            if receipt := vars(answer.cause).pop(_RAN, None):
                self._record(task, sent_at, receipt, True)
            self._driver.report(g.Failed(task, with_trace(answer.cause, answer.traceback_str)))
        elif isinstance(answer, BaseException):
            self._driver.report(g.Failed(task, TaskLostError(one_line(answer))))
        else:
            self._record(task, sent_at, answer, False)
            node_id = answer[0]
            # Ray cannot make it again by itself if a lane made an input, so the graph must know its node.
            place = locations_of([value]).get(value, {})
            if self._find_node(node_id) and node_id in place.get("node_ids", ()):
                facts = Facts(new_key(), place["object_size"], None, frozenset([node_id]))
                self._driver.report(g.Made(task, value, facts, node_id))
            else:
                self._driver.report(g.Made(task, value, Facts(new_key())))

    def _record(self, task: Value, sent_at: float, receipt: Any, failed: bool) -> None:
        node_id, tokens, began, actual_s = receipt
        if (node := self._find_node(node_id)) and node.devices:
            device = node.devices[node.gpu_tokens.get(tokens[0], 0) if tokens else 0]
            place = Placement(node.name, device.device_id, device.device_kind, None, actual_s)
            self._driver.futures.place(task, place)
        else:  # Ray may choose a node that is not the Fleet's
            place = Placement(f"Ray node {node_id[:8]}", UNKNOWN, UNKNOWN, None, actual_s)
        self._history.ran_on_ray(task, place, sent_at, began, failed)


def _cancel(receipt: Any) -> None:
    if ray.is_initialized():
        ray.cancel(receipt, force=True)
