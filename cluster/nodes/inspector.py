"""The actor that answers questions about one node. It holds no resources."""

import contextlib
import queue
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import psutil
import ray

from passport.cluster.nodes.describe import describe_with_cupy
from passport.cluster.runtime.ray_internals import reveal_gpus
from passport.cluster.runtime.remote import Remote, fetch_all
from passport.cluster.tasks.outlines import likeness
from passport.cluster.tasks.values import Packed
from passport.kernels import gpus, software
from passport.kernels.driver import DriverHangError
from passport.model.errors import PassportError

Strangers = dict[str, bool | DriverHangError]  # by GPU


class Pulse(NamedTuple):
    cpu_s: dict[int, float]  # by process: time used so far
    stopped: list[int]


class Inspector:
    def __init__(self) -> None:
        reveal_gpus()
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def relay(self, message: Any) -> None:
        """Hold a lane's message for its Fleet. A busy lane cannot be asked, and a Fleet is no actor."""
        self._messages.put(message)

    def relayed(self) -> list[Any]:
        """Waits until there is a message."""
        return [self._messages.get(), *(self._messages.get() for _ in range(self._messages.qsize()))]

    describe = staticmethod(describe_with_cupy)

    def inspect(self) -> software.Setup:
        return software.inspect()

    def pulse(self, pids: Collection[int]) -> Pulse:
        pulse = Pulse({}, [])
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                pulse.cpu_s[pid] = sum(process.cpu_times()[:4])
                if process.status() == psutil.STATUS_STOPPED:
                    pulse.stopped.append(pid)
        return pulse

    def strangers(
        self, lanes: dict[str, int | None], excused: Collection[int], side_lanes: Mapping[str, int] = {}
    ) -> Strangers:
        """For each GPU, whether a foreign process has a context there. `lanes` has our process ids."""
        found: Strangers = {}
        for device_id, lane in lanes.items():
            try:
                users = gpus.processes(device_id, excused)
                ours = bool(lane) + side_lanes.get(device_id, 0)
                if lane and len(users) > ours:
                    with contextlib.suppress(psutil.Error):
                        children = [child.pid for child in psutil.Process(lane).children(recursive=True)]
                        users = gpus.processes(device_id, [*excused, *children])
                # Compare counts, not ids: in a container, the driver may know the lane by another id.
                found[device_id] = len(users) > ours
            except DriverHangError as error:
                found[device_id] = error
        return found

    def likenesses(self, refs: list[Any]) -> list[Packed | None]:
        return [_likeness(ref) for ref in refs]


def ask_nodes(
    method: str, arguments: Mapping[str, tuple[Any, ...]], timeout_s: float, actors: Mapping[str, Remote] = {}
) -> tuple[dict[str, Any], dict[str, PassportError]]:
    """One question to each node, by its id, through a short-lived inspector unless `actors` has one."""
    inspectors = {id_: Remote(Inspector, where=id_) for id_ in arguments if id_ not in actors}
    try:
        asked = {**actors, **inspectors}
        return fetch_all({id_: asked[id_].send(method, *own) for id_, own in arguments.items()}, timeout_s)
    finally:
        for inspector in inspectors.values():
            inspector.kill()


def _likeness(ref: Any) -> Packed | None:
    try:
        return likeness(ray.get(ref))
    except Exception:  # the lane will meet the same error, and report it as the task's
        return None
