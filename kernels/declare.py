"""Declaring a kernel: one decorator on the function that binds it."""

import hashlib
import inspect
import marshal
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from passport.kernels.backend import Call, Kernel, Run
from passport.kernels.workloads import WORKLOADS, Workload
from passport.model.classes import CLASSES, KernelClass, Problem, add_class, class_key
from passport.model.errors import UsageError, unknown
from passport.model.kernel import BUILT_IN_BACKENDS, USER_BACKEND, KernelSpec

DECLARED: dict[str, dict[tuple[str, str, str], Kernel]] = defaultdict(dict)  # by backend


def kernel[Bind: Callable[[Call], Run]](
    op: str, name: str, *, backend: str = "cpu", parameters: object = None, **facts: Any
) -> Callable[[Bind], Bind]:
    """Add a kernel to a built-in backend, `cpu` or `cuda`. `facts` are the fields of KernelSpec.

    The revision covers the function, the functions and constants of its package that it uses, and
    `parameters`: give there whatever else decides its speed.
    """

    if backend not in BUILT_IN_BACKENDS:
        raise unknown("backend", backend, BUILT_IN_BACKENDS)
    if op not in WORKLOADS:
        raise unknown("op", op, WORKLOADS)

    def declare(bind: Bind) -> Bind:
        text = "\n".join([repr(parameters), *_sources(bind, set())])
        spec = KernelSpec(
            name=name,
            op=op,
            # Told apart, since only a built-in kernel's wrong answer is the device's fault.
            backend=backend if bind.__module__.startswith("passport.") else USER_BACKEND,
            device_kind="gpu" if backend == "cuda" else "cpu",
            revision=hashlib.sha256(text.encode()).hexdigest()[:12],
            **facts,
        )
        DECLARED[backend][spec.backend, op, name] = Kernel(spec, bind)
        return bind

    return declare


def kernel_class(
    name: str,
    op: str,
    workload: Workload,
    *,
    reference_size: int,
    exponent: float = 1.0,
    throughput_unit: str = "Melements/s",
    work: Callable[[Problem], float] = lambda problem: problem.size / 1e6,
) -> None:
    """Add a class with one op. Time grows as size ** `exponent`; throughput is `work` over time."""
    if op in WORKLOADS and op not in getattr(CLASSES.get(class_key(name)), "ops", ()):
        raise UsageError(f"op {op!r} belongs to another class")
    add_class(
        KernelClass(class_key(name), (op,), "elements", reference_size, throughput_unit, work, exponent)
    )
    WORKLOADS[op] = workload


def _sources(function: Any, seen: set[Any]) -> Iterator[str]:
    seen.add(function)
    yield _source(function)
    package = function.__module__.partition(".")[0]
    scope = function.__globals__ | inspect.getclosurevars(function).nonlocals
    for name in (*_names(function.__code__), *function.__code__.co_freevars):
        used = scope.get(name)
        # numba keeps the Python function behind what it compiles.
        used = getattr(used, "py_func", None) or getattr(used, "__wrapped__", used)
        if isinstance(used, int | float | str):
            yield f"{name}={used!r}"
        elif isinstance(used, FunctionType) and used not in seen and used.__module__.startswith(package):
            yield from _sources(used, seen)


_TEXTS: dict[CodeType, str] = {}


def _source(function: FunctionType) -> str:
    code = function.__code__
    if code not in _TEXTS:
        try:
            _TEXTS[code] = inspect.getsource(code)
        except OSError:  # typed at a prompt
            _TEXTS[code] = marshal.dumps((code.co_code, code.co_consts), 2).hex()
    return _TEXTS[code]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
