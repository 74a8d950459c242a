"""Arguments that take one name or several."""

from collections.abc import Iterable


def listed(names: Iterable[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
