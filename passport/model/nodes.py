"""Live nodes, and how those that share a name are told apart."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Protocol

from passport.model.errors import match_id, unknown
from passport.model.records import Device, DeviceReport, Passport, Record

SUFFIX_MARK = "~"


def _suffix(ray_node_id: str) -> str:
    return SUFFIX_MARK + ray_node_id[:8]


def is_namesake(passport: Passport, device: Device) -> bool:
    """Whether a device's id lasts only as long as its Ray node. A GPU's own UUID outlasts any name."""
    # By the name too: a passport that is rebuilt from a GPU's row has lost the flag.
    shared_name = passport.namesake or passport.node.endswith(_suffix(passport.ray_node_id or "?"))
    return shared_name and (device.device_kind == "cpu" or SUFFIX_MARK in device.device_id)


class Node(Record):
    """A node as it describes itself, with the devices that Ray may hand out there."""

    name: str
    ray_node_id: str
    address: str = ""
    labels: dict[str, str] = {}
    devices: tuple[Device, ...]
    gpu_tokens: dict[str, int] = {}  # what Ray calls a GPU -> its place in `devices`
    faults: tuple[str, ...] = ()

    @property
    def namesake(self) -> bool:
        """Whether `name_apart` had to tell it from another node."""
        return self.name.endswith(_suffix(self.ray_node_id))

    @property
    def aliases(self) -> set[str]:
        """All that a user may call it."""
        return {self.name, self.name.partition(SUFFIX_MARK)[0], self.ray_node_id, self.address} - {""}

    @property
    def instance_type(self) -> str | None:
        """From a label such as Kubernetes' node.kubernetes.io/instance-type; else the autoscaler's group."""
        labels = {key.rpartition("/")[2].replace("_", "-"): text for key, text in self.labels.items()}
        return labels.get("instance-type") or labels.get("node-group") or None

    def ids_of(self, device: Device) -> tuple[str, str]:
        """A device's id while its node has no namesake, and while it has one."""
        suffix = _suffix(self.ray_node_id)
        name, plain = self.name.removesuffix(suffix), device.device_id.replace(suffix, "")
        if device.device_kind == "cpu":
            return plain, name + suffix + plain.removeprefix(name)
        return plain, plain + suffix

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
    names = Counter(node.name.removesuffix(_suffix(node.ray_node_id)) for node in everyone)
    ids = Counter(device.device_id for node in everyone for device in node.devices)

    def rename(node: Node) -> Node:
        suffix, namesake = _suffix(node.ray_node_id), names[node.name] > 1

        def new_id(device: Device) -> str:
            plain, suffixed = node.ids_of(device)
            is_shared = namesake if device.device_kind == "cpu" else ids[device.device_id] > 1
            return suffixed if is_shared else plain

        devices = tuple(device.model_copy(update={"device_id": new_id(device)}) for device in node.devices)
        return node.model_copy(update={"name": node.name + suffix * namesake, "devices": devices})

    return [rename(node) for node in nodes]


def select_nodes(nodes: list[Node], names: Collection[str]) -> list[Node]:
    """Those that go by one of the names. With no names, all."""
    for name in names:
        if not any(name in node.aliases for node in nodes):
            raise unknown("node", name, (node.name for node in nodes))
    return [node for node in nodes if not names or node.aliases.intersection(names)]


class Named(Protocol):
    @property
    def device_id(self) -> str: ...

    @property
    def node(self) -> str: ...


def find_device[T: Named](name: str, devices: Iterable[T]) -> T:
    """By its id, by a prefix of it that fits no other, or by its node's name: then the node's CPU."""
    by_id = {device.device_id: device for device in devices}
    on_node = [id_ for id_, device in by_id.items() if device.node == name]
    if on_node and name not in by_id:
        return by_id[min(on_node, key=lambda id_: not id_.startswith(f"{name}/"))]
    return by_id[match_id(name, by_id)]
