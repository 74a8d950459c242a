"""Annotations may name what only a type checker imports. Pickling a function evaluates them."""

from types import FunctionType
from typing import Any


def make_readable(function: Any) -> None:
    """Turn annotations that cannot be evaluated into text, which `typing.get_type_hints` reads as well."""
    if type(function) is FunctionType:
        try:
            function.__annotations__  # noqa: B018
        except Exception:
            from annotationlib import Format, get_annotations

            function.__annotations__ = get_annotations(function, format=Format.STRING)
