"""Waits for ObjectRefs that tasks were given, and has each described on the node where it lies."""

import queue
import threading
from collections.abc import Callable, Collection
from typing import Any

from passport.cluster.fleet.inspectors import Inspectors
from passport.cluster.fleet.threads import Post, log, when_ready
from passport.cluster.runtime.connect import own_node
from passport.cluster.runtime.ray_internals import locations_of, plain_arrays_among
from passport.cluster.runtime.remote import ready_among
from passport.cluster.tasks.outlines import likeness
from passport.model.lru import ByteLru
from passport.placement import graph_messages as g
from passport.placement.values import Facts, Value

_BATCH = 16  # the first tasks start while later inputs are still being described
_POLL_S = 0.005
_KNOWN_BYTES, _ENTRY_BYTES = 2**25, 2**10


class RefWatcher:
    def __init__(
        self,
        inspectors: Inspectors,
        answering: Callable[[], Collection[str]],
        home: str,
        post: Post,
        report: Callable[[g.Event], None],
    ) -> None:
        """`answering` gives the nodes that may be asked."""
        self._inspectors = inspectors
        self._answering = answering
        self._home = home
        self._post = post
        self._report = report
        self._node = own_node()
        # The dispatcher's thread owns these two.
        self._waiting: dict[Any, list[Value]] = {}  # by ref
        self._known: ByteLru[Facts] = ByteLru(_KNOWN_BYTES)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._watch, name="passport-refs", daemon=True)
        self.thread.start()

    def find(self, value: Value) -> None:
        if facts := self._known.get(value.data.binary()):
            self._report(g.Made(value, value.data, facts))
            return
        if value.data not in self._waiting:
            self._inbox.put(value.data)
        self._waiting.setdefault(value.data, []).append(value)

    def stop(self) -> None:
        self._waiting.clear()
        self._known.clear()
        self._inbox.put(None)

    def _described(self, refs: list[Any], places: dict[Any, Any], likenesses: Any) -> None:
        for ref, like in zip(
            refs, likenesses if isinstance(likenesses, list) else [None] * len(refs), strict=True
        ):
            place = places.get(ref, {})
            facts = Facts(
                ref.binary(), place.get("object_size") or 0, like, frozenset(place.get("node_ids", ()))
            )
            self._known.put(facts.key, facts, _ENTRY_BYTES + (like.size_bytes if like else 0))
            for value in self._waiting.pop(ref, ()):
                self._report(g.Made(value, ref, facts))

    # Its own thread

    def _watch(self) -> None:
        pending: list[Any] = []
        while self._take_new(pending):
            try:
                pending = self._describe_ready(pending)
            except Exception as error:  # a ref of another cluster, say: the lane will report it
                log.debug("cannot describe inputs: %s", error)
                self._post(self._described, pending, {}, None)
                pending = []

    def _take_new(self, pending: list[Any]) -> bool:
        while not pending or not self._inbox.empty():
            pending.append(self._inbox.get())
            if pending[-1] is None:
                return False
        return True

    def _describe_ready(self, pending: list[Any]) -> list[Any]:
        ready = ready_among(pending, fetching=False) or ready_among(pending, _POLL_S, 1, fetching=False)
        places = locations_of(ready)
        # Plain arrays on this node take a third of the time here. Other values may be costly to unpickle.
        here = [r for r, at in places.items() if self._node in at["node_ids"] and not at.get("did_spill")]
        seen: set[Any] = set()
        for start in range(0, len(here), 4 * _BATCH):
            if arrays := plain_arrays_among(here[start : start + 4 * _BATCH]):
                self._post(self._described, list(arrays), places, list(map(likeness, arrays.values())))
                seen.update(arrays)
        answering = self._answering()
        fallback = self._home if self._home in answering else min(answering, default=None)
        groups: dict[str | None, list[Any]] = {}
        for ref in (ref for ref in ready if ref not in seen):
            nodes = places.get(ref, {}).get("node_ids", ())
            groups.setdefault(next((node for node in nodes if node in answering), fallback), []).append(ref)
        for node, refs in groups.items():
            for start in range(0, len(refs), _BATCH):
                batch = refs[start : start + _BATCH]
                if node is None:
                    self._post(self._described, batch, places, None)
                else:
                    answer = self._inspectors.get(node).send("likenesses", batch)
                    when_ready(answer, self._post, self._described, batch, places)
        done = set(ready)
        return [ref for ref in pending if ref not in done]
