"""Where things are, when the caller does not say."""

import os
from pathlib import Path

from platformdirs import user_data_path

from passport.model.errors import UsageError


def store_path(given: str | os.PathLike[str] | None = None) -> Path:
    """Never the working directory by default: `ray job submit` deletes it."""
    chosen = given or os.environ.get("PASSPORT_STORE") or user_data_path("passport") / "store"
    if "://" in str(chosen):
        raise UsageError(f"the store must be a folder, not a URL: {chosen}")
    return Path(chosen).expanduser().absolute()
