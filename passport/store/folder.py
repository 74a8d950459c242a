"""Where the files lie. Names are relative, with `/`; a file is written whole, once, and never changed."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from passport.model.errors import StoreError

FORMAT = 1
SUFFIX = f".v{FORMAT}.parquet"


@contextlib.contextmanager
def reporting(action: str, root: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot {action} the store at {root}: {error}") from error


class LocalFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def entries(self, folder: str) -> list[str]:
        """The entries of a folder, less half-written ones."""
        with reporting("read", self):
            try:
                return sorted(name for name in os.listdir(self.root / folder) if not name.startswith("."))
            except FileNotFoundError:
                return []

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def local(self, names: Iterable[str]) -> list[str]:
        """Paths on this machine from which the files can be read."""
        return [f"{self.root}/{name}" for name in names]

    def lock_path(self, batch: str) -> Path:
        return self.root / "incoming" / batch / ".lock"

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        """Make files appear in order, durably. A full disk shows before the first one does."""
        drafts = {name: (self.root / name).with_name(f".{uuid.uuid4().hex}.tmp") for name in files}
        with reporting("write", self):
            try:
                for name, draft in drafts.items():
                    _make_folder(draft.parent)
                    with draft.open("wb") as file:
                        file.write(files[name])
                        file.flush()
                        os.fsync(file.fileno())
                for name, draft in drafts.items():
                    draft.replace(self.root / name)
                    _sync(draft.parent)
            except BaseException:
                for draft in drafts.values():
                    with contextlib.suppress(OSError):
                        draft.unlink()
                raise

    def delete(self, names: Iterable[str]) -> None:
        with reporting("write", self):
            for name in names:
                (self.root / name).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        with reporting("write", self), contextlib.suppress(FileNotFoundError):
            self.delete(f"{folder}/{name}" for name in sorted(os.listdir(self.root / folder), reverse=True))
            (self.root / folder).rmdir()


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
