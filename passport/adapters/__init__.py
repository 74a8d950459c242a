"""One module for each outside library. Each is loaded on first use, as its library is optional."""

from importlib import import_module
from typing import Any

_LIBRARIES = ("dask", "joblib", "serve", "train")


def __getattr__(name: str) -> Any:
    if name not in _LIBRARIES:
        raise AttributeError(f"module 'passport.adapters' has no attribute {name!r}")
    return import_module(f"passport.adapters.{name}")
