"""Has a device changed? Plain functions of data: no I/O, no clock."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from passport.drift.changes import Change, find_changes

__all__ = ["Change", "find_changes"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'passport.drift' has no attribute {name!r}")
    from passport.drift import changes  # loads numba, which judging a quiet sweep does not need

    return getattr(changes, name)
