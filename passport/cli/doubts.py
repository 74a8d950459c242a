"""The legend of the column `doubt`."""

from collections.abc import Iterable

from passport.cli.options import note

_MEANINGS = {
    "shared": "another process used the device meanwhile, so it may be faster than it looked",
    "unsteady": "its timings varied by over 20%, or there were fewer than three",
    "old": "it was measured over a week ago",
}


def explain_doubts(doubts: Iterable[str | None]) -> None:
    """A line for each doubt that a table shows."""
    shown = {word for doubt in doubts if doubt for word in doubt.split(", ")}
    for word, meaning in _MEANINGS.items():
        if word in shown:
            note(f'The doubt "{word}": {meaning}.')
