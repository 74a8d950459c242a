"""The one door through which sweeps enter a store."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from passport.model.errors import StoreError
from passport.model.records import Passport, Sweep, Trouble
from passport.store import Store, writer
from passport.store.layout import new_name


@dataclass
class _Open:
    sweep: Sweep
    batch: writer.Batch
    nodes: set[str]  # whose passports are stored


class Registry:
    def __init__(self, store: Store, clock: Callable[[], datetime] = lambda: datetime.now(UTC)) -> None:
        self.store = store
        self._clock = clock
        self._latest = datetime.fromtimestamp(0, UTC)
        self._open: dict[str, _Open] = {}

    def open(self, panel: str, *, whole_cluster: bool) -> Sweep:
        writer.publish_abandoned(self.store.folder)
        _, [(latest,)] = self.store.rows("SELECT max(greatest(started_at, finished_at)) FROM sweeps")
        self._latest = max(self._latest, latest or self._latest)
        sweep = Sweep(sweep_id=new_name(), panel=panel, whole_cluster=whole_cluster, started_at=self.now())
        self._open[sweep.sweep_id] = _Open(sweep, writer.Batch(self.store.folder, sweep), set())
        return sweep

    def push(self, passport: Passport) -> None:
        """Store a passport durably. A node's second push in one sweep changes nothing."""
        entry = self._entry(passport.sweep_id)
        if passport.node not in entry.nodes:
            entry.batch.add(passport, self.now())
            entry.nodes.add(passport.node)

    def close(self, sweep_id: str, troubles: tuple[Trouble, ...] = (), *, finished: bool = True) -> Sweep:
        """Publish. An interrupted sweep is not `finished`, so it marks no device missing."""
        entry = self._entry(sweep_id)
        nodes = len(entry.nodes | {trouble.node for trouble in troubles})
        sweep = entry.sweep.model_copy(
            update={"finished_at": self.now() if finished else None, "nodes": nodes, "troubles": troubles}
        )
        del self._open[sweep_id]
        entry.batch.publish(sweep)
        return sweep

    def record_runs(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Keep what a Fleet learned of its functions."""
        now = self.now()
        writer.append(self.store.folder, "task_runs", ({**row, "recorded_at": now} for row in rows))

    def now(self) -> datetime:
        """Never earlier than anything stored, so a clock set back cannot reorder history."""
        self._latest = max(self._clock(), self._latest + timedelta(microseconds=1))
        return self._latest

    def _entry(self, sweep_id: str) -> _Open:
        if sweep_id not in self._open:
            raise StoreError(f"sweep {sweep_id} is not open")
        return self._open[sweep_id]
