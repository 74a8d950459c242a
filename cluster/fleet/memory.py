"""Reserving memory in Ray for tasks with `memory=`. The head keeps a record of every reservation that there
ever was, so one is passed on from run to run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from passport.cluster.fleet.threads import Post, Worker, when_ready
from passport.cluster.runtime.reservations import release, reserve

_SPARE_S = 1.0


@dataclass(eq=False)
class Memory:
    node_id: str
    size_bytes: int
    reservation: Any
    granted: bool = False
    spare_since: float = 0.0


class MemoryReservations:
    def __init__(self, post: Post, janitor: Worker) -> None:
        self._post = post
        self._janitor = janitor
        self._spare: list[Memory] = []
        self._awaited: set[Memory] = set()

    def take(self, node_id: str, size_bytes: int, then: Callable[[], None]) -> Memory:
        """`then` is posted once it is granted."""
        spares = [memory for memory in self._spare if memory.node_id == node_id]
        if fitting := [memory for memory in spares if memory.size_bytes >= size_bytes]:
            memory = min(fitting, key=lambda each: each.size_bytes)
            self._spare.remove(memory)
            self._post(then)
            return memory
        self._release(spares)
        memory = Memory(node_id, size_bytes, reserve({"memory": size_bytes}, node_id))
        self._awaited.add(memory)
        when_ready(memory.reservation.ready(), self._post, self._granted, memory, then)
        return memory

    def _granted(self, memory: Memory, then: Callable[[], None], answer: Any) -> None:
        self._awaited.discard(memory)
        memory.granted = not isinstance(answer, BaseException)
        then()

    def give_back(self, memory: Memory, now: float) -> None:
        self._awaited.discard(memory)
        memory.spare_since = now
        self._spare.append(memory)
        if not memory.granted or any(other.node_id == memory.node_id for other in self._awaited):
            self._release([memory])

    def spare_bytes(self, node_id: str) -> int:
        return sum(memory.size_bytes for memory in self._spare if memory.node_id == node_id)

    def expire(self, now: float) -> None:
        self._release([memory for memory in self._spare if now - memory.spare_since > _SPARE_S])

    def _release(self, spares: list[Memory]) -> None:
        for memory in spares:
            self._spare.remove(memory)
            self._janitor.add(release, memory.reservation)
