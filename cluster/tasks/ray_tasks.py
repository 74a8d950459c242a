"""Functions that were declared with `@ray.remote`."""

import inspect
from typing import Any

from passport.cluster.runtime.ray_internals import body_of
from passport.cluster.tasks.task import DEFAULT_RETRIES, Task
from passport.model.errors import UsageError

_FOR_LANES = {"num_cpus", "num_gpus", "memory", "max_retries", "name", "num_returns"}


def is_ray_function(function: Any) -> bool:
    return type(function).__module__.startswith("ray.") and hasattr(function, "remote")


def adopt(function: Any) -> Task:
    """Turn a `@ray.remote` function into a Task that asks for the same resources."""
    try:
        body, given = body_of(function)
    except Exception as error:
        raise UsageError(f"{function!r} is not a function: actors and their methods stay with Ray") from error
    options = {name: value for name, value in given.items() if value is not None}
    if not inspect.isfunction(body):
        raise UsageError(f"{function!r} is not a function: actors and their methods stay with Ray")
    if options.get("num_returns", 1) != 1:
        raise UsageError(f"{body.__name__} has several return values, but a future has one: drop num_returns")
    cpus, gpus = options.get("num_cpus", 1), options.get("num_gpus", 0)
    if options.get("max_calls", 0) == bool(gpus):
        options.pop("max_calls", None)  # Ray's default
    # To Ray, `memory` means the host's memory. To a GPU lane it would mean the GPU's.
    fits_lane = (gpus, cpus, options.get("memory", 0)) == (1, 1, 0) if gpus else cpus >= 1 and not cpus % 1
    retries = options.get("max_retries", DEFAULT_RETRIES)
    retries = 2**31 if retries < 0 else retries
    if fits_lane and options.keys() <= _FOR_LANES:
        return Task(body, devices="gpu" if gpus else "cpu", arrays="numpy").options(
            num_cpus=cpus, memory=int(options.get("memory", 0)), retries=retries
        )
    # It asks for what a lane cannot give, such as a custom resource or an environment, so Ray runs it.
    task = Task(body).options(retries=retries)
    options.pop("max_calls", None)
    task.ray_options = options
    return task
