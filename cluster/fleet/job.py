"""One submitted call, from submission until nobody could need it made again."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from passport.cluster.fleet.arguments import Datum
from passport.cluster.fleet.future import TaskFuture
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.task import Programs, Task
from passport.cost import Work

_DEEPEST = 100  # results that may be made again, one from the other, to replace a lost one


class _Trace(NamedTuple):
    """An input that need not be kept, since it can be made again."""

    datum: "weakref.ref[Datum]"
    maker: "Job"


class Job:
    __slots__ = (
        "args", "depth", "faults", "future", "indirect", "kwargs", "output", "programs", "started", "task",
        "work",
    )  # fmt: skip

    def __init__(
        self,
        task: Task,
        programs: Programs,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        future: TaskFuture,
    ) -> None:
        self.task = task
        self.programs = programs
        self.args = args  # scalars, Packed values and Datums
        self.kwargs = kwargs
        self.future: TaskFuture | None = future  # None once it is settled
        self.output: Datum | None = future.datum  # None unless it is under way
        self.indirect = False  # some argument is not a scalar
        self.work: Work | None = None  # known once the inputs are
        self.started = False
        self.faults = 0
        self.depth = 0

    def inputs(self) -> Iterator[Datum]:
        if self.indirect:
            yield from (value for value in (*self.args, *self.kwargs.values()) if type(value) is Datum)

    def assess(self, args: tuple[Any, ...] | None = None, kwargs: dict[str, Any] | None = None) -> None:
        """Find its Work, from the caller's own arguments where they are at hand."""
        real = args is not None and kwargs is not None
        if args is None or kwargs is None:
            args, kwargs = self._converted(lambda v: v.likeness() if type(v) is Datum else v.open())
        sources = tuple(
            d.facts.source() for d in self.inputs() if d.facts and d.facts.size_bytes >= wire.INLINE_BYTES
        )
        self.work = self.task.work(args, kwargs, sources, real)

    def call(self, device_kind: str, slot: bytes | None, eager: bool) -> wire.Call:
        args, kwargs = self.args, self.kwargs
        if self.indirect:
            args, kwargs = self._converted(lambda v: v.for_lane(eager) if type(v) is Datum else v)
        return self.programs[device_kind], args, kwargs, self.indirect, slot

    def plain_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For a task that Ray runs itself."""
        return self._converted(
            lambda v: v.open() if type(v) is wire.Packed else v.ref if v.facts else v.likeness()
        )

    def retire(self) -> bool:
        """Let go of the inputs that can be made again. Returns whether it is worth keeping as a maker."""
        self.depth = 1 + max((datum.maker.depth for datum in self.inputs() if datum.maker), default=0)
        self.args, self.kwargs = self._converted(
            lambda v: _Trace(weakref.ref(v), v.maker) if type(v) is Datum and v.maker else v
        )
        return self.depth <= _DEEPEST

    def revive(self, output: Datum) -> None:
        def restore(value: Any) -> Any:
            if type(value) is not _Trace:
                return value
            datum = value.datum() or Datum()
            if datum.ref is None and not datum.ready:
                datum = value.maker.output or datum
                datum.maker = value.maker
            return datum

        self.args, self.kwargs = self._converted(restore)
        self.output = output

    def _converted(self, convert: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def each(value: Any) -> Any:
            return value if type(value) in wire.SCALARS else convert(value)

        return tuple(map(each, self.args)), {name: each(value) for name, value in self.kwargs.items()}
