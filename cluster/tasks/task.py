"""`@passport.task`: what a function tells the scheduler about itself."""

import copy
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from passport.cluster.tasks.shipping import Shipper, identify
from passport.cost import Source, Work
from passport.model.classes import find_class, find_dtype
from passport.model.errors import UsageError, unknown

ARRAYS = ("cupy", "torch", "numpy")
DEFAULT_RETRIES = 3
Programs = dict[str, tuple[Any, Any, str]]  # by kind of device
_DTYPES = {"float64": "float64", "complex128": "float64", "float16": "float16", "bfloat16": "bfloat16"}
_KEEP: Any = object()


class Task:
    """Calling one runs it here and now. `Fleet.submit` runs it where it finishes soonest."""

    def __init__(
        self,
        function: Callable[..., Any],
        kernel_class: str | None = None,
        *,
        devices: Iterable[str] | str = ("cpu",),
        size: Callable[..., float] | float | None = None,
        dtype: str | None = None,
        setup: Callable[[str], Any] | None = None,
        arrays: str = "cupy",
    ) -> None:
        kinds = [devices] if isinstance(devices, str) else list(devices)
        for kind in kinds or [None]:  # type: ignore[list-item]
            if kind not in ("cpu", "gpu"):
                raise unknown("kind of device", kind, ("cpu", "gpu"))
        if arrays not in ARRAYS:
            raise unknown("kind of array", arrays, ARRAYS)
        if (
            not callable(function)
            or inspect.iscoroutinefunction(function)
            or inspect.isgeneratorfunction(function)
        ):
            raise UsageError(f"a task is a plain function that returns its result, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.kernel_class = find_class(kernel_class).name if kernel_class else None
        self.size = size
        self.dtype = find_dtype(dtype) if dtype else None
        self.arrays = arrays
        self.device: str | None = None
        self.num_cpus = 1
        self.memory = 0
        self.retries = DEFAULT_RETRIES
        self._variants = dict.fromkeys(kinds, function)  # shared with the copies that `options` makes
        self._setup = setup
        self._local: list[Any] = []  # what setup gave in this process
        self._shippers: dict[int, Shipper] = {}
        self._shipped_setup: list[Any] = []
        self._blank: tuple[int, Work] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._setup and not self._local:
            self._local.append(self._setup("cpu"))
        return self.function(*self._local, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local": [], "_shippers": {}, "_shipped_setup": []}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _blank=None)
        return twin

    def gpu(self, variant: Callable[..., Any]) -> Self:
        """A decorator: use this function when the task runs on a GPU."""
        self._variants["gpu"] = variant
        self._blank = None
        return self

    def options(
        self, *, device: str | None = _KEEP, num_cpus: int = _KEEP, memory: int = _KEEP, retries: int = _KEEP
    ) -> Self:
        """A copy that is forced to "cpu", "gpu" or a device's id, takes several cores, needs so many bytes on
        its device, or is run again so many times after a fault."""
        twin = copy.copy(self)
        if device is not _KEEP:
            twin.device = device.lower() if str(device).lower() in ("cpu", "gpu") and device else device
        for name, value, least in (("num_cpus", num_cpus, 1), ("memory", memory, 0), ("retries", retries, 0)):
            if value is not _KEEP:
                if not isinstance(value, numbers.Real) or not least <= float(value) < math.inf or value % 1:
                    raise UsageError(f"{name} must be a whole number from {least}, not {value!r}")
                setattr(twin, name, math.floor(value))
        return twin

    def programs(self) -> Programs:
        """Its code, as of now. `setup` is sent as it first was, or each change would load the model again."""
        if self._setup and not self._shipped_setup:
            self._shipped_setup.append(Shipper(self._setup).ship())
        setup = self._shipped_setup[0] if self._setup else None
        programs: Programs = {}
        last: Any = None
        for kind, function in self._variants.items():
            if function is not last:
                shipper = self._shippers.get(id(function)) or self._shippers.setdefault(
                    id(function), Shipper(function)
                )
                last, program = function, (shipper.ship(), setup, self.arrays)
            programs[kind] = program
        return programs

    def blank_work(self) -> Work:
        """All that does not depend on the arguments."""
        if self._blank is None or self._blank[0] != len(self._variants):
            name, code_hash = identify(self.function)
            variants = {identify(variant)[1] for variant in self._variants.values()} - {code_hash}
            work = Work(
                name,
                code_hash + "".join(f"+{variant[:6]}" for variant in variants),
                self.kernel_class,
                self.dtype or "float32",
                devices=tuple(self._variants),
                needs_cupy=self.arrays == "cupy",
                forced=self.device,
                cores=self.num_cpus,
                memory_bytes=self.memory,
                solo=not self.retries,  # or a neighbour's fault would fail it
            )
            self._blank = len(self._variants), work
        return self._blank[1]

    def work(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], sources: tuple[Source, ...], real: bool
    ) -> Work:
        """Unless the arguments are `real`, some are stand-ins, on which a size function may well fail."""
        largest = max(
            _arrays((*args, *kwargs.values())), key=lambda array: math.prod(array.shape), default=None
        )
        size = self.size
        if callable(size):
            try:
                size = size(*args, **kwargs)
            except Exception as error:
                if real:
                    error.add_note(f"in the size function of {self.blank_work().function}")
                    raise
                size = None
        if size is not None and not (isinstance(size, numbers.Real) and 0 <= float(size) < 1e30):
            raise UsageError(
                f"the size of {self.blank_work().function} must be a number from 0, not {size!r}"
            )
        if size is None and largest is not None:
            size = _size_in_unit(self.kernel_class, tuple(largest.shape))
        blank = self.blank_work()
        if size is None and not sources:
            return blank
        dtype = self.dtype or _DTYPES.get(
            str(getattr(largest, "dtype", "")).removeprefix("torch."), "float32"
        )
        return Work._make((*blank[:3], dtype, None if size is None else float(size), sources, *blank[6:]))


def _arrays(values: Iterable[Any], depth: int = 1) -> Iterator[Any]:
    for value in values:
        if isinstance(getattr(value, "shape", None), tuple):
            if value.shape:
                yield value
        elif depth and type(value) in (list, tuple, dict) and len(value) <= 16:
            yield from _arrays(value.values() if isinstance(value, dict) else value, depth - 1)


def _size_in_unit(kernel_class: str | None, shape: tuple[int, ...]) -> float:
    elements = math.prod(shape)
    if kernel_class == "dense_linear":
        return math.sqrt(elements)
    if kernel_class == "all_pairs":
        return max(shape)
    return elements


def task(kernel_class: Any = None, /, **settings: Any) -> Any:
    """Declare a task. See `Task` for the settings, and docs/scheduling.md.

    kernel_class: what the work resembles, such as "fft". Without one, the cost is learned from runs alone.
    devices: where the body can run, of "cpu" and "gpu".
    size: a number, or a function of the arguments. By default the largest array, in the class's unit.
    dtype: by default that array's.
    setup: called once in each lane with "cpu" or "cuda:0". The function gets its result as first argument.
    arrays: what NumPy arguments become on a GPU, "cupy", or anywhere, "torch"; or "numpy" to leave them.
    num_cpus, memory, retries, device: as in `Task.options`.
    """
    if callable(kernel_class):
        return task(**settings)(kernel_class)
    kernel_class = settings.pop("kernel_class", kernel_class)
    declared = ("devices", "size", "dtype", "setup", "arrays")
    for name in settings.keys() - {*declared, "num_cpus", "memory", "retries", "device"}:
        raise unknown("setting", name, (*declared, "num_cpus", "memory", "retries", "device"))
    if kernel_class is not None:
        find_class(kernel_class)

    def declare(function: Callable[..., Any]) -> Task:
        made = Task(function, kernel_class, **{k: v for k, v in settings.items() if k in declared})
        return made.options(**{k: v for k, v in settings.items() if k not in declared})

    return declare
