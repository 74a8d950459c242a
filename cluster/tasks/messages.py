"""What passes between a Fleet and its lanes. Calls and receipts are plain tuples, which pickle fastest."""

from typing import Any, NamedTuple

Shipment = tuple[bytes, Any]  # a key, and a Packed value or a Parcel


class Parcel:
    """A large Packed value in the object store. Unlike an ObjectRef, it can be referred to weakly."""

    def __init__(self, ref: Any) -> None:
        self.ref = ref


class Program(NamedTuple):
    """A task's code, for one kind of device."""

    body: Shipment  # the callable, less its modules' globals
    module_globals: Shipment
    reusable: bool  # running it cannot change it
    size_bytes: int
    setup: Shipment | None = None
    arrays: str = "cupy"
    like_numpy: bool = False  # on a GPU, this body must do as it does on a CPU


class Stored(NamedTuple):
    """An argument in the object store."""

    ref: Any
    key: bytes
    size_bytes: int
    keep: bool  # worth caching on a GPU


class Local(NamedTuple):
    """An argument that this lane made, or will have made by then."""

    key: bytes
    slot: Any  # the ref that it gets, should it be large and go to the object store
    last: bool  # no other task will read it


# A call: (program, args, kwargs, whether any argument is not a scalar, where a large result may go).
Call = tuple[Program, tuple[Any, ...], dict[str, Any], bool, int]
HAS_SLOT, MAY_STAY = 1, 2  # flags: into a return value of its own, and nowhere, if it is on the GPU
# A receipt: (outcome, payload, seconds computing, seconds with copies, the result's bytes, when it began).
Receipt = tuple[int, Any, float, float, int, float]
# When a lane got a batch, and when it answered. Like a receipt's time, these are its own `time.perf_counter`.
Stamps = tuple[float, float]

VALUE = 0  # payload: the result, or it Packed
IN_SLOT = 1  # payload: its outline. The result is a return value of its own
KEPT = 2  # payload: its outline. The result stays on the GPU until the Fleet asks for it
PARKED = 3  # payload: its outline and an ObjectRef that the lane owns. The result was large, and had no slot
RAISED = 4  # payload: a Failure
NOT_ON_GPU = 5  # likewise, from a body that a CPU may be able to run
OUT_OF_MEMORY = 6  # likewise, on a GPU
CROWDED_OUT = 7  # likewise, but other tasks' results took room, and have now left
BROKE_LANE = 8  # likewise, and the GPU's context is of no more use
INPUT_MISSING = 9  # payload: the input's key, and whether it is lost or only slow to come
NOT_STARTED = 10
SKIPPED: Receipt = (NOT_STARTED, None, 0.0, 0.0, 0, 0.0)


class Batch(NamedTuple):
    """A lane answers it with (its count of overruns, the receipts, the seconds that it waited for `remote`
    or None, its Stamps), and a value for each slot."""

    number: int
    calls: list[Call]
    threads: int
    overruns: int  # that the Fleet knows of. A lane skips a batch that was sent before its last one
    short: bool  # so other tasks may be queued behind any of its calls
    live_setups: tuple[bytes, ...]
    key: bytes  # its results' keys begin with it
    turn: int  # among the batches that this process was sent to run
    dropped: list[bytes]  # the keys of values that its GPU need not keep
    outlives: tuple[int, ...] = ()  # processes that must have left its GPU before it starts
    remote: frozenset[bytes] = frozenset()  # the keys of inputs that must come from other nodes
    remote_s: float = 0.0  # how long they are expected to take


def result_key(batch_key: bytes, index: int) -> bytes:
    return batch_key + index.to_bytes(2)


def split_key(key: bytes) -> tuple[bytes, int]:
    return key[:-2], int.from_bytes(key[-2:])


class Overrun(NamedTuple):
    """A call that was expected to be short is not. The lane will start nothing else that it was sent."""

    batch: int
    receipts: list[Receipt]  # of the calls before it
    overruns: int
    begun: tuple[int, ...]  # the latest batches: their answers may still be on the way
    stamps: Stamps
