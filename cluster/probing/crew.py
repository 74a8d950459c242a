"""The actors that a sweep's caller starts on the nodes."""

import math
from typing import Any

from passport.cluster.probing.agent import Agent
from passport.cluster.probing.prober import Place, start_prober
from passport.cluster.runtime.remote import Remote


class Crew:
    def __init__(self) -> None:
        self.agents: dict[str, Remote] = {}  # by Ray's node id
        self._probers: dict[str, list[Remote]] = {}
        self._unused: dict[str, dict[Place, Remote]] = {}

    def agent(self, node_id: str) -> Remote:
        if node_id not in self.agents:
            self.agents[node_id] = Remote(Agent, where=node_id, max_concurrency=2)
        return self.agents[node_id]

    def start_probers(self, ray_node: dict[str, Any]) -> None:
        """Start a prober for each of a node's devices. The node's agent could do so only seconds later."""
        node_id, resources = ray_node["NodeID"], ray_node["Resources"]
        cores = math.ceil(resources.get("CPU", 0))
        places = [*range(int(resources.get("GPU", 0))), *[None] * bool(cores)]
        self._unused[node_id] = {place: start_prober(node_id, place, cores) for place in places}
        self._probers[node_id] = list(self._unused[node_id].values())

    def take_probers(self, node_id: str) -> dict[Place, Remote]:
        """Hand over the node's probers and forget them: a prober can be used only once."""
        return self._unused.pop(node_id, {})

    def dismiss(self, node_id: str) -> None:
        for actor in (*self._probers.get(node_id, ()), self.agents[node_id]):
            actor.kill()

    def close(self) -> None:
        for node_id in self.agents:
            self.dismiss(node_id)
