"""What the planner is told, and what it answers. A ticket is any hashable that stands for a task."""

from collections.abc import Hashable
from enum import Enum
from typing import Any, NamedTuple

from passport.cost import Profile, Work
from passport.cost.link_speeds import Measured
from passport.cost.network import Transfer
from passport.placement.values import Value

LaneId = tuple[str, int]  # a device's id, and a number


class LaneState(Enum):
    CLOSED = "holds nothing"
    OPENING = "asked for"
    BLOCKED = "asked for, but Ray has given the resources to others"
    READY = "reserved and running"


class DeviceUp(NamedTuple):
    """A device that is new, measured anew, or back from a pause."""

    profile: Profile
    lanes: int
    open_s: float  # to open a lane


class DeviceDown(NamedTuple):
    """It gets no more work. Tasks that fit nowhere else wait for it, unless it is gone for good."""

    device_id: str
    reason: str
    for_good: bool
    departed: bool = False  # nothing more will be said of it or its lanes, so its place may go to another


class LaneChanged(NamedTuple):
    """A lane that leaves READY drops its tasks: whoever tells of it submits them again."""

    lane: LaneId
    state: LaneState


class LaneCost(NamedTuple):
    """How long a lane would take to open."""

    lane: LaneId
    open_s: float


class Capacity(NamedTuple):
    """How much of a device may be used for now."""

    device_id: str
    lanes: int
    memory_bytes: float


class LinksMeasured(NamedTuple):
    """All link speeds that sweeps have measured, with Ray's ids for the nodes."""

    links: list[Measured]


class Transferred(NamedTuple):
    """Large values have reached a node. The sender is empty if it is not known."""

    transfer: Transfer


class OpenAll(NamedTuple):
    """Open every lane, needed or not."""


class CloseIdle(NamedTuple):
    """Give the idle cores back now, unless tasks are queued."""


class Submitted(NamedTuple):
    ticket: Hashable
    work: Work


class Foreseen(NamedTuple):
    """A task that waits for others. Its `work` may lack a size. It is Submitted once it is ready, unless it
    fails or is sent ahead."""

    task: Value
    work: Work


class Followed(NamedTuple):
    """A lane was sent tasks that read its own results. They were never queued."""

    run: "Run"


class Withdrawn(NamedTuple):
    """A task that is still queued is no longer wanted."""

    ticket: Hashable


class Timing(NamedTuple):
    work: Work
    seconds: float  # of computing, for each run
    runs: int = 1
    cold: bool = False
    output_bytes: float = 0


class Finished(NamedTuple):
    """A Run came back."""

    run: "Run"
    timings: tuple[Timing, ...] = ()


class Overran(NamedTuple):
    """A Run takes far longer than expected, so its lane has handed back the others that it held."""

    run: "Run"


class Run(NamedTuple):
    lane: LaneId
    tickets: list[Any]
    predicted_s: float  # for each task: computing and copies
    cores: int = 1
    memory_bytes: int = 0
    ahead: bool = False  # see Followed. Its tasks may be unlike, and `predicted_s` is their mean


class Open(NamedTuple):
    lane: LaneId


class Close(NamedTuple):
    lane: LaneId


class Reject(NamedTuple):
    tickets: list[Any]
    reason: str


Event = (
    DeviceUp | DeviceDown | LaneChanged | LaneCost | Capacity | OpenAll | CloseIdle
    | Submitted | Foreseen | Followed | Withdrawn | Finished | Overran | LinksMeasured | Transferred
)  # fmt: skip
Instruction = Run | Open | Close | Reject
