"""The outer class of every actor. It unpacks the caller's copy of this package on the node.

The node may not have the package, so this module is pickled by value and needs only the standard library.
"""

import gc
import hashlib
import importlib
import importlib.util
import io
import os
import pickle
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from passport.model.scratch import scratch_path


def package_files(root: Path) -> dict[str, bytes]:
    paths = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    wanted = (
        path for path in paths if path.suffix not in (".pyc", ".nbi", ".nbc") and ".pyc." not in path.name
    )
    return {path.relative_to(root.parent).as_posix(): path.read_bytes() for path in sorted(wanted)}


def digest_of(files: dict[str, bytes]) -> str:
    return hashlib.sha256(
        repr([(name, hashlib.sha256(data).digest()) for name, data in files.items()]).encode()
    ).hexdigest()[:16]


def _provide(digest: str, archive: bytes) -> None:
    spec = importlib.util.find_spec("passport")
    if spec and spec.origin and digest_of(package_files(Path(spec.origin).parent)) == digest:
        return
    # Named by content, so that it is unpacked once and numba's cache for it stays valid.
    home = scratch_path() / f"code-{digest}"
    if home.is_dir() and digest_of(package_files(home / "passport")) != digest:
        shutil.rmtree(home, ignore_errors=True)  # a cleaner of temporary files may have removed parts
    if not home.is_dir():
        with tempfile.TemporaryDirectory(dir=home.parent) as draft:
            zipfile.ZipFile(io.BytesIO(archive)).extractall(Path(draft, "code"))
            try:
                Path(draft, "code").rename(home)
            except OSError:
                if not home.is_dir():  # or another actor was quicker
                    raise
    sys.path.insert(0, str(home))
    importlib.invalidate_caches()


def _import(name: str) -> Any:
    gc.disable()  # collections take a tenth of the time, and find nothing
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


class Shell:
    def __init__(
        self, digest: str, target: str, arguments: bytes, environment: dict[str, str], *archive: bytes
    ) -> None:
        os.environ.update(environment)
        self._failure = None
        try:
            _provide(digest, b"".join(archive))
            module, _, name = target.partition(":")
            self._inner = getattr(_import(module), name)(*pickle.loads(arguments))
        except ModuleNotFoundError as error:
            self._failure = (
                f"Python package {str(error.name).partition('.')[0]!r} is not installed on this node"
            )
        except Exception as error:
            self._failure = str(error)

    def call(self, method: str, *arguments: Any) -> Any:
        if self._failure is not None:
            raise RuntimeError(self._failure)
        return getattr(self._inner, method)(*arguments)
