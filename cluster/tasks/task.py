"""`@passport.task`: what a function tells the scheduler about itself."""

import copy
import functools
import inspect
import math
import numbers
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple, Self

from ray.remote_function import RemoteFunction

from passport.cluster.tasks.annotations import make_readable
from passport.cluster.tasks.messages import Program
from passport.cluster.tasks.shipping import Shipper, digest_of
from passport.cluster.tasks.sizing import Size, Sizing, identify
from passport.cluster.tasks.values import pack
from passport.cost import Work
from passport.model.classes import find_class, find_dtype
from passport.model.errors import UsageError, unknown
from passport.model.names import listed

ARRAYS = ("cupy", "torch", "numpy")
DEFAULT_RETRIES = 3
Programs = dict[str, Program]  # by kind of device
_KEEP: Any = object()
_MOST_PRIORITY = 2**31
_DECLARED = ("devices", "size", "dtype", "setup", "arrays")
_OPTIONS = ("device", "num_cpus", "memory", "retries", "timeout", "priority")
_REFUSED = {
    inspect.isgeneratorfunction: (
        "a generator function: a task has one result, and a generator cannot be sent back. Return a list"
    ),
    inspect.iscoroutinefunction: (
        "a coroutine function: a lane has no event loop. Submit a plain function that calls asyncio.run"
    ),
    inspect.isasyncgenfunction: (
        "an asynchronous generator: a task has one result, and a lane has no event loop. Return a list"
    ),
}


class Setup:
    """A task's `setup`, frozen at its first submission. Sending each change would load the model again."""

    _all: "weakref.WeakValueDictionary[int, Setup]" = weakref.WeakValueDictionary()

    def __init__(self, function: Callable[[str], Any]) -> None:
        self.packed = pack(function, own=True).frozen()
        self.key = digest_of(self.packed)
        self._all[id(self)] = self

    @classmethod
    def alive(cls) -> "list[Setup]":
        """The setups that the caller still has. Lanes keep what these returned."""
        return [setup for ref in cls._all.valuerefs() if (setup := ref())]


class Settings(NamedTuple):
    """All of a task but its code."""

    sizing: Sizing
    retries: int
    timeout_s: float | None
    setup: list[Setup]  # filled at its first submission
    ray_options: dict[str, Any] | None  # set if Ray must run the task itself


class Task:
    """Calling one runs it here and now. `Fleet.submit` runs it where it finishes soonest."""

    def __init__(
        self,
        function: Callable[..., Any],
        kernel_class: str | None = None,
        *,
        devices: Iterable[str] | str = ("cpu",),
        size: Size = None,
        dtype: str | None = None,
        setup: Callable[[str], Any] | None = None,
        arrays: str = "cupy",
    ) -> None:
        kinds = listed(devices)
        for kind in kinds or [None]:  # type: ignore[list-item]
            if kind not in ("cpu", "gpu"):
                raise unknown("kind of device", kind, ("cpu", "gpu"))
        if arrays not in ARRAYS:
            raise unknown("kind of array", arrays, ARRAYS)
        _check_body(function)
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
        self.timeout: float | None = None
        self.priority = 0
        self.ray_options: dict[str, Any] | None = None
        self.identity: tuple[str, str] | None = None  # the name and hash for its costs, if not its function's
        self._variants = dict.fromkeys(kinds, function)  # shared with the copies that `options` makes
        self.setup = setup
        self._local: list[Any] = []  # what setup gave in this process
        self._shipped_setup: list[Setup] = []
        self._settings: tuple[int, Settings] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.setup and not self._local:
            self._local.append(self.setup("cpu"))
        return self.function(*self._local, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Self:
        """As a method, it binds `self`."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        twin = copy.copy(self)
        bound = {body: MethodType(body, instance) for body in self.bodies}
        twin.function = bound[self.function]
        twin._variants = {kind: bound[body] for kind, body in self._variants.items()}
        if callable(self.size):
            twin.size = functools.partial(_size_of_method, self.size, instance)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local": [], "_shipped_setup": [], "_settings": None, "__annotate__": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _settings=None)
        return twin

    @property
    def bodies(self) -> list[Callable[..., Any]]:
        return [self.function, *self._variants.values()]

    def gpu(self, variant: Callable[..., Any]) -> Self:
        """A decorator: use this function when the task runs on a GPU."""
        _check_body(variant)
        self._variants["gpu"] = variant
        self._settings = None
        return self

    def options(
        self,
        *,
        device: str | None = _KEEP,
        num_cpus: int = _KEEP,
        memory: int = _KEEP,
        retries: int = _KEEP,
        timeout: float | None = _KEEP,
        priority: int = _KEEP,
    ) -> Self:
        """A copy with other options.

        device: "cpu", "gpu" or a device's id, to force it there.
        num_cpus, memory: the cores that it takes, and the bytes that it needs on its device.
        retries: how often it is run again after a fault.
        timeout: the seconds after which its body is stopped, and it fails with a TimeoutError.
        priority: tasks with a higher one start first.
        """
        twin = copy.copy(self)
        if device is not _KEEP:
            twin.device = device.lower() if str(device).lower() in ("cpu", "gpu") and device else device
        for name, value, least in (("num_cpus", num_cpus, 1), ("memory", memory, 0), ("retries", retries, 0)):
            if value is not _KEEP:
                if not isinstance(value, numbers.Real) or not least <= float(value) < math.inf or value % 1:
                    raise UsageError(f"{name} must be a whole number from {least}, not {value!r}")
                setattr(twin, name, math.floor(value))
        if timeout is not _KEEP:
            if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
                raise UsageError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}")
            twin.timeout = None if timeout is None else float(timeout)
        if priority is not _KEEP:
            if not isinstance(priority, numbers.Real) or not abs(priority) <= _MOST_PRIORITY or priority % 1:
                raise UsageError(f"priority must be a whole number between -2^31 and 2^31, not {priority!r}")
            twin.priority = math.floor(priority)
        return twin

    def programs(self, shipper: Shipper) -> Programs:
        """The task's code in its present state, packed for each kind of device."""
        setup = None
        if self.setup:
            if not self._shipped_setup:
                self._shipped_setup.append(Setup(self.setup))
            setup = shipper.shipment(self._shipped_setup[0].packed, self._shipped_setup[0].key)
        programs: Programs = {}
        shared = self._variants.get("cpu") is self._variants.get("gpu")
        for kind, function in self._variants.items():
            if not (shared and programs):
                program = shipper.ship(function)
                if setup or shared or self.arrays != "cupy":
                    program = Program(*program[:4], setup, self.arrays, shared and self.arrays == "cupy")
            programs[kind] = program
        return programs

    def settings(self) -> Settings:
        if self._settings is None or self._settings[0] != len(self._variants):
            blank = Work(
                *(self.identity or self._identify()),
                self.kernel_class,
                self.dtype or "float32",
                devices=tuple(self._variants),
                needs_cupy=self.arrays == "cupy",
                forced=self.device,
                cores=self.num_cpus,
                memory_bytes=self.memory,
                # Without retries, a task would fail for a fault of another in its batch. With a timeout,
                # stopping it would also stop the others.
                solo=not self.retries or self.timeout is not None,
                priority=self.priority,
                is_mixed=self.identity is not None,
            )
            sizing = Sizing(blank, self.size, self.dtype)
            settings = Settings(sizing, self.retries, self.timeout, self._shipped_setup, self.ray_options)
            self._settings = len(self._variants), settings
        return self._settings[1]

    def _identify(self) -> tuple[str, str]:
        name, code_hash = identify(self.function)
        variants = {identify(variant)[1] for variant in self._variants.values()} - {code_hash}
        return name, code_hash + "".join(f"+{variant[:6]}" for variant in variants)

    def within(self, wrapper: Callable[..., Any]) -> Self:
        """A copy that calls `wrapper(body, ...)` in place of each body."""
        twin = copy.copy(self)
        wrapped = {id(body): functools.partial(wrapper, body) for body in self.bodies}
        twin.identity, twin.function = self.settings().sizing.blank[:2], wrapped[id(self.function)]
        twin._variants = {kind: wrapped[id(body)] for kind, body in self._variants.items()}
        return twin


def _check_body(function: Any) -> None:
    if not callable(function):
        raise UsageError(f"a task is a function that returns its result, not {function!r}")
    if isinstance(function, RemoteFunction):
        raise UsageError(
            "a task cannot wrap a @ray.remote function: submit that itself, or wrap the plain one"
        )
    for applies, reason in _REFUSED.items():
        if applies(function):
            raise UsageError(f"{identify(function)[0]} is {reason}")


def _size_of_method(size: Callable[..., float], instance: Any, /, *args: Any, **kwargs: Any) -> float:
    """A size function may take `self` or leave it out, as `len` must."""
    make_readable(size)
    try:
        inspect.signature(size).bind(instance, *args, **kwargs)
    except (TypeError, ValueError):
        return size(*args, **kwargs)
    return size(instance, *args, **kwargs)


def task(kernel_class: Any = None, /, **settings: Any) -> Any:
    """Declare a task. See docs/guides/scheduling.md and docs/reference/tasks.md.

    kernel_class: what the work resembles, such as "fft". Without one, the cost is learned from runs alone.
    devices: where the body can run, of "cpu" and "gpu".
    size: a number, or a function of the arguments. By default the largest array, in the class's unit.
    dtype: by default that array's.
    setup: called once in each lane with "cpu" or "cuda:0". The function gets its result as first argument.
    arrays: what NumPy arguments become on a GPU, "cupy", or anywhere, "torch"; or "numpy" to leave them.
    device, num_cpus, memory, retries, timeout, priority: as in `Task.options`.
    """
    if callable(kernel_class):
        return task(**settings)(kernel_class)
    kernel_class = settings.pop("kernel_class", kernel_class)
    for name in settings.keys() - {*_DECLARED, *_OPTIONS}:
        raise unknown("setting", name, (*_DECLARED, *_OPTIONS))
    if kernel_class is not None:
        find_class(kernel_class)

    def declare(function: Callable[..., Any]) -> Task:
        made = Task(function, kernel_class, **{k: v for k, v in settings.items() if k in _DECLARED})
        return made.options(**{k: v for k, v in settings.items() if k in _OPTIONS})

    return declare
