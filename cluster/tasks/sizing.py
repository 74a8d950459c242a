"""A call's size and dtype, and the name under which its cost is remembered."""

import contextlib
import functools
import hashlib
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from passport.cluster.tasks.failures import add_note
from passport.cluster.tasks.shapes import Largest
from passport.cost import Work
from passport.model.errors import UsageError

Size = Callable[..., float] | float | None
_DTYPES = {"float64": "float64", "complex128": "float64", "float16": "float16", "bfloat16": "bfloat16"}


class Sizing(NamedTuple):
    """What a task declared."""

    blank: Work  # all that does not depend on the arguments
    size: Size
    dtype: str | None

    def declared(self, args: Sequence[Any], kwargs: Mapping[str, Any], real: bool) -> Any:
        """Calls the user's function. Unless the arguments are `real`, it may well fail on a stand-in."""
        if not callable(self.size):
            return self.size
        try:
            return self.size(*args, **kwargs)
        except Exception as error:
            if not real:
                return None
            add_note(error, f"in the size function of {self.blank.function}")
            raise

    def work(self, size: Any, largest: Largest | None) -> Work:
        """One call's Work. `size` is what the task declared; without it, the largest array decides."""
        if size is not None and not is_size(size):
            raise UsageError(f"the size of {self.blank.function} must be a number from 0, not {size!r}")
        if size is None and largest is not None:
            size = _size_in_unit(self.blank.kernel_class, largest[0])
        if size is None:
            return self.blank
        dtype = self.dtype or _DTYPES.get(largest[1] if largest else "", "float32")
        return Work._make((*self.blank[:3], dtype, float(size), *self.blank[5:]))


def is_size(size: Any) -> bool:
    return isinstance(size, numbers.Real) and 0 <= float(size) < 1e30


def _size_in_unit(kernel_class: str | None, shape: tuple[int, ...]) -> float:
    elements = math.prod(shape)
    if kernel_class == "dense_linear":
        return math.sqrt(elements)
    if kernel_class == "all_pairs":
        return max(shape)
    return elements


def identify(function: Callable[..., Any]) -> tuple[str, str]:
    """A name and a hash of the code, under which what the function costs is remembered."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__wrapped__", None) or _decorated_by(function) or function
    named = function if hasattr(function, "__qualname__") else type(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = getattr(function, "__name__", None) if isinstance(function, np.ufunc) else named.__qualname__
    name = f"{getattr(named, '__module__', None) or 'builtins'}.{name}"
    return name.encode(errors="backslashreplace").decode(), hash_code(code) if code else ""  # for Arrow


def _decorated_by(wrapper: Any) -> Any:
    """A decorator without `functools.wraps` gives all its functions one name. This finds the real one."""
    pending, seen = [wrapper], set()
    while pending:
        if isinstance(function := pending.pop(), FunctionType) and function not in seen:
            seen.add(function)
            bound = function.__globals__.get(function.__name__)  # the wrapper, or a task made of it
            if function is not wrapper and (
                bound is wrapper or getattr(bound, "__wrapped__", None) is wrapper
            ):
                return function
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is still empty
                    pending.append(cell.cell_contents)
    return None


@functools.lru_cache(4096)
def hash_code(code: CodeType) -> str:
    # A set's order differs from one process to the next.
    constants = [
        hash_code(c) if isinstance(c, CodeType) else sorted(map(repr, c)) if isinstance(c, frozenset) else c
        for c in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:12]
