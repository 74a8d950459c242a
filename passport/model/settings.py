"""Where things are, when the caller does not say: the environment, then the settings file."""

import os
import re
from pathlib import Path
from typing import Any

from platformdirs import user_config_path, user_data_path

from passport.model.errors import UsageError

VARIABLES = {"address": "RAY_ADDRESS"}  # the others are PASSPORT_ and the key


def settings_file() -> Path | None:
    if named := os.environ.get("PASSPORT_CONFIG"):
        return Path(named).expanduser()
    path = user_config_path("passport") / "settings.toml"
    return path if path.exists() else None


def setting(name: str, given: Any = None) -> Any:
    """None if nobody set it."""
    if given:
        return given
    if (file := settings_file()) is None:  # pydantic takes longer to import than a query takes to run
        return os.environ.get(VARIABLES.get(name, f"PASSPORT_{name.upper()}")) or None
    from passport.model.settings_file import load_settings

    return getattr(load_settings(file), name)


def store_path(given: str | os.PathLike[str] | None = None) -> str:
    """Never the working directory by default: `ray job submit` deletes it."""
    chosen = os.fspath(setting("store", given) or user_data_path("passport") / "store")
    if not re.match(r"\w+://|s3:/", chosen, re.IGNORECASE):
        path = str(Path(chosen).expanduser().absolute())
        if "\\" in path and re.search(r"[*?\[]", path):  # in a pattern, DuckDB takes a backslash for a `/`
            raise UsageError(f"a store's path cannot have both a backslash and one of * ? [: {path}")
        return path
    # The message does not quote it: it may hold a secret.
    if not (url := re.fullmatch(r"(?i:s3)://?([\w.-]+(?:/[^?]*?)?)/*", chosen)) or "@" in chosen:
        raise UsageError(
            "a store is a folder or s3://bucket/prefix. Keys and endpoints go in AWS_* variables"
        )
    return f"s3://{url[1]}"
