"""The names of the store's files, and which of them are there.

    FORMAT.1                        marks the format's version
    incoming/BATCH/sweep.v1.parquet        the open sweep
    incoming/BATCH/node-HASH.v1.parquet    one acknowledged passport
    measurements/BATCH.v1.parquet, passports/BATCH.v1.parquet
    sweeps/BATCH.v1.parquet         written last: from then on the batch counts as published

A batch is what one registry took in for one sweep.
"""

import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

from passport.model.errors import StoreError
from passport.store.folder import FORMAT, SUFFIX, LocalFolder

MARKER = f"FORMAT.{FORMAT}"
OPEN_SWEEP = f"sweep{SUFFIX}"
BATCH_TABLES = ("measurements", "passports", "sweeps")  # in the order of publishing
_VERSION = re.compile(r"^FORMAT\.(\d+)$|\.v(\d+)\.parquet$")


def new_name() -> str:
    """Unique, and sorted by time for people who browse the folder. No logic leans on that order."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"


def published_name(table: str, batch: str) -> str:
    return f"{table}/{batch}{SUFFIX}"


def _refuse_foreign(folder: LocalFolder, names: list[str]) -> None:
    for name in names:
        found = _VERSION.search(name)
        if found and (version := int(found[1] or found[2])) != FORMAT:
            raise StoreError(
                f"the store at {folder} holds format {version} ({name}), and this Passport reads "
                f"format {FORMAT}: upgrade Passport, or use another store"
            )


def check_format(folder: LocalFolder) -> bool:
    """Refuse a store of another format. Returns whether the folder is marked as a store."""
    names = folder.entries("")
    _refuse_foreign(folder, [name for name in names if name.startswith("FORMAT.")])
    return MARKER in names


def stems(folder: LocalFolder, table: str) -> list[str]:
    names = folder.entries(table)
    _refuse_foreign(folder, [name for name in names if not name.endswith(SUFFIX)])
    return [name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX)]


def incoming_names(folder: LocalFolder, batch: str) -> list[str]:
    return [f"incoming/{batch}/{stem}{SUFFIX}" for stem in stems(folder, f"incoming/{batch}")]


@dataclass(frozen=True)
class Listing:
    """One consistent look: each batch is either published or incoming, and none falls between."""

    published: list[str]
    incoming: list[str]  # file names

    @classmethod
    def take(cls, folder: LocalFolder) -> "Listing":
        check_format(folder)
        # Incoming first: its files go only after their batch is published, which the next line then sees.
        incoming = {batch: incoming_names(folder, batch) for batch in folder.entries("incoming")}
        published = stems(folder, "sweeps")
        waiting = sorted(incoming.keys() - published)
        return cls(published, [name for batch in waiting for name in incoming[batch]])
