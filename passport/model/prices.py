"""What nodes cost: dollars an hour, by instance type or by node."""

import csv
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path

from passport.model.errors import UsageError
from passport.model.files import read_text

type PriceList = Mapping[str, float] | str | os.PathLike[str]


def load_prices(given: PriceList) -> dict[str, float]:
    """Names are in lower case."""
    if isinstance(given, Mapping):
        entries = [("prices", str(name), price) for name, price in given.items()]
    elif isinstance(given, str | os.PathLike):
        entries = _read(Path(given))
    else:
        raise UsageError(f"prices must be a dict or the path of a CSV file, not {type(given).__name__}")
    prices: dict[str, float] = {}
    for where, name, price in entries:
        if not (isinstance(price, numbers.Real) and 0 < float(price) < math.inf):
            raise UsageError(f"{where}: the price of {name!r} must be a number above 0, not {price!r}")
        if prices.setdefault(name.strip().lower(), float(price)) != price:
            raise UsageError(f"{where}: {name!r} has two prices")
    if not prices:
        raise UsageError("the price list is empty")
    return prices


def _read(path: Path) -> list[tuple[str, str, float]]:
    entries = []
    lines = csv.reader(read_text(path).splitlines(), skipinitialspace=True)
    try:
        rows = [(lines.line_num, row) for row in lines if "".join(row).strip()]
    except csv.Error as error:
        raise UsageError(f"{path}: line {lines.line_num}: {error}") from error
    for place, (number, row) in enumerate(rows):
        where = f"{path}: line {number}"
        if len(row) < 2 or "".join(row[2:]).strip() or any(mark in row[0] for mark in ";\t"):
            raise UsageError(f"{where}: give a name, a comma and dollars an hour, such as g5.xlarge,1.006")
        text = row[1].strip().removeprefix("$")
        try:
            entries.append((where, row[0], float(text)))
        except ValueError:
            if place or any(map(str.isdigit, text)):  # else it is a header
                raise UsageError(f"{where}: {row[1]!r} is not a number such as 1.006") from None
    return entries
