"""What the registry makes of a device after a sweep or a check."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, get_args

from passport.model.records import Trouble, Unwell

UNWELL = get_args(Unwell)


class Outcome(NamedTuple):
    """Of one device."""

    node: str
    state: str
    reason: str | None
    classes: tuple[str, ...]  # where it is, or may be, at fault
    compared: bool  # it has a past or peers


def troubles_of(outcomes: Mapping[str, Outcome], device_ids: Iterable[str]) -> list[Trouble]:
    return [
        Trouble(
            node=found.node, device_id=id_, status=found.state, reason=found.reason or "no reason was given"
        )
        for id_ in device_ids
        if (found := outcomes.get(id_)) and found.state in UNWELL
    ]
