"""The code and the setup states that a lane keeps between tasks."""

import contextlib
import mmap
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import ray

from passport.cluster.tasks.messages import Parcel, Program, Shipment
from passport.cluster.tasks.values import ClassState, Packed, restore_classes
from passport.model.lru import ByteLru

_KEPT_BYTES = 2**27  # for each of: callables, globals, and the states of tasks that the caller has dropped
_ENTRY_BYTES = 2**19  # charged to each, since tasks may add to it unseen
_MAPPED_BYTES = 2**22  # copying a larger array for each task costs more than mapping it


@contextlib.contextmanager
def advice_on_modules() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error} {module_advice(error)}", name=error.name) from error


def module_advice(error: ModuleNotFoundError) -> str:
    name = str(error.name or "MODULE").partition(".")[0]
    return (
        f"on this node. Send your own code along with Fleet(runtime_env={{'py_modules': [{name}]}}) or "
        "{'working_dir': '.'}, or have a package installed with {'pip': [...]}"
    )


def _received(shipment: Shipment) -> Packed:
    held: Any = shipment[1]
    return ray.get(held.ref) if type(held) is Parcel else held


def _copier(array: Any) -> Callable[[], Any]:
    """Makes private copies. Those of a large array share its pages until they are written to."""
    if array.nbytes < _MAPPED_BYTES:
        return lambda: array.copy("K")
    shape, dtype, order = array.shape, array.dtype, "F" if array.flags.f_contiguous else "C"
    file = tempfile.TemporaryFile()  # noqa: SIM115, closed when the copier is dropped
    file.write(array.ravel(order).view(np.uint8))
    file.flush()
    return lambda: np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype).reshape(
        shape,
        order=order,  # type: ignore[call-overload]
    )


class _Globals(NamedTuple):
    modules: list[dict[str, Any]]
    classes: list[ClassState]
    reusable: dict[bytes, Any]  # the last callable on these globals that running cannot change


class _Body(NamedTuple):
    packed: Packed
    parts: list[Any]  # a copier for each array, and a number for each module's globals


class Programs:
    def __init__(self, device: str, used_bytes: Callable[[], int] | None = None) -> None:
        """`used_bytes` tells how much of the device's memory is taken, if that is not the host's."""
        self._device = device
        self._used_bytes = lambda: psutil.Process().memory_info().rss + (used_bytes() if used_bytes else 0)
        self._globals: ByteLru[_Globals] = ByteLru(_KEPT_BYTES)
        self._bodies: ByteLru[_Body] = ByteLru(_KEPT_BYTES)
        self._states: dict[bytes, tuple[Any, int]] = {}  # what each setup returned, and the memory it took

    def function(self, program: Program) -> Any:
        """The program's callable, in the state that it had when it was submitted."""
        key = program.body[0]
        found = self._globals.get(program.module_globals[0]) or self._load_globals(program.module_globals)
        if found.classes:
            restore_classes(found.classes)
        if (function := found.reusable.get(key)) is not None:
            return function
        body = self._bodies.get(key) or self._load_body(program.body)
        parts = [found.modules[p] if type(p) is int else p() if callable(p) else p for p in body.parts]
        try:
            function = body.packed.open(parts)
        except ModuleNotFoundError:
            with advice_on_modules():
                raise
        if program.reusable:
            found.reusable.clear()
            found.reusable[key] = function
        return function

    def _load_globals(self, shipment: Shipment) -> _Globals:
        packed, classes = _received(shipment), list[ClassState]()
        with advice_on_modules():
            modules = packed.open(None, classes)
        for start, used in modules:
            start.update(used)
        found = _Globals([start for start, _ in modules], classes, {})
        return self._globals.put(shipment[0], found, packed.size_bytes + _ENTRY_BYTES)

    def _load_body(self, shipment: Shipment) -> _Body:
        packed = _received(shipment)
        body = _Body(packed._replace(parts=()), packed.converted(_copier, _copier))
        return self._bodies.put(shipment[0], body, packed.size_bytes + _ENTRY_BYTES)

    def state(self, setup: Shipment, live: Collection[bytes], before_setup: Callable[[], None]) -> Any:
        """`live` are the setups of the tasks that the caller still has."""
        entry = self._states.pop(setup[0], None)
        if entry is None:
            self._drop_states(live)
            with advice_on_modules():
                prepare = _received(setup).open()
            before_setup()
            before_bytes = self._used_bytes()
            entry = prepare(self._device), max(self._used_bytes() - before_bytes, 0) + _ENTRY_BYTES
        self._states[setup[0]] = entry
        return entry[0]

    def _drop_states(self, live: Collection[bytes]) -> None:
        """Drop the setup states of tasks that are gone. A few stay, as a loop may declare its task anew."""
        kept_bytes = 0
        for key in [key for key in reversed(self._states) if key not in live]:
            kept_bytes += self._states[key][1]
            if kept_bytes > _KEPT_BYTES:
                del self._states[key]
