"""Sizes, durations and rates, as people type and read them."""

import math
import re
from collections.abc import Sequence
from datetime import datetime

from passport.model.errors import UsageError

MAX_SIZE = 2**62
_SIZE = re.compile(
    r"(?P<base>\d{1,19})(?:\^|\*\*)(?P<power>\d{1,2})|(?P<number>\d+\.?\d*(?:e\+?\d{1,2})?)(?P<unit>[kmg]i?)?"
)
_FACTORS = {None: 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_MAX_DURATION_S = 100 * 365 * 86400
_SPAN = re.compile(r"(\d+\.?\d*|\.\d+)([a-z]+)")
_SECONDS = {
    unit: seconds
    for units, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
        ("y year years", 365 * 86400),
    )
    for unit in units.split()
}
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")
_SCALABLE = re.compile(r"([kMGTPE]?)((?:B|FLOP|pairs|samples|elements)(?:/s)?)")


def parse_size(text: str | float) -> int:
    """`4096`, `100,000`, `1e6`, `2^20`, `4M` (decimal) or `4Mi` (binary)."""
    compact = str(text).lower().replace("_", "").replace(" ", "")
    match = _SIZE.fullmatch(compact.replace(",", "") if _THOUSANDS.fullmatch(compact) else compact)
    value = 0.0
    if match and match["base"]:
        value = int(match["base"]) ** int(match["power"])
    elif match:
        value = round(float(match["number"]) * _FACTORS[match["unit"]], 6)
    if not 1 <= value <= MAX_SIZE or value != int(value):
        raise UsageError(f"{text!r} is not a size: write a whole number from 1, like 4096, 1e6, 2^20 or 4M")
    return int(value)


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `1.5h`, `1h30m` or `2 weeks`. A bare number is refused: its unit would be a guess."""
    compact = text.lower().replace(" ", "")
    parts = _SPAN.findall(compact)
    if "".join(map("".join, parts)) == compact and all(unit in _SECONDS for _, unit in parts):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
        if 0 < seconds <= _MAX_DURATION_S:
            return seconds
    raise UsageError(f"{text!r} is not a duration: write it with a unit, like 90s, 15m, 1h or 30d")


def format_number(value: float) -> str:
    """Three significant digits, or all whole ones: `0.0592`, `79.3`, `4180`, `12,500`."""
    if not 999.5 <= abs(value) < 1e15:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 9999.5 else f"{value:.0f}"


def format_size(size: float) -> str:
    """A problem's size, as `parse_size` reads it back: `2048`, `2^26`, `100,000`."""
    whole = round(size)
    if whole < 10_000:
        return str(whole)
    return f"2^{whole.bit_length() - 1}" if whole.bit_count() == 1 else f"{whole:,}"


def _scaled(value: float, units: Sequence[tuple[str, float]]) -> str:
    """In the first of the units that it fills once it is rounded."""
    unit, scale = next((each for each in units if abs(value) / each[1] >= 0.9995), units[-1])
    return f"{format_number(value / scale)} {unit}"


def format_seconds(seconds: float) -> str:
    """Such as `79.3 ms` or `5 min`."""
    return _scaled(seconds, _TIME_UNITS) if seconds and math.isfinite(seconds) else f"{seconds:g} s"


def format_bytes(size_bytes: float) -> str:
    """Such as `80 GiB`. Memory comes in powers of two."""
    return _scaled(size_bytes, [*((f"{p}iB", 1024 ** (5 - i)) for i, p in enumerate("PTGMK")), ("B", 1)])


def format_rate(value: float, unit: str) -> str:
    """With the prefix that suits it: 51000 `GFLOP/s` is `51 TFLOP/s`. A plugin's own unit stays as it is."""
    match = _SCALABLE.fullmatch(unit)
    if not (match and value and math.isfinite(value)):
        return f"{format_number(value)} {unit}".rstrip()
    units = [(prefix + match[2], 1000**power) for power, prefix in enumerate(_PREFIXES)]
    return _scaled(value * 1000 ** _PREFIXES.index(match[1]), units[::-1])


def format_share(share: float) -> str:
    """Such as `59%` or `0.5%`."""
    return f"{share * 100:.2g}%" if 0.0001 <= abs(share) < 0.1 else f"{share:.0%}"


def format_change(ratio: float) -> str:
    """A new time over an old one: `1.6× slower`, `1.02× faster` or `same`."""
    factor = format_number(max(ratio, 1 / ratio if ratio else math.inf))
    return "same" if factor == "1" else f"{factor}× {'slower' if ratio > 1 else 'faster'}"


def format_age(seconds: float) -> str:
    """Rounded down to a whole unit: `40 s`, `3 h`, `20 days`."""
    if seconds >= 86400:
        return counted(int(seconds // 86400), "day")
    unit, scale = next((each for each in _TIME_UNITS[1:3] if seconds >= each[1]), ("s", 1))
    return f"{max(int(seconds // scale), 0)} {unit}"


def format_time(moment: datetime) -> str:
    """Local time, with its age once that is a day or more: `2027-01-10 09:28 (20 days ago)`."""
    local = moment.astimezone()
    age_s = (datetime.now(local.tzinfo) - local).total_seconds()
    return f"{local:%Y-%m-%d %H:%M}" + (f" ({format_age(age_s)} ago)" if age_s >= 86400 else "")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as `1 node` or `1,000 nodes`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(items: Sequence[object], most: int = 8) -> str:
    """Such as `a, b and 3 more`."""
    return ", ".join(map(str, items[:most])) + f" and {len(items) - most} more" * (len(items) > most)
