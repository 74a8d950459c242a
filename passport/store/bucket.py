"""A store in S3. DuckDB reads copies of its files, so it needs neither an extension nor the credentials."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from pyarrow import fs

from passport.model.errors import StoreError
from passport.model.scratch import scratch_path
from passport.store.folder import LOCK, Hold, reporting

# S3 has no locks. A writer touches a file now and then, and gives its batch up long before another takes it.
RENEW_S, GIVE_UP_S, ABANDONED_S = 5.0, 30.0, 120.0
_THREADS = 16


def _folder_for_copies() -> tuple[Path, int]:
    """A new folder, locked while this process lives. Those that killed processes left are removed."""
    root = scratch_path() / "s3"
    root.mkdir(exist_ok=True)
    guard = _lock(root, fcntl.LOCK_EX)  # or a new folder could be removed before it is locked
    try:
        for other in root.iterdir():
            with contextlib.suppress(OSError):
                _remove(other, _lock(other))
        own = Path(tempfile.mkdtemp(dir=root))
        return own, _lock(own)
    finally:
        os.close(guard)


def _lock(folder: Path, how: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


class Bucket:
    def __init__(self, url: str) -> None:
        self._url, self._root = url, url.removeprefix("s3://")
        # Credentials are left to the library: the environment, ~/.aws, or the machine's role.
        self._fs = fs.S3FileSystem(
            endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
            connect_timeout=3,
            request_timeout=20,
        )
        self._copies, lock = _folder_for_copies()
        self._removal = weakref.finalize(self, _remove, self._copies, lock)

    def tidy(self) -> None:
        self._removal()

    def __str__(self) -> str:
        return self._url

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        with reporting(action, self):
            try:
                yield
            except OSError as error:  # some servers quote the key that they refuse
                text = str(error)
                for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
                    text = text.replace(os.environ.get(name) or name, name)
                raise OSError(text) from None

    def _list(self, folder: str) -> list[fs.FileInfo]:
        with self._reporting("read"):
            return self._fs.get_file_info(fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True))

    def entries(self, folder: str) -> list[str]:
        names = {info.base_name for info in self._list(folder)}
        if not folder and not names and self._lacks_bucket(bucket := self._root.partition("/")[0]):
            raise StoreError(f"cannot read the store at {self}: there is no bucket {bucket!r}")
        if folder in ("incoming", "summary"):  # or a long-lived reader's copies of these would pile up
            with contextlib.suppress(FileNotFoundError):
                for gone in set(os.listdir(self._copies / folder)) - names:
                    shutil.rmtree(self._copies / folder / gone, ignore_errors=True)
        return sorted(name for name in names if not name.startswith("."))

    def _lacks_bucket(self, bucket: str) -> bool:
        try:
            return self._fs.get_file_info(bucket).type == fs.FileType.NotFound
        except OSError:  # credentials that are limited to a prefix may not ask
            return False

    def _info(self, name: str) -> fs.FileInfo:
        with self._reporting("read"):
            return self._fs.get_file_info(f"{self._root}/{name}")

    def exists(self, name: str) -> bool:
        return self._info(name).is_file

    def local(self, names: Iterable[str]) -> list[str]:
        with self._reporting("read"), ThreadPoolExecutor(_THREADS) as threads:
            return list(threads.map(self._copy, names))

    def _copy(self, name: str) -> str:
        """Files never change, so a copy stays good. For one that is gone, the path leads nowhere."""
        path = self._copies / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(uuid.uuid4().hex)
            try:
                with self._fs.open_input_stream(f"{self._root}/{name}") as source:
                    draft.write_bytes(source.read_buffer())
                draft.replace(path)
            except OSError:
                if self.exists(name):
                    raise
        return str(path)

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        # A stream that an exception closes still publishes what it has. Ctrl-C reaches no other thread.
        with self._reporting("write"), ThreadPoolExecutor(1) as thread:
            for name, data in files.items():
                thread.submit(self._put, name, data).result()

    def _put(self, name: str, data: bytes | memoryview) -> None:
        with self._fs.open_output_stream(f"{self._root}/{name}") as target:
            target.write(data)
        (self._copies / name).unlink(missing_ok=True)

    def delete(self, names: Iterable[str]) -> None:
        with self._reporting("write"):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    self._fs.delete_file(f"{self._root}/{name}")

    def delete_folder(self, folder: str) -> None:
        with self._reporting("write"), contextlib.suppress(FileNotFoundError):
            self._fs.delete_dir(f"{self._root}/{folder}")

    def hold(self, batch: str, *, new: bool) -> Hold | None:
        name = f"incoming/{batch}/{LOCK}"
        if not new and (touched := self._info(name).mtime):
            self.write({".clock": b""})  # only the server's own clock tells the age of its files
            if self._info(".clock").mtime - touched < timedelta(seconds=ABANDONED_S):
                return None
        return _Lease(self, name)


class _Lease:
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._touched = time.time()  # the clock on the wall, which also runs while a laptop sleeps
        self._closed = threading.Event()
        bucket.write({name: b""})
        threading.Thread(target=self._renew, args=(bucket, name), name="passport-lease", daemon=True).start()

    @property
    def lasts(self) -> bool:
        if time.time() - self._touched > GIVE_UP_S:
            self.close()
        return not self._closed.is_set()

    def close(self) -> None:
        self._closed.set()

    def _renew(self, bucket: Bucket, name: str) -> None:
        while not self._closed.wait(RENEW_S) and self.lasts:
            with contextlib.suppress(StoreError):
                began = time.time()
                bucket.write({name: b""})
                if self.lasts:
                    self._touched = began
