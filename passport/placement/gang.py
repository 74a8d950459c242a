"""Nodes for a gang: workers that run in step, and so go at the pace of the slowest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from passport.cost import Profile
from passport.model.errors import PlacementError
from passport.placement.fit import UNUSABLE

_MOST_LISTED = 6  # nodes in an error message


class Gang(NamedTuple):
    nodes: int
    device_kind: str
    kernel_class: str
    dtype: str
    size: int
    shuns_degraded: bool = True


def bad_device(devices: Sequence[Profile], shuns_degraded: bool) -> Profile | None:
    """A device that rules out its whole node, if any. Ray picks the device within a node."""
    states = (*UNUSABLE, "degraded") if shuns_degraded else UNUSABLE
    return next((device for device in devices if device.state in states), None)


def choose_nodes(
    gang: Gang, devices: Mapping[str, Sequence[Profile]], faults: Mapping[str, str] | None = None
) -> list[str]:
    """The nodes whose slowest device is fastest, best first.

    `devices` and `faults` are by node id. A fault is any other reason to rule a node out.
    """
    reasons = {id_: (faults or {}).get(id_) or _unfit(gang, own) for id_, own in devices.items()}
    fit = [id_ for id_, reason in reasons.items() if not reason]
    if len(fit) < gang.nodes:
        listed = sorted(
            f"{devices[id_][0].node if devices[id_] else id_}: {reason}"
            for id_, reason in reasons.items()
            if reason
        )
        more = "; ..." if len(listed) > _MOST_LISTED else ""
        why = f" ({'; '.join(listed[:_MOST_LISTED])}{more})" if listed else ""
        raise PlacementError(
            f"nodes={gang.nodes}, but {len(fit)} of the {len(devices)} live nodes can run "
            f"{gang.kernel_class} on a {gang.device_kind.upper()}{why}"
        )
    return sorted(fit, key=lambda id_: (_rank(gang, devices[id_]), id_))[: gang.nodes]


def _unfit(gang: Gang, devices: Sequence[Profile]) -> str | None:
    if bad := bad_device(devices, gang.shuns_degraded):
        return f"{bad.device_id} is {bad.state}"
    members = [device for device in devices if device.device_kind == gang.device_kind]
    if wrong := next((device for device in members if gang.kernel_class in device.wrong_classes), None):
        return f"{wrong.device_id} computed {gang.kernel_class} wrongly"
    return None if members else f"it has no {gang.device_kind.upper()}"


def _rank(gang: Gang, devices: Sequence[Profile]) -> tuple[bool, float, bool, int, str]:
    members = [device for device in devices if device.device_kind == gang.device_kind]
    times = {device: device.latency(gang.kernel_class, gang.dtype, gang.size) for device in members}
    unmeasured = [device for device in members if not device.measured_at]
    # With no passport and no like device, the time is a constant. It must not displace a measured node.
    unknown = any(times[device].basis == "roofline" for device in unmeasured)
    slowest_s = max(time.seconds for time in times.values())
    room = sum(device.cores for device in members)
    return unknown, slowest_s, bool(unmeasured), -room, members[0].node
