"""Keeping a destination up to date. Each has a thread of its own, so that none waits for another."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from typing import Any

from passport.alerts.destinations import DeliveryError, Destination
from passport.alerts.relay import NotConnectedError
from passport.alerts.wording import notice_of
from passport.drift.events import Event, Look, Told, as_told, confirmed, history, untold
from passport.model.errors import PassportError, one_line
from passport.model.units import counted

STOPPING_S = 10  # for a delivery under way to end, and be recorded
_SOON_S = 1.0
_LONGEST_RETRY_S = 60
_FRESH_S = 10  # how long the states of one look are passed on


class Announcer:
    """There is no separate queue. An event is due if the store has it and the destination was not told."""

    def __init__(self, destination: Destination, ask: Callable[..., Any], say: Callable[[str], None]) -> None:
        """`ask` calls a method of the registry's service."""
        self.destination = destination
        self._ask, self._say = ask, say
        self._version: str | None = None
        self._look = Look("", {}, {})
        self._told: Told | None = None
        self._unsaved: Told | None = None  # delivered, but not yet recorded: the head may be down
        self._earlier: list[Event] = []
        self.stopping = threading.Event()

    def run(self, every_s: float) -> None:
        retry_s, complaint = _SOON_S, None
        while not self.stopping.is_set():
            try:
                wait_s = min(_SOON_S, every_s) if self.step() else every_s
            except NotConnectedError:
                wait_s = _SOON_S
            except Exception as error:
                if complaint != (complaint := one_line(error)) and not self.stopping.is_set():
                    what = "delivery" if isinstance(error, DeliveryError) else "asking the store"
                    self._say(f"{self.destination.label}: {what} failed, and will be retried: {complaint}")
                wait_s, retry_s = retry_s, min(2 * retry_s, _LONGEST_RETRY_S)
            else:
                retry_s, complaint = _SOON_S, None
            self.stopping.wait(wait_s)
        with suppress(PassportError):
            self._save()

    def step(self) -> bool:
        """Returns whether more is due."""
        self._version, look = self._ask("apply", "deliveries.look", self._version)
        self._look = look = look or self._look
        if self._told is None:
            self._told = self._ask("apply", "deliveries.read", self.destination.key)
        if self._told is None:
            self._told, self._unsaved = history(look), history(look)
        events = untold(look, self._told)
        due, self._earlier = confirmed(events, self._earlier), events
        count, fresh_until = 0, time.monotonic() + _FRESH_S
        try:
            for batch in batched(due, self.destination.most_at_once):
                if self.stopping.is_set() or time.monotonic() > fresh_until:
                    break
                self.destination.deliver([notice_of(event, look) for event in batch])
                count += len(batch)
                self._told |= as_told(batch)
                self._unsaved = (self._unsaved or {}) | as_told(batch)
                self._save()
        finally:
            if count:
                self._say(f"{self.destination.label}: told of {counted(count, 'event')}")
        self._save()
        return count < len(events)

    def _save(self) -> None:
        if self._unsaved is not None:
            self._ask("apply", "deliveries.write", self.destination.key, self._unsaved)
            self._unsaved = None


@contextmanager
def announcing(announcers: Sequence[Announcer], every_s: float) -> Iterator[None]:
    threads = [threading.Thread(target=each.run, args=(every_s,), daemon=True) for each in announcers]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        for announcer in announcers:
            announcer.stopping.set()
        try:
            give_up = time.monotonic() + STOPPING_S
            for thread in threads:
                thread.join(give_up - time.monotonic())
        finally:
            for announcer in announcers:
                announcer.destination.abandon()
