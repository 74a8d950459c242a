"""Taking a call's arguments as they are at submission, as Ray does: the caller may change them afterwards."""

import weakref
from typing import Any

import numpy as np
import ray

from passport.cluster.fleet.job import new_key
from passport.cluster.runtime.connect import own_node
from passport.cluster.tasks.outlines import outline
from passport.cluster.tasks.values import INLINE_BYTES, is_scalar, pack
from passport.placement.values import Facts, State, Value

_COMPARED_BYTES = 2**20


class Arguments:
    def __init__(self) -> None:
        self._nodes = frozenset(filter(None, [own_node()]))
        self._stored: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()  # by array

    def capture(self, value: Any) -> Any:
        """The value itself if it is a scalar; else it Packed, or a Value for the graph."""
        if is_scalar(value):
            return value
        if isinstance(value, ray.ObjectRef):
            return Value(state=State.FOREIGN, data=value, held=False)
        if type(value) is np.ndarray and value.nbytes >= INLINE_BYTES and _is_flat(value):
            earlier = self._stored.get(id(value))
            if earlier and (ref := earlier.data) is not None and _is_unchanged(value, ref):
                return earlier
            stored = self._store(value, value, value.nbytes)
            if self._nodes:  # a client would have to download it to compare
                self._stored[id(value)] = stored
            return stored
        packed = pack(value, own=True)
        if packed.size_bytes < INLINE_BYTES:
            return packed.frozen()
        return self._store(value, packed.storable(value), packed.size_bytes)

    def _store(self, value: Any, storable: Any, size_bytes: int) -> Value:
        facts = Facts(new_key(), size_bytes, outline(value), self._nodes)
        return Value(state=State.DONE, data=ray.put(storable), facts=facts, held=False, kept_bytes=size_bytes)


def _is_unchanged(array: Any, earlier: Any) -> bool:
    """Comparing is quicker than storing again, takes no memory, and lets a GPU keep its copy."""
    old = ray.get(earlier)
    if (old.shape, old.dtype) != (array.shape, array.dtype):
        return False
    word = np.uint8 if array.nbytes % 8 else np.uint64
    a, b = (x.reshape(-1).view(word) for x in (array, old))
    step = _COMPARED_BYTES // a.itemsize
    return all(np.array_equal(a[i : i + step], b[i : i + step]) for i in range(0, a.size, step))


def _is_flat(array: Any) -> bool:
    return array.flags.c_contiguous and array.dtype.kind in "biufc"
