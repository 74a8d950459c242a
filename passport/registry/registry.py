"""The one door through which sweeps and verdicts enter a store."""

import contextlib
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from passport.model.errors import StoreError, UsageError
from passport.model.links import Link
from passport.model.outcome import Outcome
from passport.model.records import OwnClass, Passport, Sweep, Trouble, check_limits, record_of
from passport.registry import future_times, series
from passport.registry.judging import Judgement, judge_store
from passport.store import Store, summary, writer
from passport.store.database import Database
from passport.store.layout import Listing, new_name
from passport.store.store import records_of

_LATEST = """
    SELECT max(latest) FROM (
        SELECT greatest(started_at, finished_at) AS latest FROM stored_sweeps
        UNION ALL SELECT recorded_at FROM stored_verdicts
        UNION ALL SELECT recorded_at FROM stored_findings
        UNION ALL SELECT recorded_at FROM stored_task_runs
        UNION ALL SELECT recorded_at FROM stored_benches
        UNION ALL SELECT measured_at FROM landmarks
    )
"""
# What an operator can do -> the state that it leads to.
ACTIONS = {
    "quarantine": "quarantined",
    "release": "healthy",
    "accept": "healthy",
    "retire": "retired",
    "doubt": "suspect",
}


@dataclass
class _Open:
    sweep: Sweep
    batch: writer.Batch
    nodes: set[str]  # whose passports are stored
    links: list[dict[str, Any]] = field(default_factory=list)


class Registry:
    def __init__(self, store: Store, clock: Callable[[], datetime] = lambda: datetime.now(UTC)) -> None:
        self.store = store
        self._clock = clock
        self._latest = datetime.fromtimestamp(0, UTC)
        self._open: dict[str, _Open] = {}

    def open(self, panel: str, *, whole_cluster: bool, classes: tuple[OwnClass, ...] = ()) -> Sweep:
        writer.create(self.store.folder)
        writer.publish_abandoned(self.store.folder)
        self.settle()
        sweep = Sweep(
            sweep_id=new_name(),
            panel=panel,
            whole_cluster=whole_cluster,
            started_at=self.now(),
            classes=classes,
        )
        self._open[sweep.sweep_id] = _Open(
            sweep, writer.Batch(self.store.folder, sweep, sweep.sweep_id), set()
        )
        return sweep

    def push(self, passport: Passport) -> None:
        """Store a passport durably. A node's second push in one sweep changes nothing."""
        check_limits(passport)
        entry = self._entry(passport.sweep_id)
        if passport.node not in entry.nodes:
            entry.batch.add(passport, self.now())
            entry.nodes.add(passport.node)

    def add_links(self, sweep_id: str, links: Iterable[Link]) -> None:
        """They are stored when the sweep is published."""
        entry = self._entry(sweep_id)
        entry.links += [link._asdict() | {"sweep_id": sweep_id, "measured_at": self.now()} for link in links]

    def publish(self, sweep_id: str, troubles: tuple[Trouble, ...] = (), *, finished: bool = True) -> Sweep:
        """An interrupted sweep is not `finished`, so it marks no device missing."""
        entry = self._entry(sweep_id)
        nodes = len(entry.nodes | {trouble.node for trouble in troubles})
        sweep = entry.sweep.model_copy(
            update={"finished_at": self.now() if finished else None, "nodes": nodes, "troubles": troubles}
        )
        del self._open[sweep_id]
        entry.batch.publish(sweep, entry.links)
        return sweep

    def close(
        self,
        sweep_id: str,
        troubles: tuple[Trouble, ...] = (),
        finished: bool = True,
        scaled_down: Collection[str] = (),
    ) -> tuple[Sweep, dict[str, Outcome]]:
        """Publish, retire the Ray nodes that left on purpose, and judge."""
        sweep = self.publish(sweep_id, troubles, finished=finished)
        self.retire_nodes(scaled_down, "Ray scaled its node down")
        return sweep, self.judge()

    def judge(self) -> dict[str, Outcome]:
        """Store every change of state that the published passports call for. Returns each device's."""

        def run(database: Database) -> Judgement:
            self._catch_up(database)
            tracks, outdated = series.current_tracks(database)
            if due := outdated or summary.is_due(database):
                database.keep("cells", "landmarks")
            judgement = judge_store(database, tracks, self.now())
            self._append(findings=judgement.findings, verdicts=judgement.verdicts)
            if due:
                with contextlib.suppress(StoreError):  # on a full disk, queries are only slower without it
                    series.summarise(database, tracks)
            return judgement

        self.upgrade()
        return self.store.read(run, published_only=True).outcomes

    def upgrade(self) -> None:
        """Save what only the summary holds, and add missing spares. Call it before a summary is dropped."""
        self.store.read(series.rescue_summary, published_only=True)
        writer.add_spares(self.store.folder)

    def settle(self) -> None:
        """Call it before taking a time: learn the store's latest, and mend those that cannot be true."""
        self.store.read(self._catch_up)
        if self._latest > self._clock() + future_times.AHEAD:
            self.upgrade()
            if future_times.mend(self.store, self._clock()):
                self._latest = datetime.fromtimestamp(0, UTC)
                self.store.read(self._catch_up)

    def act(self, action: str, name: str, reason: str | None = None) -> list[tuple[str, str, str]]:
        """One of ACTIONS, on a device or on all of a node's. Returns each with its state before and after."""
        devices = self.store.find_devices(name)
        before = {row["device_id"]: row["state"] for row in devices}
        if action == "release":
            devices = [row for row in devices if row["state"] == "quarantined"]
            if not devices:
                raise UsageError(f"{name} is not quarantined")
        elif action == "doubt":
            devices = [row for row in devices if row["state"] == "healthy"]
        self.record(action, devices, reason)
        after = self.judge()
        ids = [row["device_id"] for row in devices]
        return [(id_, before[id_], after[id_].state if id_ in after else before[id_]) for id_ in ids]

    def retire_nodes(self, ray_node_ids: Collection[str], reason: str) -> None:
        """Those that left on purpose."""
        query = "FROM devices WHERE list_contains(?::VARCHAR[], ray_node_id) AND state <> 'retired'"
        self.record("retire", self.store.records(query, [list(ray_node_ids)]) if ray_node_ids else [], reason)

    def record_runs(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Keep what a Fleet learned of its functions."""
        self.settle()
        self._append(task_runs=rows)
        if self._is_long("task_runs"):
            self.judge()

    def record_bench(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Keep one bench's results. Returns those that were slow, as in queries/slow_benches.sql."""
        self.settle()
        self._append(benches=rows)
        at, slow = self._latest, self.store.named_records("slow_benches")
        # Judging is slow, and mostly there is no finding to begin or to end.
        if (
            slow
            or self.store.rows("FROM drift WHERE active AND kind = 'bench'")[1]
            or self._is_long("benches")
        ):
            self.judge()
        return [row for row in slow if row["last_at"] == at]

    def _is_long(self, log: str) -> bool:
        """Judging then adds its files to the summary."""
        return len(Listing.take(self.store.folder).tail(log)) > 64

    def now(self) -> datetime:
        """Never earlier than anything stored, so a clock set back cannot reorder history."""
        self._latest = max(self._clock(), self._latest + timedelta(microseconds=1))
        return self._latest

    def _catch_up(self, database: Database) -> None:
        ((latest,),) = database.run(_LATEST).fetchall()
        self._latest = max(self._latest, latest or self._latest)

    def record(self, action: str, devices: list[dict[str, Any]], reason: str | None) -> None:
        """Store one of ACTIONS for these rows of `devices`, without judging."""

        def verdict(row: dict[str, Any]) -> dict[str, Any]:
            stays = row["state"] == "quarantined" and action not in ("release", "retire")
            state = "quarantined" if stays else ACTIONS[action]
            return row | {"action": action, "state": state, "reason": reason}

        if devices:
            self.settle()
            self._append(verdicts=map(verdict, devices))

    def _append(self, **logs: Iterable[Mapping[str, Any]]) -> None:
        now = self.now()
        writer.append(
            self.store.folder, {t: ({**row, "recorded_at": now} for row in rows) for t, rows in logs.items()}
        )

    def _entry(self, sweep_id: str) -> _Open:
        if sweep_id not in self._open or not self._open[sweep_id].batch.hold.lasts:
            self._open[sweep_id] = self._resume(sweep_id)
        return self._open[sweep_id]

    def _resume(self, sweep_id: str) -> _Open:
        """Go on, in a new batch, with a sweep that another registry began."""
        writer.publish_abandoned(self.store.folder)

        def load(database: Database) -> tuple[list[dict[str, Any]], set[str]]:
            self._catch_up(database)
            listing = database.listing
            own = [batch for batch in listing.files["sweeps"] if batch.partition("+")[0] == sweep_id]
            with Database(
                database.folder, Listing({"sweeps": own}, listing.incoming), database.names
            ) as part:
                nodes = part.run("SELECT node FROM stored_passports WHERE sweep_id = ?", sweep_id).fetchall()
                sweeps = records_of(part.run("FROM stored_sweeps WHERE sweep_id = ?", sweep_id))
            return sweeps, {node for (node,) in nodes}

        sweeps, nodes = self.store.read(load)
        if not sweeps:
            raise StoreError(f"sweep {sweep_id} was never opened")
        sweep = record_of(Sweep, sweeps[0] | {"finished_at": None, "troubles": None})
        return _Open(
            sweep, writer.Batch(self.store.folder, sweep, f"{sweep_id}+{secrets.token_hex(4)}"), nodes
        )
