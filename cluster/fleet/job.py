"""One submitted call, as the graph keeps it for as long as it might have to run."""

import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from passport.cluster.tasks.messages import Call
from passport.cluster.tasks.task import Programs, Settings
from passport.cost import Work
from passport.placement.values import Value

_PREFIX, _COUNTER = secrets.token_bytes(8), itertools.count()


def new_key() -> bytes:
    """For a value in the object store."""
    return _PREFIX + next(_COUNTER).to_bytes(8)


@dataclass(eq=False, slots=True)
class Job:
    settings: Settings
    programs: Programs
    args: tuple[Any, ...]  # scalars, Packed values, and the graph's Values
    kwargs: dict[str, Any]
    indirect: bool  # some argument is not a scalar
    work: Work | None  # None until its inputs are known. Where they lie is added when it is queued
    guessed: bool = False  # `work` is a forecast, made before its inputs existed
    gpu_error: BaseException | None = None  # why it is tried elsewhere; raised if no other device fits
    waits_since: float | None = field(default_factory=time.perf_counter)  # None once it has run

    def arguments(self, convert: Callable[[Value], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        converted = {v: convert(v) for v in (*self.args, *self.kwargs.values()) if type(v) is Value}

        def each(value: Any) -> Any:
            return converted[value] if type(value) is Value else value

        return tuple(map(each, self.args)), {name: each(value) for name, value in self.kwargs.items()}

    def call(self, device_kind: str, flags: int, convert: Callable[[Value], Any]) -> Call:
        if not self.indirect:
            return self.programs[device_kind], self.args, self.kwargs, False, flags
        return self.programs[device_kind], *self.arguments(convert), True, flags
