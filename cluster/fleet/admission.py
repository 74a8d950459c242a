"""Which of a Fleet's nodes have passports that it can work by, and sweeps for those that have none."""

import threading
from collections.abc import Collection
from typing import NamedTuple

from passport.cluster.fleet.threads import log
from passport.cluster.nodes.profiles import live_profiles
from passport.cluster.probing.sweep import probe_nodes
from passport.cluster.runtime.remote import Remote
from passport.cost import Profile
from passport.kernels.driver import is_hang
from passport.model.nodes import Node


class Described(NamedTuple):
    """A node that has said what it has."""

    node: Node
    resources: dict[str, float]
    has_cupy: bool
    excused: tuple[int, ...]  # the caller may hold an idle context on a GPU of its own node


class Admission:
    def __init__(self, registry: Remote, exclude: Collection[str], stop: threading.Event) -> None:
        self._registry = registry
        self._exclude = set(exclude)
        self._stop = stop
        self.thread: threading.Thread | None = None

    @property
    def is_probing(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    def excluded(self, node: Node) -> list[str]:
        """The ids of its devices that the user ruled out."""
        whole = bool(self._exclude & node.aliases)
        return [d.device_id for d in node.devices if whole or d.device_id in self._exclude]

    def profiles(self, described: Described, stored: dict[str, Profile]) -> list[Profile]:
        excluded = self.excluded(described.node)
        profiles = [p for p in live_profiles(described.node, stored) if p.device_id not in excluded]
        for profile in profiles:
            profile.has_cupy = described.has_cupy
            if profile.device_kind == "cpu":
                profile.memory_bytes = described.resources.get("memory", profile.memory_bytes)
        return profiles

    def is_in_doubt(self, described: Described, stored: dict[str, Profile]) -> bool:
        """Whether it must be probed before it gets work. A hang is probed to put it on record."""
        return "failing" in self._states(described, stored) or any(map(is_hang, described.node.faults))

    def lacks_passport(self, described: Described, stored: dict[str, Profile]) -> bool:
        # A GPU that cannot be probed must not cost every Fleet a sweep.
        can_probe = described.has_cupy or not described.node.gpu_tokens
        states = self._states(described, stored)
        return "missing" in states or (can_probe and "unmeasured" in states)

    def _states(self, described: Described, stored: dict[str, Profile]) -> set[str]:
        node, excluded = described.node, self.excluded(described.node)
        return {_state(stored.get(d.device_id)) for d in node.devices if d.device_id not in excluded}

    def probe(
        self, nodes: list[Node], only: Collection[str] | None = None, stop: threading.Event | None = None
    ) -> None:
        """Of their devices that are not excluded; with `only`, just of those."""
        log.info("running a quick sweep of %s", ", ".join(node.name for node in nodes))
        spared = [device_id for node in nodes for device_id in self.excluded(node)]
        spared += [d.device_id for node in nodes for d in node.devices if only and d.device_id not in only]
        for trouble in probe_nodes(self._registry, nodes, spared, stop=stop or self._stop).troubles:
            (log.info if trouble.status == "busy" else log.warning)("while probing, %s", trouble)

    def begin(
        self, nodes: list[Node], only: Collection[str] | None = None, stop: threading.Event | None = None
    ) -> None:
        def probe() -> None:
            try:
                self.probe(nodes, only, stop)
            except Exception as error:
                if not (stop or self._stop).is_set():
                    log.warning("devices are used without new passports: %s", error)

        self.thread = threading.Thread(target=probe, name="passport-probe", daemon=True)
        self.thread.start()


def _state(profile: Profile | None) -> str:
    """One that left and is back counts as missing. One that was retired while it was there stays so."""
    return "missing" if profile is None or profile.state != profile.live_state else profile.state
