"""What a task will be like before its inputs exist, going by the results that alike tasks gave."""

from typing import Any, NamedTuple

from passport.cluster.tasks.shapes import Largest, largest_of
from passport.cluster.tasks.values import Packed
from passport.cost import Work
from passport.model.errors import UsageError
from passport.placement.values import State, Value

_MOST_REMEMBERED = 10_000


class Result(NamedTuple):
    largest: Largest | None
    size_bytes: int


class Forecasts:
    def __init__(self) -> None:
        self._results: dict[Work, Result] = {}
        # What a user's size function gave for arguments of such shapes. None if it depends on more than that.
        self._sized: dict[tuple[Any, ...], Work | None] = {}

    def note_result(self, work: Work, like: Any, size_bytes: int) -> None:
        """`like` is a small result, or the outline of a large one."""
        if len(self._results) > _MOST_REMEMBERED:
            self._results.clear()
        self._results[work] = Result(_largest(like), size_bytes)

    def note_size(self, task: Value, work: Work) -> None:
        if len(self._sized) > _MOST_REMEMBERED:
            self._sized.clear()
        if (arrays := self._arrays(task)) is not None:
            key = task.job.settings.sizing.blank, *arrays
            self._sized[key] = work if self._sized.get(key, work) == work else None

    def result(self, value: Value) -> Result | None:
        if value.state is not State.DONE:
            return self._results.get(value.job.work) if value.job else None
        if value.facts:
            return Result(_largest(value.facts.outline), value.facts.size_bytes)
        return Result(_largest(value.data), 0)

    def work(self, task: Value) -> Work | None:
        """The task's work once its inputs exist. None if their shapes cannot be foreseen."""
        sizing = task.job.settings.sizing
        if (arrays := self._arrays(task)) is None:
            return None
        if callable(sizing.size):
            return self._sized.get((sizing.blank, *arrays))
        try:
            return sizing.work(sizing.size, largest_of(arrays))
        except UsageError:  # raised again when the task is ready
            return None

    def _arrays(self, task: Value) -> list[Largest | None] | None:
        arrays = []
        for argument in (*task.job.args, *task.job.kwargs.values()):
            if type(argument) is not Value:
                arrays.append(_largest(argument))
            elif argument.facts:  # also of one that has been freed
                arrays.append(_largest(argument.facts.outline))
            elif result := self.result(argument):
                arrays.append(result.largest)
            else:
                return None
        return arrays


def _largest(like: Any) -> Largest | None:
    return like.largest if type(like) is Packed else None
