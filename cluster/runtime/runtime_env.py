"""A runtime environment for a Fleet's processes, with the caller's local code uploaded."""

import os
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from ray.runtime_env import RuntimeEnv

from passport.cluster.runtime import ray_internals
from passport.model.errors import UsageError, one_line

_KEPT_S = 600


class Environment:
    def __init__(self, runtime_env: Mapping[str, Any] | None) -> None:
        self.options: dict[str, Any] = {}  # for an actor or a task
        self._uris: list[str] = []
        self._renewed_at = time.monotonic()
        if runtime_env is None:
            return
        if not isinstance(runtime_env, Mapping):
            raise UsageError(f"runtime_env must be a dict, not {runtime_env!r}")
        given = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in runtime_env.items()}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                uploaded = ray_internals.upload_local_code(given, scratch)
            uploaded.pop("excludes", None)
            self.options = {"runtime_env": dict(RuntimeEnv(**uploaded))}
        except Exception as error:
            raise UsageError(f"runtime_env cannot be used: {one_line(error)}") from error
        uris = [uploaded.get("working_dir") or "", *(uploaded.get("py_modules") or ())]
        self._uris = [uri for uri in uris if uri.startswith("gcs://")]

    def renew(self) -> None:
        """Call it often. Ray deletes an upload after ten minutes, and a lane may start later than that."""
        if time.monotonic() - self._renewed_at > _KEPT_S / 2:
            for uri in self._uris:
                ray_internals.keep_uploaded(uri, _KEPT_S)
            self._renewed_at = time.monotonic()
