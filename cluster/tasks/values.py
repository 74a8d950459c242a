"""Values on their way between processes.

Arrays and ObjectRefs travel beside the pickle. So the reader chooses what becomes of each array, whatever its
size, and Ray keeps count of the refs: one that is hidden in a pickle stays pinned until the program ends.
"""

import enum
import inspect
import io
import operator
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, ForwardRef, NamedTuple, TypeAliasType

import numpy as np
import ray
from ray import cloudpickle
from ray.actor import ActorHandle

from passport.cluster.tasks.annotations import make_readable
from passport.cluster.tasks.shapes import Largest, largest_array

INLINE_BYTES = 100 * 1024  # as in Ray: anything larger goes through the object store
SCALARS = frozenset({int, float, complex, bool, type(None), str, bytes})
Convert = Callable[[Any], Any]
ClassState = tuple[type, Callable[[type, Any], Any], Any]  # a class, how to fill it, and with what

_COPY = "is_copy_of_file"

_opening: ContextVar[tuple[Sequence[Any], list[ClassState]]] = ContextVar("opening")
_own_classes: "weakref.WeakSet[type]" = weakref.WeakSet()
_latest_fill: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()  # the state's id


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in SCALARS and (kind not in (str, bytes) or len(value) < INLINE_BYTES)


def read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def writable(array: Any) -> Any:
    """The array itself if it is writable, else a copy. Only for an array that nothing else holds."""
    return array if array.flags.writeable else array.copy("K")


def copied(array: Any) -> Any:
    return array.copy("K")


def writes_to_file(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode in ("r+", "w+"):
            return True
        array = array.base
    return False


def _copy_of_file(array: Any) -> Any:
    """A write to a memmap's copy would never reach the file, so it must fail."""
    view = read_only(array.view(np.memmap))
    setattr(view, _COPY, True)
    return view


class Packed(NamedTuple):
    blob: bytes
    parts: tuple[Any, ...] = ()  # arrays, or their pickles once it is frozen; ObjectRefs; actors' handles
    hidden: frozenset[int] = frozenset()  # the arrays that lie in other objects than tuples, lists and dicts
    buffers: tuple[Any, ...] = ()  # large ones of other libraries, such as Arrow
    size_bytes: int = 0
    largest: Largest | None = None
    # True if Ray's own pickler would alter the value: it has unimportable classes, or a copy of a memmap.
    needs_seal: bool = False

    def frozen(self) -> "Packed":
        """A copy that later writes to the value's arrays do not affect."""
        if not self.parts and not self.buffers:
            return self
        return self.with_own(pickle.dumps(p, 5) if type(p) is np.ndarray else p for p in self.parts)

    def with_own(self, parts: Iterable[Any]) -> "Packed":
        """A copy that has those parts, and read-only copies of the buffers."""
        return self._replace(parts=tuple(parts), buffers=tuple(read_only(b.copy()) for b in self.buffers))

    @property
    def refs(self) -> list[Any]:
        return [part for part in self.parts if isinstance(part, ray.ObjectRef)]

    def converted(self, plain: Convert = writable, hidden: Convert = writable) -> list[Any]:
        parts = [pickle.loads(part) if type(part) is bytes else part for part in self.parts]
        return [
            (hidden if index in self.hidden else plain)(part) if type(part) is np.ndarray else part
            for index, part in enumerate(parts)
        ]

    def open(self, parts: Sequence[Any] | None = None, classes: list[ClassState] | None = None) -> Any:
        """A new copy, by default with writable arrays. `classes` collects those that it defines."""
        if parts is None and not self.parts and not self.needs_seal:
            return pickle.loads(self.blob, buffers=self.buffers)
        token = _opening.set(
            (self.converted() if parts is None else parts, [] if classes is None else classes)
        )
        try:
            return pickle.loads(self.blob, buffers=self.buffers)
        finally:
            _opening.reset(token)

    def storable(self, value: Any) -> Any:
        """What to put in the object store for the value that this was packed from."""
        return _Sealed(self) if self.needs_seal else whole(value)


def whole(value: Any) -> Any:
    """Make Ray pickle the value. Its other encoding turns a bytearray into bytes, and copies shared parts."""
    return (
        _Whole(value) if type(value) in (list, dict, bytearray) or isinstance(value, ray.ObjectRef) else value
    )


class _Whole:
    """Unpickles as the value, also where this package is not installed."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._value,), 0)


class _Sealed:
    """Unpickles as the value. Under Ray's own pickling, that would reset the reader's classes."""

    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return _unseal, (self._packed,)


def _unseal(packed: Packed) -> Any:
    return packed.open(packed.converted(read_only, read_only))


class Packer(cloudpickle.CloudPickler):
    """Packs a single value. Make a new one for the next."""

    def __init__(
        self, *, own: bool = False, to_host: Convert | None = None, staying: Mapping[int, Any] | None = None
    ) -> None:
        """`own`: the value is the caller's. `to_host` gives the host's copy of a GPU's array, else None.

        `staying` has the parts that stand for arrays which stay on the GPU, by those arrays' ids.
        """
        self._file, self._own, self._to_host, self._staying = io.BytesIO(), own, to_host, staying
        self.parts: list[Any] = []
        self._buffers: list[Any] = []
        self._originals: dict[int, int] = {}  # an array's id -> its place among the parts
        self._has_objects = self._needs_seal = False
        self.moved: set[int] = set()  # the ids of the parts that `to_host` made
        # A method as the callback would make a cycle, which keeps the value's arrays alive.
        super().__init__(self._file, 5, lambda buffer, kept=self._buffers: _is_small(buffer, kept))

    def pack(self, value: Any) -> Packed:
        """The result refers to the value's own arrays. They are not copied."""
        self.dump(value)
        blob, hidden = self._file.getvalue(), frozenset[int]()
        if self._has_objects and self._originals:
            hidden = frozenset(
                self._originals[id_] for id_ in self._originals.keys() - plainly_within(value).keys()
            )
        arrays = (part for part in (*self.parts, *self._buffers) if type(part) is np.ndarray)
        size_bytes = len(blob) + sum(array.nbytes for array in arrays)
        beside = tuple(self.parts), hidden, tuple(self._buffers)
        return Packed(blob, *beside, size_bytes, largest_array((value,)), self._needs_seal)

    def beside(self, part: Any) -> tuple[Any, ...]:
        self.parts.append(part)
        return _part, (len(self.parts) - 1,)

    def _is_of_file(self, array: Any) -> bool:
        """Whether the array's data belongs to a writable memmap.

        A plain view that lies in no other object does not count: it arrives read-only anyway.
        """
        if type(array) is np.ndarray and not self._has_objects:
            return False
        return (self._own and writes_to_file(array)) or hasattr(array, _COPY)

    def reducer_override(self, value: Any) -> Any:
        if value is _part:
            return NotImplemented
        if isinstance(value, np.ndarray) and self._is_of_file(value):
            self._needs_seal = True
            return _copy_of_file, (np.array(value) if self._own else np.asarray(value),)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self._originals[id(value)] = len(self.parts)
            return self.beside(value)
        if isinstance(value, ray.ObjectRef | ActorHandle):
            return self.beside(value)
        if self._staying and id(value) in self._staying:
            return self.beside(self._staying[id(value)])
        if self._to_host and (moved := self._to_host(value)) is not None:
            self.moved.add(id(moved))
            return self.beside(moved) if type(moved) is np.ndarray else (_same, (moved,))
        if type(value) is ForwardRef:  # an annotation, which holds all its module's globals
            return ForwardRef, (value.__forward_arg__,)
        if type(value) is TypeAliasType and value.__module__ == "__main__":  # it would be pickled by name
            return partial(TypeAliasType, type_params=value.__type_params__), (
                value.__name__,
                value.__value__,
            )
        self._has_objects = True
        make_readable(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            self._needs_seal = True
            if self._own:
                _own_classes.add(value)
            make, arguments, state, _, _, fill = reduced
            return make, arguments, (fill, state), None, None, _fill_class
        return reduced


def pack(value: Any, *, own: bool = False) -> Packed:
    return Packer(own=own).pack(value)


def unpack(value: Any) -> Any:
    return value.open() if type(value) is Packed else value


def repack(value: Any) -> Packed | None:
    """Pack a value just read from the object store. None if it has no array, and so shares no memory."""
    packed = None if type(value) in SCALARS else pack(value)
    return packed if packed and any(type(part) is np.ndarray for part in packed.parts) else None


def restore_classes(classes: Sequence[ClassState]) -> None:
    """A process has one copy of each class, which any later pickle of that class overwrites."""
    for kind, fill, state in classes:
        if _latest_fill.get(kind) != id(state):
            _drop_additions(kind, state[0])
            fill(kind, state)
            _latest_fill[kind] = id(state)


def _drop_additions(kind: type, attributes: dict[str, Any]) -> None:
    """Filling a class only sets attributes. Names with an underscore may be Python's own."""
    for name, value in [] if issubclass(kind, enum.Enum) else list(vars(kind).items()):
        if name not in attributes and not name.startswith("_") and not inspect.ismemberdescriptor(value):
            delattr(kind, name)


def _fill_class(kind: type, filling: tuple[Any, Any]) -> None:
    # A result must not set the caller's class back to what it was at submission.
    if kind not in _own_classes:
        _latest_fill.pop(kind, None)
        restore_classes([(kind, *filling)])
        _opening.get()[1].append((kind, *filling))


def _part(index: int) -> Any:
    return _opening.get()[0][index]


def _same(value: Any) -> Any:
    return value


def _is_small(buffer: pickle.PickleBuffer, kept: list[Any]) -> bool:
    raw = buffer.raw()
    if raw.nbytes >= INLINE_BYTES:
        kept.append(np.frombuffer(raw, np.uint8))
    return raw.nbytes < INLINE_BYTES


def plainly_within(value: Any) -> dict[int, Any]:
    """All that can be reached through tuples, lists and dicts alone, by id."""
    seen, pending = {}, [value]
    while pending:
        item = pending.pop()
        if type(item) not in SCALARS and id(item) not in seen:
            seen[id(item)] = item
            if type(item) is dict:
                pending += item.values()
            elif type(item) is list or isinstance(item, tuple):
                pending += item
    return seen
