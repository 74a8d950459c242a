"""What benches found that functions take, for an estimator to start from."""

from collections.abc import Iterable, Mapping
from typing import Any

from passport.cost.profile import Profile
from passport.cost.work import Work

Row = Mapping[str, Any]  # of queries/benched_times.sql


class Benched:
    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._rows: dict[tuple[Any, ...], dict[str, list[Row]]] = {}  # by function, and device
        for row in rows:
            key = _key(row["function"], row["code_hash"], row["kernel_class"], row["dtype"], row["threads"])
            self._rows.setdefault(key, {}).setdefault(row["device_id"], []).append(row)

    def knows(self, work: Work) -> bool:
        return bool(self._by_device(work))

    def _by_device(self, work: Work) -> dict[str, list[Row]]:
        return self._rows.get(
            _key(work.function, work.code_hash, work.kernel_class, work.dtype, work.cores), {}
        )

    def rows(self, work: Work, profile: Profile, *, may_borrow: bool) -> list[Row]:
        """The device's own; else, if it may borrow, those of a device of its model."""
        found = self._by_device(work)
        alike = (rows for rows in found.values() if rows[0]["device_model"] == profile.device_model)
        return found.get(profile.device_id) or (next(alike, []) if may_borrow else [])


def _key(function: str, code_hash: str, *rest: Any) -> tuple[Any, ...]:
    """Without the module's name: a file is `work` to `passport bench`, and `__main__` when it is run."""
    return function.rpartition(".")[2] if code_hash else function, code_hash, *rest
