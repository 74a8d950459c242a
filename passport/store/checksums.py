"""A checksum over each whole file. DuckDB verifies none of Parquet's own, and reads a flipped bit as data.

It stands in the file's metadata, and is computed with zeros in its place. Files that were written without one
have theirs in a list beside them, once a writer has verified them by their pages.
"""

import json
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from passport.store.folder import Folder
from passport.store.layout import DamageError, new_name

KEY, BLANK = "passport.checksum", "crc32:00000000"
_LISTS = "checksums"
_DIGITS = 8
_TRUSTED_S, _MOST_TRUSTED = 600, 100_000
_ALONE = 16  # fewer files are not worth threads
_verified: dict[tuple[Any, ...], float] = {}  # by a file's path and status: when


def _place(data: bytes | bytearray) -> int | None:
    """Of the digits, which only the footer can hold."""
    footer = max(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), 0)
    key = data.rfind(KEY.encode(), footer)
    at = data.find(BLANK[:-_DIGITS].encode(), key) if key >= 0 else -1
    return at + len(BLANK) - _DIGITS if at >= 0 else None


def _checksum(data: bytes | bytearray, place: int | None) -> bytes:
    if place is None:
        return b"%08x" % zlib.crc32(data)
    before = zlib.crc32(memoryview(data)[:place])
    return b"%08x" % zlib.crc32(b"0" * _DIGITS + data[place + _DIGITS :], before)


def sealed(data: bytearray) -> memoryview:
    """For a file whose metadata has BLANK under KEY."""
    place = _place(data)
    assert place is not None
    data[place : place + _DIGITS] = _checksum(data, place)
    return memoryview(data)


def verify(folder: Folder, names: Sequence[str], paths: Sequence[str]) -> None:
    unsealed = _check_all(folder, names, paths)
    listed = _listed(folder) if unsealed else {}
    for name, (path, checksum, identity) in unsealed.items():
        if listed.get(name) != checksum:
            _verify_pages(folder, name, path)
            if name in listed:
                raise DamageError(f"{folder}/{name}", "its checksum is wrong")
        _trust(identity)


def _trust(identity: tuple[Any, ...]) -> None:
    if time.time_ns() - identity[-1] > 10**9:  # or another write could leave its status as it is
        _verified[identity] = time.monotonic()


def list_unsealed(folder: Folder, names: Sequence[str]) -> None:
    """Verifying a file by its pages takes many times as long, so do that once. Damaged ones are left out."""
    listed, found = _listed(folder), {}
    for name in names:
        try:
            for path, checksum, _ in _check_all(folder, [name], folder.local([name]), trust=False).values():
                if name not in listed:
                    _verify_pages(folder, name, path)
                    found[name] = checksum
        except DamageError:
            continue
    if found:
        folder.write({f"{_LISTS}/{new_name()}.json": json.dumps(found).encode()})


def forget() -> None:
    """A bit can flip on a disk with no change to the file's status."""
    _verified.clear()


def _check_all(
    folder: Folder, names: Sequence[str], paths: Sequence[str], trust: bool = True
) -> dict[str, tuple[str, str, tuple[Any, ...]]]:
    """Returns those that hold no checksum, each with its path, present checksum and status."""
    now, unsealed = time.monotonic(), {}
    if len(_verified) > _MOST_TRUSTED:
        forget()

    def check(name: str, path: str) -> None:
        try:
            status = os.stat(path)
            identity = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if trust and identity in _verified and now - _verified[identity] < _TRUSTED_S:
                return
            data = Path(path).read_bytes()
        except OSError as error:
            raise DamageError(f"{folder}/{name}", error.strerror or str(error)) from error
        checksum = _checksum(data, place := _place(data))
        if place is None:
            unsealed[name] = path, checksum.decode(), identity
        elif data[place : place + _DIGITS] != checksum:
            raise DamageError(f"{folder}/{name}", "its checksum is wrong")
        else:
            _trust(identity)

    if len(names) < _ALONE:
        list(map(check, names, paths))
    else:
        from concurrent.futures import ThreadPoolExecutor  # a quick query should not wait for this

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            list(threads.map(check, names, paths))
    return unsealed


def _listed(folder: Folder) -> dict[str, str]:
    listed = {}
    for path in folder.local(f"{_LISTS}/{name}" for name in folder.entries(_LISTS)):
        try:
            listed.update(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError, TypeError):  # its files are then verified by their pages
            continue
    return listed


def _verify_pages(folder: Folder, name: str, path: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            file.read(use_threads=False)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DamageError(f"{folder}/{name}", str(error)) from error
