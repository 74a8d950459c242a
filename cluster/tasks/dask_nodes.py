"""In a lane: one task of a Dask graph. It lies apart from the adapter, which imports all of the Fleet."""

from collections.abc import Hashable
from types import GeneratorType
from typing import Any


def run_node(node: Any, keys: tuple[Hashable, ...], *values: Any) -> Any:
    result = node(dict(zip(keys, values, strict=True)))
    return iter(list(result)) if type(result) is GeneratorType else result  # a generator can't be pickled
