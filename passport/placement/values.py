"""The records that the graph keeps. Whoever submits one hands it over, and never writes to it again."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from passport.cost import Source

_LARGE_BYTES = 100 * 1024  # as in Ray: a smaller value travels with its call


class State(Enum):
    FOREIGN = "made by others, and not yet looked for"
    WAITING = "its task lacks inputs"
    ACTIVE = "its task is queued or running, or it is being looked for"
    DONE = "it exists"
    DROPPED = "it was lost or freed, and can be made again"
    FAILED = "it has an error instead"


@dataclass(eq=False, slots=True)
class Facts:
    """What is known of a large value. Holding these does not keep the value alive."""

    key: bytes
    size_bytes: int = 0
    outline: Any = None
    nodes: frozenset[str] = frozenset()  # that have a copy
    gpus: frozenset[str] = frozenset()
    uses: int = 0
    on_card: bool = False  # it is on the GPU that made it, and not yet in the object store
    fetches: dict[str, int] = field(default_factory=dict)  # by node: how often it was asked to fetch it

    def source(self) -> Source:
        return Source(self.size_bytes, self.nodes, self.gpus, self.uses > 1, self.on_card)


@dataclass(eq=False, slots=True)
class Host:
    """A node, or a GPU's lane, that may take values down with it."""

    node_id: str
    values: dict["Value", None] = field(default_factory=dict)  # made there, and still of use to someone
    lost: bool = False
    draining: bool = False
    is_card: bool = False


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """A value, together with the task that makes it."""

    job: Any = None  # how to make it. None for a given value, and for one that will never be made again
    inputs: tuple["Value", ...] = ()  # the values that the job reads, each once
    name: str = ""
    retries: int = 0
    job_bytes: int = 0  # what keeping the job costs, its inputs aside
    state: State = State.WAITING
    data: Any = None  # while DONE: the value, or with `facts` a reference to it
    facts: Facts | None = None
    error: BaseException | None = None
    host: Host | None = None  # None: it is safe for as long as the caller lives
    held: bool = True  # the caller can still ask for it
    readers: dict["Value", None] = field(default_factory=dict)  # the open tasks that have it as an input
    missing: int = 0  # while WAITING: at least 1, and at most the number of its inputs that are not DONE
    faults: int = 0
    kept_bytes: float = 0  # what it costs to be able to have it again: its own size, or its job and inputs
    path_bytes: float = 0  # the same, but along the heaviest path of jobs, and not shared among readers
    charged_bytes: float = 0  # taken from the graph's spare bytes, until it leaves its host
    serial: int = 0  # in the order of submission
    may_stay: bool = False  # set when the task is sent: its result may be kept on the GPU only

    def sources(self) -> tuple[Source, ...]:
        """Its large inputs, and where they lie now."""
        facts = (value.facts for value in self.inputs)
        return tuple(f.source() for f in facts if f and f.size_bytes >= _LARGE_BYTES)
