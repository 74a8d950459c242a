"""In a lane: one task of a Dask graph. It lies apart from the adapter, which imports all of the Fleet."""

from collections.abc import Hashable
from typing import Any


def run_node(node: Any, keys: tuple[Hashable, ...], *values: Any) -> Any:
    return node(dict(zip(keys, values, strict=True)))
