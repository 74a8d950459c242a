"""Each live device's speed and state, for many readers on event loops, such as Serve's routers.

All readers of a store share one actor. It runs on the head, which no autoscaler removes, and it ends when
the reader that started it lets go. The next reader then starts another.
"""

import asyncio
import contextlib
import hashlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

from ray.exceptions import RayActorError, RayTaskError

from passport.cluster.runtime.ray_internals import connection
from passport.cluster.runtime.remote import Remote
from passport.model.classes import CLASSES
from passport.model.errors import PassportError, one_line
from passport.placement.fit import UNUSABLE

_ANSWER_S = 60
_FRESH_S = 2
_RESTARTS = 2


class Speed(NamedTuple):
    gpu_ids: tuple[str, ...] | None  # what Ray calls it; None for a CPU
    latency_s: float | None  # at the class's reference size; None if nothing similar was measured
    usable: bool


class Reading(NamedTuple):
    speeds: dict[str, list[Speed]]  # by Ray's node id
    trouble: str | None = None  # why they may be old or missing


class Speeds:
    """The actor. It only reads: with an empty store it does not even visit the nodes."""

    def __init__(self, path: str | None) -> None:
        # Here, so that the readers' processes load no database.
        from passport.cluster.nodes.snapshot import Snapshot
        from passport.registry.service import StoreService

        self._snapshot = Snapshot(cast(Remote, StoreService(path)))
        self._is_named = path is not None
        self._trouble: str | None = None
        self._due_at = -math.inf

    def read(self, kernel_class: str) -> Reading:
        if time.monotonic() > self._due_at:
            self._trouble, self._due_at = self._refresh(), time.monotonic() + _FRESH_S
        snapshot, speeds = self._snapshot, dict[str, list[Speed]]()
        for id_, node in snapshot.nodes.items():
            if node is None:  # it may be a quarantined one
                speeds[id_] = [Speed(None, None, False)]
                continue
            for place, profile in enumerate(snapshot.profiles.get(id_, ())):
                gpu_ids = tuple(token for token, its_place in node.gpu_tokens.items() if its_place == place)
                seconds, basis = profile.latency(
                    kernel_class, "float32", CLASSES[kernel_class].reference_size
                )
                speed = Speed(
                    gpu_ids if profile.device_kind == "gpu" else None,
                    seconds if profile.measured_at or basis != "roofline" else None,
                    profile.state not in UNUSABLE and kernel_class not in profile.wrong_classes,
                )
                speeds.setdefault(id_, []).append(speed)
        return Reading(speeds, self._trouble)

    def _refresh(self) -> str | None:
        """Returns the error, if any. The last passports then stay in use, so no quarantine is lifted."""
        snapshot = self._snapshot
        try:
            if not snapshot.registry.ask("read", "is_empty", []):
                snapshot.refresh(now=True)
            elif self._is_named or snapshot.version:
                return f"the store at {snapshot.registry.ask('location')[1]} holds no passports"
        except PassportError as error:
            return one_line(error)
        return None


class SpeedReader:
    """Never blocks the event loop."""

    def __init__(self, store: str | None, kernel_class: str) -> None:
        self._store, self._kernel_class = store, kernel_class
        self._connection = connection()
        self._actor: Remote | None = None

    @property
    def is_connected(self) -> bool:
        """False for good after `ray.shutdown`."""
        return self._connection is not None and connection() == self._connection

    @property
    def has_actor(self) -> bool:
        """If not, the next read may start a process."""
        return self._actor is not None

    async def read(self) -> Reading:
        try:
            async with asyncio.timeout(_ANSWER_S):
                for _ in range(_RESTARTS):
                    with contextlib.suppress(RayActorError):  # it ended with the reader that started it
                        return await self._ask()
                return await self._ask()
        except TimeoutError:
            return Reading({}, f"no answer within {_ANSWER_S} s")
        except Exception as error:
            return Reading({}, one_line(error.cause if isinstance(error, RayTaskError) else error))

    async def _ask(self) -> Reading:
        if not self.is_connected:
            return Reading({}, "Ray was shut down")
        if (actor := self._actor) is None:
            thread = ThreadPoolExecutor(1, "passport-speeds")
            starting = thread.submit(self._find_or_start)
            thread.shutdown(wait=False)
            actor = await asyncio.wrap_future(starting)
        self._actor = None  # kept only if it answers
        reading: Reading = await actor.send("read", self._kernel_class)
        self._actor = actor
        return reading

    def _find_or_start(self) -> Remote:
        from passport.cluster.nodes.head import head_node, path_on_head

        node = head_node()
        path = path_on_head(self._store, node)
        name = f"speeds-{hashlib.sha256(str(path).encode()).hexdigest()[:16]}"
        shared: dict[str, Any] = {"name": name, "namespace": "passport", "get_if_exists": True}
        return Remote(Speeds, path, where=node["NodeID"], **shared)


def speed_of(devices: list[Speed], gpu_ids: list[Any] | None) -> tuple[float | None, bool]:
    """The latency of a process on a node with these devices, and whether the process may get work.

    If `gpu_ids` is None, the process may hold any GPU. One bad device on the node then rules it out.
    """
    cpus = [device for device in devices if device.gpu_ids is None]
    held = {str(id_) for id_ in gpu_ids or ()}
    gpus = [device for device in devices if held.intersection(device.gpu_ids or ())]
    latency_s = max((device.latency_s for device in gpus or cpus if device.latency_s), default=None)
    return latency_s, all(device.usable for device in (devices if gpu_ids is None else cpus + gpus))
