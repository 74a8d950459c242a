"""Every error that Passport raises on purpose."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class PassportError(Exception):
    """The base class. Its message is written for the user."""


class UsageError(PassportError, ValueError):
    """The caller asked for something that does not exist or makes no sense."""


class QueryError(UsageError):
    """A SQL query was refused or failed."""


class StoreError(PassportError):
    """The store cannot be read or written."""


class ClusterError(PassportError):
    """The Ray cluster cannot be reached, or cannot do what was asked."""


class PlacementError(UsageError):
    """No device can run the task."""


class MissingLibraryError(PassportError, ImportError):
    """An optional library is not installed, or is too old."""


class TaskLostError(PassportError):
    """A task's lane, node or result was lost, and it may not run again."""


class TaskTimeoutError(PassportError, TimeoutError):
    """A task ran longer than its `timeout`."""


class TaskError(PassportError):
    """Stands in for a task's exception that could not be carried to the caller."""


def unknown(what: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the nearest valid one."""
    choices = sorted(valid)
    nearest = get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Known: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}" if choices else ""
    return UsageError(f"unknown {what} {name!r}.{hint}{listing}")


def match_id(name: str, ids: Collection[str], what: str = "device", also: Iterable[str] = ()) -> str:
    """The id itself, or the only one that starts so. `also` are further names to suggest."""
    matches = [name] if name in ids else [id_ for id_ in ids if name and id_.lower().startswith(name.lower())]
    if not matches:
        raise unknown(what, name, {*ids, *also})
    if len(matches) > 1:
        raise UsageError(f"{name!r} fits {len(matches)} names: {', '.join(sorted(matches)[:6])}")
    return matches[0]


def one_line(error: BaseException) -> str:
    """An exception in a form fit for a `reason` column."""
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, PassportError) else f"{type(error).__name__}: {text}"
