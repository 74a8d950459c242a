"""Where the files lie. Names are relative, with `/`; a file is written whole, once, and never changed."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from passport.model.errors import StoreError

FORMAT = 1
SUFFIX = f".v{FORMAT}.parquet"
LOCK = ".lock"


@contextlib.contextmanager
def reporting(action: str, root: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot {action} the store at {root}: {error}") from error


class Hold(Protocol):
    """On an incoming batch. While it lasts, no other writer takes the batch for abandoned."""

    @property
    def lasts(self) -> bool: ...

    def close(self) -> None: ...


class Folder(Protocol):
    """Its `str` is where it is, and holds no credentials."""

    def entries(self, folder: str) -> list[str]:
        """Sorted, and without half-written ones."""

    def exists(self, name: str) -> bool: ...

    def local(self, names: Iterable[str]) -> list[str]:
        """Paths on this machine from which the files can be read."""

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        """Make files appear in order, durably."""

    def delete(self, names: Iterable[str]) -> None: ...

    def delete_folder(self, folder: str) -> None: ...

    def tidy(self) -> None:
        """Remove what it keeps on this machine, ahead of a process's end that runs no clean-up."""

    def hold(self, batch: str, *, new: bool) -> Hold | None:
        """None if a live writer has it, or it is gone."""


def open_folder(location: str) -> Folder:
    if location.startswith("s3://"):
        from passport.store.bucket import Bucket

        return Bucket(location)
    return LocalFolder(Path(location))


class _Lock(NamedTuple):
    file: IO[str]
    lasts: bool = True  # the system ends it with its process, and not before

    def close(self) -> None:
        self.file.close()


class LocalFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def entries(self, folder: str) -> list[str]:
        with reporting("read", self):
            try:
                return sorted(name for name in os.listdir(self.root / folder) if not name.startswith("."))
            except (FileNotFoundError, NotADirectoryError):  # a stray file, such as Thumbs.db
                if folder or not self.root.exists():
                    return []
                raise

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def local(self, names: Iterable[str]) -> list[str]:
        return [f"{self.root}/{name}" for name in names]

    def tidy(self) -> None:
        """It keeps nothing."""

    def hold(self, batch: str, *, new: bool) -> Hold | None:
        path = self.root / "incoming" / batch / LOCK
        with reporting("write", self):
            if new:
                _make_folder(path.parent)
            try:
                file = path.open("a")
            except FileNotFoundError:
                return None
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                return None
        return _Lock(file)

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        """A full disk shows before the first file does."""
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
        shutil.rmtree(self.root / folder, ignore_errors=True)  # what stays is removed by the next writer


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
