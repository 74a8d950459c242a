"""The names of the store's files, and which of them are there. See docs/reference/store-format.md.

A batch is what one registry took in for one sweep, or one import. It counts as published once its file under
sweeps/ is there, which is written last.
"""

import json
import re
import secrets
import zlib
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from passport.model.errors import StoreError
from passport.store.folder import FORMAT, SUFFIX, Folder

MARKER = f"FORMAT.{FORMAT}"
OPEN_SWEEP = f"sweep{SUFFIX}"
MANIFEST = "covers.json"
BATCH_TABLES = ("measurements", "passports", "sweeps")  # in the order of publishing
SIDE_TABLES = ("readings", "soaks", "links")  # a batch has a file of each only if it has such rows
# The views whose rows a summary holds, and the tables that they are made of.
DIGESTS = {"cells": "measurements", "landmarks": "passports"} | {f"recent_{t}": t for t in SIDE_TABLES}
LOGS = ("task_runs", "benches", "verdicts", "findings")
SMALL_TABLES = ("sweeps", *LOGS)  # a summary holds these whole
BASELINES = "baselines"
SPARES = "spares"  # a second copy of each file of verdicts, as a lost one could lift a quarantine
_VERSION = re.compile(r"^FORMAT\.(\d+)$|\.v(\d+)\.parquet$")


class DamageError(StoreError):
    def __init__(self, file: str, cause: str = "") -> None:
        super().__init__(file, cause)

    def __str__(self) -> str:
        return "damaged or missing file {} ({}). `passport doctor --fix` restores it or sets it aside".format(
            *self.args
        )


def new_name() -> str:
    """Unique, and sorted by time for people who browse the folder. No logic leans on that order."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"


def published_name(table: str, batch: str) -> str:
    return f"{table}/{batch}{SUFFIX}"


def _refuse_foreign(folder: Folder, names: list[str]) -> None:
    for name in names:
        found = _VERSION.search(name)
        if found and (version := int(found[1] or found[2])) != FORMAT:
            raise StoreError(
                f"the store at {folder} holds format {version} ({name}), and this Passport reads "
                f"format {FORMAT}: upgrade Passport, or use another store"
            )


def check_format(folder: Folder) -> list[str]:
    """Refuse a store of another format. Returns what its top folder holds."""
    names = folder.entries("")
    _refuse_foreign(folder, [name for name in names if name.startswith("FORMAT.")])
    return names


def stems(folder: Folder, table: str) -> list[str]:
    names = folder.entries(table)
    _refuse_foreign(folder, [name for name in names if not name.endswith(SUFFIX)])
    return [name[: -len(SUFFIX)] for name in names if name.endswith(SUFFIX)]


def side_files(folder: Folder, table: str, batches: Iterable[str]) -> list[str]:
    own = set(stems(folder, table))
    return [published_name(table, batch) for batch in batches if batch in own]


def incoming_names(folder: Folder, batch: str) -> list[str]:
    return [f"incoming/{batch}/{stem}{SUFFIX}" for stem in stems(folder, f"incoming/{batch}")]


class Listing(NamedTuple):
    """One consistent look: each batch is either published or incoming, and none falls between."""

    files: dict[str, list[str]]  # by small table: the stems. Those of sweeps are the published batches
    incoming: list[str]  # file names
    summary: str | None = None  # its folder
    uncovered: dict[str, list[str]] | None = None  # the stems that it does not account for
    baselines: tuple[str, ...] = ()  # their stems
    only_spare: frozenset[str] = frozenset()  # the stems of verdicts whose own file is gone
    summed: frozenset[str] = frozenset()  # the small tables that the summary has rows of

    def name_of(self, table: str, stem: str) -> str:
        spare = table == "verdicts" and stem in self.only_spare
        return published_name(f"{SPARES}/{table}" if spare else table, stem)

    def tail(self, table: str) -> list[str]:
        return (self.uncovered or self.files).get(table, [])

    @classmethod
    def take(cls, folder: Folder, *, summarised: bool = True) -> "Listing":
        check_format(folder)
        # Each is listed before what it leads to: a summary before what it covers, and incoming files before
        # the batches that replace them.
        manifest = newest_manifest(folder) if summarised else None
        incoming = {batch: incoming_names(folder, batch) for batch in folder.entries("incoming")}
        spares = stems(folder, f"{SPARES}/verdicts")
        files = {table: stems(folder, table) for table in SMALL_TABLES}
        only_spare = frozenset(spares).difference(files["verdicts"])
        files["verdicts"] += sorted(only_spare)
        waiting = [name for batch in sorted(incoming.keys() - files["sweeps"]) for name in incoming[batch]]
        listing = cls(files, waiting, baselines=tuple(stems(folder, BASELINES)), only_spare=only_spare)
        if manifest is None:
            return listing
        covered = manifest.covered
        for stem in covered["verdicts"].difference(files["verdicts"]):
            raise DamageError(f"{folder}/{published_name('verdicts', stem)}", "it is missing")
        uncovered = {t: [s for s in files[t] if s not in known] for t, known in covered.items()}
        # Once a file has been removed, the summary tells of rows that are no longer there.
        whole = all(len(files[t]) == len(covered[t]) + len(uncovered[t]) for t in SMALL_TABLES)
        if whole and manifest.edition == edition():
            summed = frozenset(filter(covered.get, covered))
            return listing._replace(summary=manifest.home, uncovered=uncovered, summed=summed)
        return listing


class Manifest(NamedTuple):
    """Of a summary."""

    home: str
    covered: dict[str, set[str]]  # by small table: the stems
    edition: int | None  # None: it is from before baselines had files of their own
    baselines: list[str]


@cache
def edition() -> int:
    """Of the views whose rows a summary holds. One of another edition would give other answers."""
    views = Path(__file__).with_name("views")
    return zlib.crc32(b"".join((views / f"{name}.sql").read_bytes() for name in (*DIGESTS, "soak_totals")))


def summary_names(folder: Folder) -> list[str]:
    """Oldest first, and without what a file manager may have left there."""
    return [name for name in folder.entries("summary") if name[:10].isdecimal()]


def newest_manifest(folder: Folder) -> Manifest | None:
    for name in reversed(summary_names(folder)):
        (path,) = folder.local([f"summary/{name}/{MANIFEST}"])
        try:
            found = json.loads(Path(path).read_bytes())
            found = {"benches": []} | found  # a summary may be older than that table
            covered = {table: set(found[table]) for table in SMALL_TABLES}
            return Manifest(f"summary/{name}", covered, found.get("edition"), found.get(BASELINES, []))
        except (FileNotFoundError, NotADirectoryError):  # being written, or being replaced
            continue
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamageError(f"{folder}/summary/{name}/{MANIFEST}", str(error)) from error
    return None
