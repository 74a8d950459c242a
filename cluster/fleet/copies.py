"""Copying objects so that the caller owns them, and they outlive the process or node that made them."""

import operator
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import NodeDiedError, ObjectLostError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from passport.cluster.fleet.threads import Post, when_ready
from passport.cluster.runtime.ray_internals import owner_of
from passport.cluster.runtime.remote import patience_s
from passport.cluster.tasks.values import Packed

_MOST_OBJECTS, _MOST_BYTES = 64, 2**28  # in one task
_LEAST_PATIENCE_S = 10  # longer than a lane waits, since a copy that fails may cost the value


class _Request(NamedTuple):
    ref: Any
    size_bytes: int
    then: Callable[[Any], None]


class Copies:
    """By plain Ray tasks, which need no actor on the node."""

    def __init__(self, post: Post, home: str, options: dict[str, Any]) -> None:
        """`home` is the caller's node. `options` give the runtime environment, for unpickling."""

        values_module = Packed.__module__

        # What is local is pickled whole, so the node need not have this package.
        class Whole:
            """See `values.whole`."""

            def __init__(self, value: Any) -> None:
                self.value = value

            def __reduce__(self) -> tuple[Any, ...]:
                return operator.getitem, ((self.value,), 0)

        def copy_all(refs: list[Any], timeout_s: float) -> tuple[Any, ...]:
            found = {}
            ray.wait(list(set(refs)), num_returns=len(set(refs)), timeout=timeout_s)
            for index, ref in enumerate(refs):
                try:
                    found[index] = ray.get(ref, timeout=0)
                except Exception:
                    continue
            if values := sys.modules.get(values_module):  # loaded if one of them was sealed
                found = {index: values.pack(value).storable(value) for index, value in found.items()}
            found = {
                index: Whole(v) if type(v) in (list, dict, bytearray) else v for index, v in found.items()
            }
            return set(found), *map(found.get, range(len(refs)))

        def copy_one(value: Any) -> tuple[bool, Any]:
            return True, value

        self._post = post
        self._at_home = NodeAffinitySchedulingStrategy(home, soft=True)
        self._options = {"num_cpus": 0, "max_retries": 0, **options}
        self._copy_all, self._copy_one = ray.remote(copy_all), ray.remote(copy_one)
        self._queues: dict[str, deque[_Request]] = {}  # by node, while a task runs there
        self._self = owner_of(ray.put(None))

    def copy(self, ref: Any, size_bytes: int, node_id: str, then: Callable[[Any], None]) -> None:
        """`then` gets the ref of the copy on that node, or None."""
        if node_id not in self._queues:
            self._queues[node_id] = deque()
            self._post(self._send, node_id)
        self._queues[node_id].append(_Request(ref, size_bytes, then))

    def give_up(self, node_id: str) -> None:
        """A task on a frozen node would not end for a minute."""
        for request in self._queues.pop(node_id, ()):
            request.then(None)

    def _send(self, node_id: str) -> None:
        queue, requests, size_bytes = self._queues.get(node_id), list[_Request](), 0
        for request in queue or ():
            requests.append(request)
            size_bytes += request.size_bytes
            if len(requests) == _MOST_OBJECTS or size_bytes > _MOST_BYTES:
                break
        if not requests:
            self._queues.pop(node_id, None)
            return
        options: dict[str, Any] = {
            "num_returns": 1 + len(requests),
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
        }
        task: Any = self._copy_all.options(**self._options, **options)
        found, *copies = task.remote(
            [request.ref for request in requests], patience_s(size_bytes, _LEAST_PATIENCE_S)
        )
        when_ready(found, self._post, self._copied, node_id, queue, copies)

    def _copied(self, node_id: str, queue: deque[_Request], copies: list[Any], found: Any) -> None:
        if self._queues.get(node_id) is queue:
            for index, copy in enumerate(copies):
                queue.popleft().then(copy if isinstance(found, set) and index in found else None)
            self._send(node_id)

    def foreign_refs(self, packed: Packed) -> list[Any]:
        return [ref for ref in packed.refs if self._self is None or owner_of(ref) != self._self]

    def adopt_refs(self, packed: Packed, then: Callable[[Packed | None], None]) -> None:
        """Replace the refs in a result that others own. `then` gets None if one was lost first.

        The copy of a failed task's ref has that task's error.
        """
        task: Any = self._copy_one.options(**self._options, num_returns=2, scheduling_strategy=self._at_home)
        copies = {ref: task.remote(ref) for ref in self.foreign_refs(packed)}
        parts = [copies[p][1] if isinstance(p, ray.ObjectRef) and p in copies else p for p in packed.parts]
        pending, lost = set(copies), []

        def arrived(ref: Any, answer: Any) -> None:
            pending.remove(ref)
            if isinstance(
                getattr(answer, "cause", answer), ObjectLostError | WorkerCrashedError | NodeDiedError
            ):
                lost.append(ref)
            if not pending:
                then(None if lost else packed._replace(parts=tuple(parts)))

        for ref, (done, _) in copies.items():
            when_ready(done, self._post, arrived, ref)
