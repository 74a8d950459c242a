"""Tables for people. A column's name tells its heading and its unit: `latency_s` is "latency", in "79 ms"."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from passport.model import units

Writer = Callable[[float], str]

# The first pattern that fits a whole name gives its heading, and the way to write its numbers.
_RULES: tuple[tuple[str, str, Writer], ...] = (
    (r"age_s", "age", units.format_age),
    (r"(.*)bytes_per_s", r"\1speed", lambda value: units.format_rate(value, "B/s")),
    (r"(.*)gflop_per_s", r"\1speed", lambda value: units.format_rate(value, "GFLOP/s")),
    (r"(.*)gflop_per_j", r"\1per joule", lambda value: units.format_rate(value, "GFLOP")),
    (r"(.+)_per_s", r"\1 per second", units.format_number),
    (r"(.+)_s", r"\1", units.format_seconds),
    (r"(.+)_bytes", r"\1", units.format_bytes),
    (r"(.+)_w", r"\1", "{:.0f} W".format),
    (r"(.+)_c", r"\1", "{:.0f} °C".format),
    (r"(.+)_mhz", r"\1", "{:.0f} MHz".format),
    (r"(.*size)", r"\1", units.format_size),
    (r"vs_(.+)", r"of \1", units.format_share),
    (r"rel_score", "of fastest", units.format_share),
    (r"(.*)ratio", r"\1change", units.format_change),
    (r"(?:device_(?=model|kind)|kernel_(?=class))(.+)", r"\1", units.format_number),
    (r"(.+?)(?:_id|_at)?", r"\1", units.format_number),
)
_GPU_UUID = re.compile(r"((?:GPU|MIG)-[0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Column(NamedTuple):
    heading: str
    texts: list[str]  # one for each row
    numeric: bool = False  # so it is best aligned on the right


@cache
def _rule(name: str) -> tuple[str, Writer]:
    for pattern, heading, write in _RULES:
        if match := re.fullmatch(pattern, name):
            return match.expand(heading).replace("_", " "), write
    return name, units.format_number


def heading_of(name: str) -> str:
    return _rule(name)[0]


def text_of(name: str, value: Any, unit: str | None = None) -> str:
    """A value of the column `name`. `unit` is for a number whose name does not tell it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, numbers.Real):
        return units.format_rate(float(value), unit) if unit else _rule(name)[1](float(value))
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return units.format_time(value) if isinstance(value, datetime) else str(value)


def columns_for_people(
    records: Sequence[Mapping[str, Any]], shown: Sequence[str], headings: Mapping[str, str] | None = None
) -> list[Column]:
    """The columns `shown`, less those that are empty. A column `x` takes its unit from `x_unit`, if any.

    `headings` overrides those that the names give.
    """
    columns = []
    for name in shown:
        if name.endswith("_unit") and name.removesuffix("_unit") in shown:
            continue
        texts = [text_of(name, row.get(name), row.get(f"{name}_unit")) for row in records]
        if any(texts):
            numeric = any(type(row.get(name)) in (int, float) for row in records)
            heading = (headings or {}).get(name, heading_of(name))
            columns.append(Column(heading, short_ids(texts) if name == "device_id" else texts, numeric))
    return columns


def short_ids(device_ids: Sequence[str]) -> list[str]:
    """A GPU's UUID is cut to its first group, unless two share that. Commands take the start of an id."""
    starts = {id_: match[1] for id_ in device_ids if (match := _GPU_UUID.fullmatch(id_))}
    uses = Counter(starts.values())
    return [starts[id_] if uses[starts.get(id_, "")] == 1 else id_ for id_ in device_ids]
