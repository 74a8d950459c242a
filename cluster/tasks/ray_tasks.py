"""Functions that were declared with `@ray.remote`."""

import inspect
import time
from typing import Any

import ray
from ray import cloudpickle

from passport.cluster.runtime.remote import NODE_ID
from passport.cluster.tasks.task import DEFAULT_RETRIES, Programs, Task
from passport.model.errors import UsageError

_FOR_LANES = {"num_cpus", "num_gpus", "memory", "max_retries", "name", "num_returns"}


class RayTask(Task):
    """It asks for what a lane cannot give, such as a custom resource or an environment, so Ray runs it."""

    ray_options: dict[str, Any]

    def launch(
        self, programs: Programs, args: tuple[Any, ...], kwargs: dict[str, Any], avoid: list[str]
    ) -> list[Any]:
        """Refs to where and how long it ran, and to its result."""

        def run(function: bytes, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            start = time.perf_counter()
            value = cloudpickle.loads(function)(*args, **kwargs)
            gpus = [str(token) for token in ray.get_gpu_ids()]
            return (ray.get_runtime_context().get_node_id(), gpus, time.perf_counter() - start), value

        options: dict[str, Any] = {**self.ray_options, "num_returns": 2}
        if avoid and options.get("scheduling_strategy") in (None, "DEFAULT", "SPREAD"):
            options["label_selector"] = {NODE_ID: f"!in({','.join(avoid)})"} | (
                options.get("label_selector") or {}
            )
        if not hasattr(self, "_runner"):
            self._runner = ray.remote(run)
        return self._runner.options(**options).remote(programs["cpu"][0][1], *args, **kwargs)


def is_ray_function(function: Any) -> bool:
    return hasattr(function, "remote") and not isinstance(function, type)


def adopt(function: Any) -> Task:
    """A task with the same needs."""
    try:
        node = function.bind()
        body, options = node._body, {k: v for k, v in node.get_options().items() if v is not None}
    except Exception as error:
        raise UsageError(f"{function!r} is not a function: actors and their methods stay with Ray") from error
    if not inspect.isfunction(body):
        raise UsageError(f"{function!r} is not a function: actors and their methods stay with Ray")
    if options.get("num_returns", 1) != 1:
        raise UsageError(f"{body.__name__} has several return values, but a future has one: drop num_returns")
    cpus, gpus = options.get("num_cpus", 1), options.get("num_gpus", 0)
    if options.get("max_calls", 0) == bool(gpus):
        options.pop("max_calls", None)  # Ray's default
    # By memory Ray means the host's, and a GPU lane the card's.
    fits_lane = (gpus, cpus, options.get("memory", 0)) == (1, 1, 0) if gpus else cpus >= 1 and not cpus % 1
    if fits_lane and options.keys() <= _FOR_LANES:
        retries = options.get("max_retries", DEFAULT_RETRIES)
        return Task(body, devices="gpu" if gpus else "cpu", arrays="numpy").options(
            num_cpus=cpus, memory=int(options.get("memory", 0)), retries=2**31 if retries < 0 else retries
        )
    task = RayTask(body)
    options.pop("max_calls", None)
    task.ray_options = options
    return task
