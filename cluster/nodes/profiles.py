"""The stored passports of live devices."""

import dataclasses

from passport.cluster.runtime.remote import Remote
from passport.cost import Profile, profiles_of
from passport.cost.link_speeds import Measured
from passport.model.nodes import Node


def load_profiles(registry: Remote) -> dict[str, Profile]:
    return profiles_of(*registry.ask("read", "profile_tables", []))


def load_links(registry: Remote) -> list[Measured]:
    return registry.ask("read", "links", [])


def live_profiles(node: Node, stored: dict[str, Profile]) -> list[Profile]:
    """A profile for each device. One without a passport borrows from others of its model and driver."""
    profiles = []
    for device in node.devices:
        profile = stored.get(device.device_id)
        if profile is None:
            kin = (device.device_model, device.driver_version)
            lenders = next(
                (p.lenders for p in stored.values() if (p.device_model, p.driver_version) == kin), ()
            )
            profile = Profile(device.device_id, device.device_kind, device.device_model, lenders=lenders)
        state = profile.live_state if device.device_id in stored else "unmeasured"
        # Check both ids. A restarted node gets a suffixed one until Ray marks its old self dead.
        if any(id_ in stored and stored[id_].live_state == "quarantined" for id_ in node.ids_of(device)):
            state = "quarantined"
        profiles.append(
            dataclasses.replace(
                profile,
                node=node.name,
                ray_node_id=node.ray_node_id,
                state=state,
                cores=device.cores or 1,
                memory_bytes=device.memory_bytes or profile.memory_bytes,
            )
        )
    return profiles
