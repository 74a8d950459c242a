"""Exact answers from the newest measurements. Nothing here is interpolated."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from passport.model.classes import size_class
from passport.model.errors import unknown

# What each criterion minimises.
_CRITERIA: dict[str, Any] = {
    "fastest": lambda e: (e.latency_s, e.max_rel_error),
    "most_accurate": lambda e: (e.max_rel_error, e.latency_s),
    "balanced": lambda e: e.latency_s * (1 + 100 * e.max_rel_error),
}


class Entry(NamedTuple):
    op: str
    dtype: str
    size: int
    m: int | None
    k: int | None
    n: int | None
    device_id: str  # the device that was measured
    backend: str
    kernel: str
    revision: str
    threads: int
    latency_s: float
    spread_s: float
    max_rel_error: float
    estimated: bool = False  # lent by another device of the same model and driver
    doubt: str | None = None  # as in the view `fastest`
    low_s: float = 0.0  # where the true latency may lie
    high_s: float = math.inf


class Oracle:
    def __init__(self, entries: Iterable[Entry], devices: Iterable[Mapping[str, Any]]) -> None:
        """`devices` are rows of the view of that name."""
        self._devices = {row["device_id"]: row for row in devices}
        self._by_key: dict[tuple[Any, ...], list[Entry]] = {}
        for e in entries:
            key = e.op, e.dtype, size_class(e.size), e.backend, e.kernel, e.revision
            self._by_key.setdefault(key, []).append(e)

    def lookup(
        self,
        op: str,
        dtype: str,
        size: int,
        backend: str,
        kernel: str,
        revision: str,
        *,
        device_id: str | None = None,
        threads: int | None = None,
    ) -> Entry | None:
        """What was measured in that size class; None if nothing was. Oblong matrix products are left out.

        Without a device, the quickest usable one. A device that was never probed gets the middle entry of
        those of its model and driver, marked `estimated`.
        """
        found = [
            e
            for e in self._by_key.get((op, dtype, size_class(size), backend, kernel, revision), ())
            if threads in (None, e.threads) and e.m == e.k and (op == "gemv" or e.k == e.n)
        ]

        def order(e: Entry) -> tuple[Any, ...]:
            return abs(math.log(e.size / max(size, 1))), e.latency_s, e.device_id, e.threads

        if device_id is None:
            usable = list(filter(self._is_usable, found))
            return _with_ties(min(usable, key=order), usable) if usable else None
        device = self._devices.get(device_id)
        if device is None or device["last_ok_at"]:
            return min((e for e in found if e.device_id == device_id), key=order, default=None)
        lenders = set(self.equivalents(device_id))
        lent = [e for e in found if e.device_id in lenders and e.threads <= (device["cores"] or 0)]
        best = sorted({e.device_id: e for e in sorted(lent, key=order, reverse=True)}.values(), key=order)
        return best[len(best) // 2]._replace(estimated=True) if best else None

    def equivalents(self, device_id: str) -> list[str]:
        """The other healthy devices of its model and driver."""
        own = self._devices[device_id]
        return sorted(
            id_
            for id_, row in self._devices.items()
            if id_ != device_id
            and row["state"] == "healthy"
            and all(row[name] == own[name] for name in ("device_model", "driver_version"))
        )

    def winners(self, criterion: str = "fastest") -> list[Entry]:
        """For each problem, the best cell of any usable device: "fastest", "most_accurate" or "balanced"."""
        score = _CRITERIA.get(criterion.lower().replace(" ", "_").replace("-", "_"))
        if score is None:
            raise unknown("criterion", criterion, _CRITERIA)
        problems: dict[tuple[Any, ...], list[Entry]] = {}
        for e in (e for group in self._by_key.values() for e in group if self._is_usable(e)):
            problems.setdefault(tuple(part or 0 for part in e[:6]), []).append(e)
        groups = (problems[key] for key in sorted(problems))
        return [_with_ties(min(group, key=lambda e: (score(e), e[6:11])), group, score) for group in groups]

    def _is_usable(self, entry: Entry) -> bool:
        return self._devices[entry.device_id]["usable"]


def _with_ties(best: Entry, rivals: list[Entry], score: Any = _CRITERIA["fastest"]) -> Entry:
    """Marked if another device could be as good, given the noise."""
    worst = score(best._replace(latency_s=best.high_s))
    others = (e for e in rivals if e.device_id != best.device_id and e[:6] == best[:6])
    # Of each device only its best entry, which is the last to be written.
    for e in {e.device_id: e for e in sorted(others, key=score, reverse=True)}.values():
        if score(e._replace(latency_s=e.low_s)) <= worst:
            return best._replace(doubt=", ".join(filter(None, ["tie", best.doubt])))
    return best
