"""Likely causes: what else changed in a device's passport when its speed changed."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]  # of the view `passports`

# Column -> its name, and the share by which it must leave its usual range. In the order of likely causes.
_FALLING = {
    "pcie_width": ("PCIe width", 0),
    "pcie_generation": ("PCIe generation", 0),
    "power_limit_w": ("power limit", 0.02),
    "max_clock_mhz": ("highest clock", 0.02),
    "clock_mhz": ("clock", 0.04),
    "memory_clock_mhz": ("memory clock", 0.02),
}
_RISING = {
    "ecc_uncorrected": ("uncorrected ECC errors", 0),
    "remapped_rows": ("remapped rows", 0),
    "ecc_corrected": ("corrected ECC errors", 0.5),
    "temperature_c": ("temperature", 0.12),
}
_EXACT = {"cpu_quota": "CPU quota", "cores": "usable cores", "driver_version": "driver", "node": "node"}


def evidence(before: Sequence[Row], after: Row) -> list[str]:
    """How `after` differs from all the passports `before`, which are oldest first."""
    if not before:
        return []
    found, last = [], before[-1]
    for column, name in _EXACT.items():
        # A check does not know a CPU's cores and quota.
        known = column in ("driver_version", "node") or (last["cores"] and after["cores"])
        if known and last[column] != after[column]:
            found.append(_moved(name, last[column], after[column]))
    usual = {reason for row in before for reason in row["throttle_reasons"] or ()}
    found += [f"throttled: {reason}" for reason in after["throttle_reasons"] or () if reason not in usual]
    old, new = dict(last["versions"] or {}), dict(after["versions"] or {})
    found += [
        _moved(name, old[name], new[name]) for name in sorted(old.keys() & new) if old[name] != new[name]
    ]
    for readings, sign in ((_FALLING, -1), (_RISING, 1)):
        for column, (name, share) in readings.items():
            past, now = [row[column] for row in before if row[column] is not None], after[column]
            if (
                past
                and now is not None
                and sign * now > max(sign * value for value in past) * (1 + sign * share)
            ):
                found.append(_moved(name, statistics.median_low(past), now))
    return found


def _moved(name: str, old: Any, new: Any) -> str:
    return f"{name} " + " → ".join(
        "none" if v is None else f"{v:g}" if isinstance(v, float) else str(v) for v in (old, new)
    )
