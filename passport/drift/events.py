"""Which events an alert's destination has not been told yet. An event is a finding's beginning or end."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

Finding = dict[str, Any]  # a row of queries/announced.sql. Times are ISO text in UTC, so they sort
Told = dict[str, Finding | None]  # by key: the finding as it began, or None once its end was told too


class Look(NamedTuple):
    """The store at one moment."""

    at: str
    findings: dict[str, Finding]  # by key
    states: dict[str, dict[str, str]]  # by node and device


class Event(NamedTuple):
    key: str
    event: Literal["began", "ended"]
    finding: Finding

    @property
    def at(self) -> str:
        return self.finding["found_at" if self.event == "began" else "resolved_at"]


def history(look: Look) -> Told:
    """A new destination's record. Ended findings count as told, so that it gets only the open ones."""
    return {key: None for key, finding in look.findings.items() if finding["resolved_at"]}


def untold(look: Look, told: Mapping[str, Finding | None]) -> list[Event]:
    """The events that the destination has not been told, oldest first."""
    events = []
    for key, finding in look.findings.items():
        ended = finding["resolved_at"]
        if key not in told or not (told[key] or ended):
            events.append(Event(key, "began", finding | {"found_at": finding["found_at"] or look.at}))
        if ended and told.get(key, finding):
            events.append(Event(key, "ended", finding))
    for key, begun in told.items():
        if begun and key not in look.findings:
            events.append(Event(key, "ended", begun | {"resolved_at": max(look.at, begun["found_at"])}))

    def order(event: Event) -> tuple[Any, ...]:
        at = max(event.at, event.finding["found_at"])
        return at, event.event, event.finding["device_id"], event.key

    return sorted(events, key=order)


def confirmed(events: Iterable[Event], earlier: Iterable[Event]) -> list[Event]:
    """The events that two looks in a row agree on. One look may see only some of a judgement's files."""
    seen = {(event.key, event.event) for event in earlier}
    return [event for event in events if (event.key, event.event) in seen]


def as_told(events: Iterable[Event]) -> Told:
    return {event.key: event.finding if event.event == "began" else None for event in events}
