"""A Fleet's eyes on one node. It holds no resources."""

import contextlib
import pickle
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import psutil
import ray

from passport.cluster.nodes.describe import describe
from passport.cluster.runtime.remote import Remote, fetch_all
from passport.cluster.tasks import messages as wire
from passport.kernels import gpus, software
from passport.model.errors import PassportError
from passport.model.nodes import Node


class Pulse(NamedTuple):
    cpu_s: dict[int, float]  # by process: time used so far
    stopped: list[int]


class Inspector:
    def describe(self, ray_node: dict[str, Any]) -> tuple[Node, bool]:
        """The node, and whether it has CuPy."""
        return describe(ray_node), find_spec("cupy") is not None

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

    def strangers(self, lanes: dict[str, int | None], excused: Collection[int]) -> dict[str, bool]:
        """For each GPU, given with our lane's process: whether anyone else holds a context there."""
        found = {}
        for device_id, lane in lanes.items():
            users = [pid for pid in gpus.processes(device_id) if pid not in excused]
            if lane and len(users) > 1:
                with contextlib.suppress(psutil.Error):
                    children = {child.pid for child in psutil.Process(lane).children(recursive=True)}
                    users = [pid for pid in users if pid not in children]
            # Counted, since in a container the driver may know the lane by another number.
            found[device_id] = len(users) > bool(lane)
        return found

    def stand_ins(self, refs: list[Any]) -> list[wire.Packed]:
        return [_stand_in(ref) for ref in refs]

    def hand_over(self, refs: list[Any]) -> tuple[bool, Any]:
        """The value again, so that the caller owns it and it outlives the lane that made it."""
        return True, ray.get(refs[0])


def ask_nodes(
    method: str, arguments: Mapping[str, tuple[Any, ...]], timeout_s: float
) -> tuple[dict[str, Any], dict[str, PassportError]]:
    """One question to each node, by its id, through a scout that lives for just that."""
    scouts = {id_: Remote(Inspector, where=id_) for id_ in arguments}
    try:
        return fetch_all(
            {id_: scout.send(method, *arguments[id_]) for id_, scout in scouts.items()}, timeout_s
        )
    finally:
        for scout in scouts.values():
            scout.kill()


def _stand_in(ref: Any) -> wire.Packed:
    try:
        return wire.likeness(ray.get(ref))
    except Exception:  # the lane will meet the same error, and report it as the task's
        return wire.Packed(pickle.dumps(None))
