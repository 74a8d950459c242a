"""What the graph is told, and what it answers."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from passport.placement.values import Facts, Value


class Submitted(NamedTuple):
    task: Value


class Sent(NamedTuple):
    """These tasks are at a lane. One that was not ready reads results that this lane will make first."""

    tasks: Sequence[Value]


class Made(NamedTuple):
    """A task gave its value, or a foreign value was found. A small one has no facts and no node."""

    value: Value
    data: Any
    facts: Facts | None = None
    node_id: str | None = None
    inline_bytes: int = 0  # of a small one
    card: Hashable = None  # the GPU's lane, if the value lies only there


class Failed(NamedTuple):
    """A task ended with an error, or was cancelled."""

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


class Wanted(NamedTuple):
    """Someone needs it in the object store."""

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


class CardClosing(NamedTuple):
    """A GPU's lane is closing, so its values must move to the object store. None means every GPU."""

    card: Hashable


class CardLost(NamedTuple):
    card: Hashable


class LastChance(NamedTuple):
    """No task will run later. If any of these values is lost, it is to be made again now."""

    values: Sequence[Value]


class Ready(NamedTuple):
    """Run this task. Answer with Made, Failed, Returned or Faulted."""

    task: Value


class Find(NamedTuple):
    """Wait for this foreign value. Answer with Made."""

    value: Value


class Save(NamedTuple):
    """Copy this value from a card to its node, or from another node to the caller's. Answer with Saved."""

    value: Value
    data: Any


class Publish(NamedTuple):
    """Give the caller this value's data or error. It comes again whenever they change."""

    value: Value


class Free(NamedTuple):
    """These GPUs need not keep the value with this key."""

    key: bytes
    gpus: frozenset[str]


Event = (
    Submitted | Sent | Made | Failed | Returned | Faulted | Unreadable | Copied | Released | Wanted | Saved
    | NodeUp | NodeDraining | NodeLost | CardClosing | CardLost | LastChance
)  # fmt: skip
Instruction = Ready | Find | Save | Publish | Free
