"""What the graph is told, and what it answers."""

from typing import Any, NamedTuple

from passport.placement.values import Facts, Value


class Submitted(NamedTuple):
    task: Value


class Made(NamedTuple):
    """A task gave its value, or a foreign value was found. A small one has no facts and no node."""

    value: Value
    data: Any
    facts: Facts | None = None
    node_id: str | None = None
    inline_bytes: int = 0  # of a small one


class Failed(NamedTuple):
    """Also of a task that was cancelled."""

    task: Value
    error: BaseException


class Returned(NamedTuple):
    """An active task did not run, through no fault."""

    task: Value


class Faulted(NamedTuple):
    """An active task was lost with its lane or node."""

    task: Value
    cause: str


class Unreadable(NamedTuple):
    """A reader found that this reference to the value leads nowhere."""

    value: Value
    data: Any


class Copied(NamedTuple):
    """A value is now also on that node, and perhaps on a GPU there."""

    value: Value
    node_id: str
    gpu: str | None = None


class Released(NamedTuple):
    """The caller cannot ask for it any more."""

    value: Value


class Saved(NamedTuple):
    """The answer to Save. `copy` is None if it failed."""

    value: Value
    data: Any
    copy: Any


class NodeUp(NamedTuple):
    node_id: str


class NodeDraining(NamedTuple):
    node_id: str


class NodeLost(NamedTuple):
    node_id: str
    for_good: bool


class Ready(NamedTuple):
    """Run this task. Answer with Made, Failed, Returned or Faulted."""

    task: Value


class Find(NamedTuple):
    """Wait for this foreign value. Answer with Made."""

    value: Value


class Save(NamedTuple):
    """Copy this value to the home node. Answer with Saved."""

    value: Value
    data: Any


class Publish(NamedTuple):
    """Give the caller this value's data or error. It comes again whenever they change."""

    value: Value


Event = (
    Submitted | Made | Failed | Returned | Faulted | Unreadable | Copied | Released | Saved
    | NodeUp | NodeDraining | NodeLost
)  # fmt: skip
Instruction = Ready | Find | Save | Publish
