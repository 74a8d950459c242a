"""All that a program may ask of a store, by method name, so that it can ask here or on a cluster's head."""

import socket
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from passport.model.links import Link
from passport.model.outcome import Outcome
from passport.model.records import OwnClass, Passport, Sweep
from passport.registry.registry import Registry
from passport.store import Store, encode


class StoreService:
    def __init__(self, path: str | None) -> None:
        self._registry = Registry(Store(path))

    def ask(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """As an actor's handle has it."""
        return getattr(self, method)(*arguments)

    def location(self) -> tuple[str, str]:
        return socket.gethostname(), self._registry.store.path

    def tidy(self) -> None:
        self._registry.store.folder.tidy()

    def warm_up(self) -> None:
        """For a caller that has to wait anyway: a process's first write loads libraries and schemas."""
        for table in ("sweeps", "passports", "measurements"):
            encode.table_of(table, [])

    def open(self, panel: str, whole_cluster: bool, classes: tuple[OwnClass, ...] = ()) -> Sweep:
        return self._registry.open(panel, whole_cluster=whole_cluster, classes=classes)

    def push(self, passport: Passport) -> None:
        self._registry.push(passport)

    def add_links(self, sweep_id: str, links: Sequence[Link]) -> None:
        self._registry.add_links(sweep_id, links)

    def close(self, sweep_id: str, *details: Any) -> tuple[Sweep, dict[str, Outcome]]:
        return self._registry.close(sweep_id, *details)

    def act(self, action: str, name: str, reason: str | None) -> list[tuple[str, str, str]]:
        return self._registry.act(action, name, reason)

    def record_runs(self, rows: list[dict[str, Any]]) -> None:
        self._registry.record_runs(rows)

    def record_bench(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self._registry.record_bench(rows)

    def read(self, method: str, arguments: Sequence[Any]) -> Any:
        """Any of the Store's reading methods."""
        return getattr(self._registry.store, method)(*arguments)

    def apply(self, function: str, *arguments: Any) -> Any:
        """Call `module.function` of this package's registry, with the store first."""
        module, _, name = function.partition(".")
        return getattr(import_module(f"passport.registry.{module}"), name)(self._registry.store, *arguments)
