"""What it costs to keep the tasks and arguments that could make a value again."""

from passport.placement.values import Value

# A value is saved once the means to make it again weigh this many times more than itself.
_MOST_KEPT, _LEAST_SAVED_BYTES = 4, 2**20
_MOST_KEPT_WITH_ROOM = 64  # by then, saving it costs little beside the work that it stands for


def weigh(task: Value) -> None:
    """Set the bytes that must be kept to run this task again.

    An input's bytes are shared among its readers. That undercounts when the other readers keep nothing, so
    the heaviest path of inputs is counted too.
    """
    task.kept_bytes = task.path_bytes = task.job_bytes
    heaviest_bytes = 0.0
    for value in task.inputs:
        share = value.kept_bytes / max(value.facts.uses if value.facts else len(value.readers), 1)
        task.kept_bytes += share
        if value.job is None:
            task.path_bytes += share
        else:
            heaviest_bytes = max(heaviest_bytes, value.path_bytes)
    task.path_bytes += heaviest_bytes


def keeps_too_much(value: Value, size_bytes: float, spare_bytes: float) -> bool:
    """`size_bytes` is 0 if it is not known, as for a task that is sent before its inputs exist."""
    room_bytes = min(spare_bytes, _MOST_KEPT_WITH_ROOM * size_bytes) if size_bytes else spare_bytes
    most_bytes = max(_MOST_KEPT * size_bytes, _LEAST_SAVED_BYTES, room_bytes)
    return max(value.kept_bytes, value.path_bytes) > most_bytes
