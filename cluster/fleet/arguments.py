"""Values that tasks take and make, as the caller's side knows them."""

import itertools
import secrets
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from passport.cluster.runtime.connect import is_client
from passport.cluster.tasks import messages as wire
from passport.cost import Source

if TYPE_CHECKING:
    from passport.cluster.fleet.job import Job

NOTHING: Any = object()
_PREFIX, _COUNTER = secrets.token_bytes(8), itertools.count()
_MOST_KNOWN = 20_000
_COMPARED_BYTES = 2**20


@dataclass(slots=True, eq=False)
class Facts:
    """What is known of a value in the object store. Holding these does not keep the value alive."""

    key: bytes = field(default_factory=lambda: _PREFIX + next(_COUNTER).to_bytes(8))
    size_bytes: int = 0
    stand_in: Any = NOTHING  # NOTHING until it is described
    origin: str | None = None  # the node that holds the copy which Ray will not evict
    nodes: frozenset[str] = frozenset()
    gpus: frozenset[str] = frozenset()
    uses: int = 0

    def source(self) -> Source:
        return Source(self.size_bytes, self.nodes, self.gpus, self.uses > 1)


class Datum:
    """One value, perhaps still to be made. Once it is ready, it has an error, an inline value, or a ref."""

    __slots__ = ("__weakref__", "error", "facts", "fetched", "inline", "maker", "ready", "ref", "waiters")

    def __init__(self, ref: Any = None, facts: Facts | None = None) -> None:
        self.ref = ref
        self.facts = facts
        self.ready = facts is not None and facts.stand_in is not NOTHING
        self.error: BaseException | None = None
        self.inline: Any = NOTHING
        self.fetched: Any = NOTHING  # the caller's copy
        self.maker: Job | None = None  # can make it again
        self.waiters: list[Any] = []  # called in the dispatcher's thread once it is ready

    def likeness(self) -> Any:
        """The value if it is small, else a stand-in."""
        value = self.facts.stand_in if self.facts else self.inline
        return value.open() if type(value) is wire.Packed else value

    def for_lane(self, eager: bool) -> Any:
        """`eager`: cache it on a GPU although no second use is in sight."""
        if self.facts is None:
            return self.inline
        return wire.Stored(self.ref, self.facts.key, self.facts.size_bytes, eager or self.facts.uses > 1)


class Arguments:
    """Takes arguments as they are at submission, as Ray does: the caller may change them afterwards."""

    def __init__(self) -> None:
        self._node = None if is_client() else ray.get_runtime_context().get_node_id()
        self._lock = threading.Lock()
        self._known: OrderedDict[bytes, Facts] = OrderedDict()  # by ObjectRef
        self._stored: weakref.WeakValueDictionary[int, Datum] = weakref.WeakValueDictionary()  # by array

    def capture(self, value: Any) -> Any:
        """The value itself if it is a scalar; else it Packed, or a Datum."""
        if wire.is_scalar(value):
            return value
        if isinstance(value, Future) and hasattr(value, "datum"):
            return value.datum
        if isinstance(value, ray.ObjectRef):
            return Datum(value, self._facts(value.binary()))
        is_array = type(value) is np.ndarray and value.nbytes >= wire.INLINE_BYTES
        if is_array and (earlier := self._stored.get(id(value))) and self._is_unchanged(value, earlier):
            return earlier
        packed, size_bytes = (None, value.nbytes) if is_array else wire.pack(value)
        if packed:
            return packed
        hollow = wire.pack(wire.stand_in(value))[0]
        nodes = frozenset(filter(None, [self._node]))
        datum = Datum(ray.put(value), Facts(size_bytes=size_bytes, stand_in=hollow, nodes=nodes))
        if is_array and self._node and _is_flat(value):
            self._stored[id(value)] = datum
        return datum

    def _facts(self, key: bytes) -> Facts:
        with self._lock:
            facts = self._known[key] = self._known.get(key) or Facts(key)
            self._known.move_to_end(key)
            if len(self._known) > _MOST_KNOWN:
                self._known.popitem(last=False)
        return facts

    @staticmethod
    def _is_unchanged(array: Any, earlier: Datum) -> bool:
        """Comparing is quicker than storing again, takes no memory, and lets a GPU keep its copy."""
        old = ray.get(earlier.ref)
        if (old.shape, old.dtype) != (array.shape, array.dtype) or not _is_flat(array):
            return False
        word = np.uint8 if array.nbytes % 8 else np.uint64
        a, b = (x.reshape(-1).view(word) for x in (array, old))
        step = _COMPARED_BYTES // a.itemsize
        return all(np.array_equal(a[i : i + step], b[i : i + step]) for i in range(0, a.size, step))


def _is_flat(array: Any) -> bool:
    return array.flags.c_contiguous and array.dtype.kind in "biufc"
