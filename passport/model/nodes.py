"""Live nodes, and how those that share a name are told apart."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol, TypeVar

from passport.model.errors import UsageError, unknown
from passport.model.records import Device, DeviceReport, Passport, Record

SUFFIX_MARK = "~"


class Node(Record):
    """A node as it describes itself, with the devices that Ray may hand out there."""

    name: str
    ray_node_id: str
    namesake: bool = False
    labels: dict[str, str] = {}
    devices: tuple[Device, ...]
    gpu_tokens: dict[str, int] = {}  # what Ray calls a GPU -> its place in `devices`
    faults: tuple[str, ...] = ()

    def passport(self, sweep_id: str, reports: Iterable[DeviceReport]) -> Passport:
        return Passport(
            sweep_id=sweep_id,
            node=self.name,
            ray_node_id=self.ray_node_id,
            namesake=self.namesake,
            labels=self.labels,
            reports=tuple(reports),
        )


def name_apart(nodes: Iterable[Node], beside: Iterable[Node] = ()) -> list[Node]:
    """Give namesakes suffixed names and ids, so that two machines never share a history.

    `beside` are nodes that were named earlier and keep their names.
    """
    nodes = list(nodes)
    everyone = [*nodes, *beside]
    names = Counter(node.name.partition(SUFFIX_MARK)[0] if node.namesake else node.name for node in everyone)
    ids = Counter(device.device_id for node in everyone for device in node.devices)

    def rename(node: Node) -> Node:
        suffix, namesake = SUFFIX_MARK + node.ray_node_id[:8], names[node.name] > 1
        name = node.name + suffix * namesake

        def new_id(device: Device) -> str:
            if device.device_kind == "cpu":
                return name + device.device_id.removeprefix(node.name)
            return device.device_id + suffix * (ids[device.device_id] > 1)

        devices = tuple(device.model_copy(update={"device_id": new_id(device)}) for device in node.devices)
        return node.model_copy(update={"name": name, "namesake": namesake, "devices": devices})

    return [rename(node) for node in nodes]


class Named(Protocol):
    @property
    def device_id(self) -> str: ...


T = TypeVar("T", bound=Named)


def find_device(name: str, devices: Iterable[T]) -> T:
    """By its id, or by a prefix of it that fits no other."""
    by_id = {device.device_id: device for device in devices}
    matches = (
        [name] if name in by_id else [id_ for id_ in by_id if name and id_.lower().startswith(name.lower())]
    )
    if not matches:
        raise unknown("device", name, by_id)
    if len(matches) > 1:
        raise UsageError(f"{name!r} fits {len(matches)} devices: {', '.join(sorted(matches)[:6])}")
    return by_id[matches[0]]
