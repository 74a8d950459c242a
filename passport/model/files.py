"""Reading and writing the files that people name, with errors that name the file and the place."""

import os
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from passport.model.errors import PassportError, UsageError


def read_bytes(path: Path, most_bytes: int) -> bytes:
    with explaining(path):
        if path.stat().st_size > most_bytes:
            raise UsageError(f"{path}: such a file may hold {most_bytes // 2**20} MiB at most")
        return path.read_bytes()


def read_text(path: Path) -> str:
    with explaining(path):
        return read_bytes(path, 2**20).decode("utf-8-sig")


def write_file(path: Path, data: bytes) -> None:
    """Whole or not at all, also with several writers. A file keeps its mode, and a link its target."""
    try:
        if path.exists() and not path.is_file():  # a device, such as /dev/stdout, cannot be replaced
            path.write_bytes(data)
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            draft.touch(target.stat().st_mode & 0o777 if target.exists() else 0o666)
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)  # the umask took some of it
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PassportError(f"cannot write {path}: {error.strerror}") from error


def read_toml(path: Path) -> dict[str, Any]:
    with explaining(path):
        return tomllib.loads(read_text(path))


@contextmanager
def explaining(source: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(f"{source}: not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror or error}") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{source}: {error}") from error
    except RecursionError as error:
        raise UsageError(f"{source}: it is nested too deeply") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in first["loc"])
        message = first["msg"].removeprefix("Value error, ")
        raise UsageError(": ".join(filter(None, (str(source), place, message)))) from error
    except ValueError as error:
        if "integer string conversion" not in str(error):
            raise
        raise UsageError(f"{source}: it has a number with too many digits") from error
