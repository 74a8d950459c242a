"""Sends a callable to a lane, in the state that it has at submission.

It goes in two pieces. The first is the globals of modules that a lane cannot import, such as `__main__`. The
lane keeps those from task to task, as it would an imported module's. The second is all the rest, which the
lane unpacks anew for each task.
"""

import functools
import hashlib
import operator
import secrets
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import ray

from passport.cluster.tasks.messages import Parcel, Program, Shipment
from passport.cluster.tasks.values import INLINE_BYTES, Packed, Packer, pack
from passport.cluster.tasks.watching import Watches, is_constant, is_unchanged, watch
from passport.model.lru import ByteLru

_STORED_BYTES, _REMEMBERED_BYTES = 2**26, 2**22
_ENTRY_BYTES = 2**12  # about what Python takes to remember anything


def digest_of(packed: Packed) -> bytes:
    digest = hashlib.sha256(packed.blob)
    for part in (*packed.parts, *packed.buffers):
        if type(part) is np.ndarray:
            digest.update(repr((part.shape, part.dtype, part.strides)).encode())
            digest.update(part.ravel("K").view(np.uint8).data if part.nbytes else b"")
        else:
            digest.update(part if type(part) is bytes else repr(part).encode())
    return digest.digest()[:16]


class _Module:
    """Stands for a module's globals in a callable's pickle."""

    def __init__(self, start: dict[str, Any], names: dict[str, Any]) -> None:
        self.names = names  # the caller's own globals
        self.start = start  # what every function of the module gets, such as `__name__`
        self.used: dict[str, Any] = {}

    def by_name(self, value: Any) -> Any:
        """A global must stay one object, as in `def f(x=MISSING): return x is MISSING`."""
        name = (
            None if is_constant(value) else next((k for k, v in list(self.names.items()) if v is value), None)
        )
        if name is None:
            return value
        self.used[name] = value
        return _Global(self, name)


class _Global:
    def __init__(self, module: _Module, name: str) -> None:
        self._arguments = module, name

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._arguments


class _BodyPacker(Packer):
    def __init__(self) -> None:
        super().__init__(own=True)
        self.modules: dict[int, _Module] = {}  # by the id of its globals
        self.codes: list[CodeType] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Module:
            return self.beside(list(self.modules.values()).index(value))
        for module in self.modules.values() if type(value) is object else ():  # it can only be a sentinel
            if (named := module.by_name(value)) is not value:
                return named.__reduce__()
        reduced = super().reducer_override(value)
        if not isinstance(value, FunctionType) or reduced is NotImplemented:
            return reduced
        make, (code, start, *rest), (attributes, slots), *last = reduced
        module = self.modules.setdefault(id(value.__globals__), _Module(start, value.__globals__))
        module.used |= slots["__globals__"]
        self.codes.append(code)
        slots = slots | {"__globals__": {}}
        if defaults := value.__defaults__:
            slots["__defaults__"] = tuple(map(module.by_name, defaults))
        if keywords := value.__kwdefaults__:
            slots["__kwdefaults__"] = {name: module.by_name(item) for name, item in keywords.items()}
        return make, (code, module, *rest), (attributes, slots), *last

    def pack_globals(self) -> Packed:
        packer = Packer(own=True)
        # So that the functions among them share their globals with the callable.
        packer.globals_ref = {id_: module.start for id_, module in self.modules.items()}
        return packer.pack(
            [(module.start, dict(sorted(module.used.items()))) for module in self.modules.values()]
        )


def _is_reusable(function: Any) -> bool:
    """Whether running it can change nothing but globals."""
    if type(function) is functools.partial:
        return is_constant((*function.args, *function.keywords.values())) and _is_reusable(function.func)
    return is_constant(function) or (
        isinstance(function, FunctionType)
        and not function.__closure__
        and is_constant((function.__defaults__, *(function.__kwdefaults__ or {}).values()))
    )


class _Known(NamedTuple):
    function: Any  # held, so that its id is not reused
    watches: Watches
    mutables: list[Any]
    digest: bytes  # of `mutables`
    program: Program


def _digest_of_all(mutables: list[Any]) -> bytes:
    return digest_of(pack(mutables, own=True)) if mutables else b""


class Shipper:
    """One for each Fleet, as what it stores belongs to one connection. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._known: ByteLru[_Known] = ByteLru(_REMEMBERED_BYTES)
        self._editions: ByteLru[tuple[bytes, bytes]] = ByteLru(_REMEMBERED_BYTES)
        self._in_use: weakref.WeakValueDictionary[bytes, Parcel] = weakref.WeakValueDictionary()
        self._recent: ByteLru[Parcel] = ByteLru(_STORED_BYTES)

    def ship(self, function: Callable[..., Any]) -> Program:
        with self._lock:
            # By identity: a callable need not be hashable, and equal ones need not do the same.
            known = self._known.get(id(function))
        if known and is_unchanged(known.watches) and _digest_of_all(known.mutables) == known.digest:
            return known.program
        (watches, mutables), packer = watch(function), _BodyPacker()
        body, module_globals = packer.pack(function), packer.pack_globals()
        (digest, held), size_bytes = (
            self.shipment(module_globals),
            body.size_bytes + module_globals.size_bytes,
        )
        edition = self._edition(tuple(packer.codes), digest)
        program = Program(self.shipment(body), (edition, held), _is_reusable(function), size_bytes)
        # Nothing is kept alive but small globals, which the caller's module holds anyway.
        keeps_objects = (mutables and not program.reusable) or body.refs or module_globals.refs
        if size_bytes < INLINE_BYTES and not keeps_objects:
            known = _Known(function, watches, mutables, _digest_of_all(mutables), program)
            with self._lock:
                self._known.put(id(function), known, size_bytes + _ENTRY_BYTES)
        return program

    def remembers(self, function: Callable[..., Any]) -> bool:
        """Whether the function's packed form is cached. Only small ones are."""
        return id(function) in self._known

    def shipment(self, packed: Packed, digest: bytes | None = None) -> Shipment:
        digest = digest or digest_of(packed)
        if packed.size_bytes < INLINE_BYTES:
            return digest, packed.frozen()
        with self._lock:
            if (parcel := self._in_use.get(digest)) is None:
                parcel = self._in_use[digest] = Parcel(ray.put(packed))
            return digest, self._recent.put(digest, parcel, packed.size_bytes)

    def _edition(self, codes: tuple[CodeType, ...], digest: bytes) -> bytes:
        """The key under which lanes keep these globals. It is new whenever they change.

        That includes a change back to earlier values, since tasks may have modified the lanes' old copy.
        """
        with self._lock:
            latest = self._editions.get(codes)
            if not latest or latest[0] != digest:
                latest = self._editions.put(codes, (digest, secrets.token_bytes(16)), _ENTRY_BYTES)
        return latest[1]

    def clear(self) -> None:
        with self._lock:
            self._known.clear()
            self._recent.clear()
