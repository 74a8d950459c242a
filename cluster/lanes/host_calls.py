"""Doing one call with NumPy on the host, for arrays that live on a GPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# CuPy has no long double, and arrays of text, dates or objects stay on the host.
DEVICE_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))


class Refused(NotImplementedError):
    """Neither the GPU nor its host can tell what NumPy would have done."""


class ThreadState(threading.local):
    active = False  # whether the rules apply. Not inside an operation, where CuPy expects stock arrays.
    protected: frozenset[int] = frozenset()  # ids of the arguments' allocations, which their views share
    refusal: BaseException | None = None


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    """The value with `change` applied to everything in its lists and tuples."""
    if not isinstance(value, list | tuple):
        return change(value)
    items = [map_nested(change, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


class DeviceArrays:
    """What NumPy's arrays can do and CuPy's cannot: be read-only, and mix with arrays on the host."""

    def __init__(self, cupy: Any, thread: ThreadState) -> None:
        self.cupy, self._thread = cupy, thread
        self._read_only_memory = type("ReadOnlyMemory", (cupy.cuda.UnownedMemory,), {})

    def is_writable(self, array: Any) -> bool:
        if not isinstance(array, self.cupy.ndarray):
            return False
        memory = array.data.mem
        return id(memory) not in self._thread.protected and type(memory) is not self._read_only_memory

    def read_only_view(self, array: Any) -> Any:
        memory, cuda = array.data.mem, self.cupy.cuda
        marked = self._read_only_memory(memory.ptr, memory.size, memory, memory.device_id)
        start = cuda.MemoryPointer(marked, array.data.ptr - memory.ptr)
        return self.cupy.ndarray(array.shape, array.dtype, start, array.strides)

    def upload(self, value: Any) -> Any:
        """Anything but a plain NumPy array of numbers is returned as it is."""
        if type(value) is np.ndarray and value.ndim and value.dtype in DEVICE_DTYPES:
            return self.cupy.array(value, blocking=True)
        return value


class HostCall:
    """The host's copies of one call's arguments."""

    def __init__(self, arrays: DeviceArrays, written: Sequence[Any]) -> None:
        """Only the copies of `written` can be written to, so that no write is lost unnoticed."""
        self._arrays = arrays
        self._written = {id(array) for array in written if arrays.is_writable(array)}
        self._pairs: dict[int, tuple[Any, Any]] = {}  # each array as it was passed, and as NumPy gets it

    def download(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self._pairs[id(value)] = value, value
        elif isinstance(value, self._arrays.cupy.ndarray) and id(value) not in self._pairs:
            copy = value.get(order="A")
            copy.flags.writeable = id(value) in self._written
            self._pairs[id(value)] = value, copy
        return self._pairs[id(value)][1] if id(value) in self._pairs else value

    def write_back(self) -> None:
        for array, copy in map(self._pairs.__getitem__, self._written):
            array[...] = self._arrays.cupy.array(copy, blocking=True)

    def upload(self, result: Any) -> Any:
        """A result that is an argument, or a view of one, stays so."""
        if not isinstance(result, np.ndarray):
            return result
        for array, copy in self._pairs.values():
            if result is copy:
                return array
        for array, copy in self._pairs.values():
            if result.ndim and (result.base is copy or np.may_share_memory(result, copy)):
                return result if array is copy else self._view(result, array, copy)
        return self._arrays.upload(result)

    def _view(self, result: Any, array: Any, copy: Any) -> Any:
        if not array.flags.forc or type(result) is not np.ndarray or result.dtype not in DEVICE_DTYPES:
            raise Refused("this view cannot be made on a GPU")
        start = array.data + (result.ctypes.data - copy.ctypes.data if result.size else 0)
        return self._arrays.cupy.ndarray(result.shape, result.dtype, start, result.strides)
