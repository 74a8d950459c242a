"""Waits for ObjectRefs that tasks were given, and has each described on the node where it lies."""

import contextlib
import queue
import re
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray._raylet import split_buffer, unpack_pickle5_buffers  # type: ignore[attr-defined]
from ray.experimental import get_local_object_locations

from passport.cluster.fleet.arguments import Datum
from passport.cluster.fleet.membership import Roster
from passport.cluster.fleet.threads import Post, log, when_ready
from passport.cluster.runtime.connect import is_client
from passport.cluster.tasks import messages as wire

_BATCH = 16  # the first tasks start while later inputs are still being described
_POLL_S = 0.005
_PLAIN_ARRAY = re.compile(rb".{,20}numpy\.[\w.]+..._frombuffer.{,400}", re.DOTALL)  # its whole pickle


class Resolver:
    def __init__(self, roster: Roster, post: Post, on_ready: Callable[[Datum], None]) -> None:
        self._roster = roster
        self._post = post
        self._on_ready = on_ready
        self._waiting: dict[Any, list[Datum]] = {}  # by ref. The dispatcher's thread owns this
        self._node = None if is_client() else ray.get_runtime_context().get_node_id()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="passport-resolver", daemon=True).start()

    def add(self, datum: Datum) -> None:
        if datum.ref not in self._waiting:
            self._inbox.put(datum.ref)
        self._waiting.setdefault(datum.ref, []).append(datum)

    def stop(self) -> None:
        self._inbox.put(None)

    def _watch(self) -> None:
        pending: list[Any] = []
        while True:
            while not pending or not self._inbox.empty():
                if (ref := self._inbox.get()) is None:
                    return
                pending.append(ref)
            if not ray.is_initialized():
                return
            try:
                pending = self._describe_ready(pending)
            except Exception as error:  # a ref of another cluster, say: the lane will report it
                log.debug("cannot describe inputs: %s", error)
                self._post(self._described, pending, {}, None)
                pending = []

    def _describe_ready(self, pending: list[Any]) -> list[Any]:
        ready, rest = ray.wait(pending, num_returns=len(pending), timeout=0, fetch_local=False)
        if not ready:
            ready, rest = ray.wait(pending, timeout=_POLL_S, fetch_local=False)
        places = {} if is_client() or not ready else get_local_object_locations(ready)
        here = [r for r, at in places.items() if self._node in at["node_ids"] and not at.get("did_spill")]
        seen: set[Any] = set()
        for start in range(0, len(here), 4 * _BATCH):
            if arrays := _arrays_among(here[start : start + 4 * _BATCH]):
                self._post(self._described, list(arrays), places, list(arrays.values()))
                seen.update(arrays)
        scouts = {id_: m.scout for id_, m in self._roster.members.items() if m.node and not m.frozen}
        groups: dict[str | None, list[Any]] = {}
        for ref in (ref for ref in ready if ref not in seen):
            nodes = places.get(ref, {}).get("node_ids", ())
            groups.setdefault(
                next((node for node in nodes if node in scouts), next(iter(scouts), None)), []
            ).append(ref)
        for node, refs in groups.items():
            for start in range(0, len(refs), _BATCH):
                batch = refs[start : start + _BATCH]
                if node is None:
                    self._post(self._described, batch, places, None)
                else:
                    when_ready(
                        scouts[node].send("stand_ins", batch), self._post, self._described, batch, places
                    )
        return rest

    def _described(self, refs: list[Any], places: dict[Any, Any], stand_ins: Any) -> None:
        for ref, stand_in in zip(
            refs, stand_ins if isinstance(stand_ins, list) else [None] * len(refs), strict=True
        ):
            place = places.get(ref, {})
            for datum in self._waiting.pop(ref, ()):
                assert datum.facts
                datum.facts.stand_in = stand_in
                datum.facts.size_bytes = place.get("object_size") or getattr(datum.likeness(), "nbytes", 0)
                datum.facts.nodes = frozenset(place.get("node_ids", ()))
                self._on_ready(datum)


def _arrays_among(refs: list[Any]) -> dict[Any, wire.Packed]:
    """Stand-ins for the plain arrays in this node's store, in a third of the time that asking a scout takes.

    Large ones are mapped, and never read. Other values may be costly to unpickle, and stay off the caller.
    """
    worker: Any = ray._private.worker.global_worker
    found = {}
    with contextlib.suppress(Exception):  # the scouts take what is left
        for ref, raw in zip(refs, worker.core_worker.get_objects(refs, 0), strict=True):
            pickled = raw.metadata == b"PYTHON" and unpack_pickle5_buffers(split_buffer(raw.data)[1])[0]
            if pickled and _PLAIN_ARRAY.fullmatch(pickled):
                found[ref] = wire.likeness(worker.deserialize_objects([raw], [ref])[0])
    return found
