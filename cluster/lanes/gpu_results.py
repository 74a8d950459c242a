"""Taking a task's result over while its arrays stay on the GPU."""

import sys
from typing import Any

import numpy as np

from passport.cluster.tasks.values import INLINE_BYTES, Convert, Packed, Packer, copied, pack, plainly_within

_BARE = pack(np.empty(0)).blob


def bare(array: Any) -> Packed:
    """As `pack` would give for one array."""
    return Packed(_BARE, (array,), size_bytes=array.nbytes)


def is_gpu_tensor(value: Any) -> bool:
    tensor_type: Any = getattr(sys.modules.get("torch"), "Tensor", ())  # it may be half imported
    return bool(isinstance(value, tensor_type) and value.is_cuda)


class GpuResults:
    def __init__(self, cupy: Any, to_host: Convert) -> None:
        """`cupy` is None where it is not installed."""
        self._cupy = cupy
        self._array_type = cupy and cupy.ndarray
        self._to_host = to_host
        if cupy:
            probe = cupy.empty(1)
            self._pooled, self._alone = type(probe.data.mem), _holders(probe)

    def claim(self, value: Any) -> Packed | None:
        """None if it is better sent to the host. Once the task has let go of everything, call `secure`."""
        arrays = [each for each in plainly_within(value).values() if self._can_stay(each)]
        size_bytes = sum(array.nbytes for array in arrays)
        if size_bytes < INLINE_BYTES:
            return None
        if arrays[0] is value:
            return bare(self._take_over(value))
        staying = {id(array): self._take_over(array) for array in arrays}
        packed = Packer(to_host=self._to_host, staying=staying).pack(value)
        if packed.refs:  # the Fleet must see them, to take them over
            return None
        packed = packed.with_own(packed.converted(copied, copied))
        return packed._replace(size_bytes=packed.size_bytes + size_bytes)

    def secure(self, packed: Packed) -> Packed:
        """Copy those arrays that something else can still write to, such as a buffer from `setup`.

        It does not wait for the copies.
        """
        shared = [type(part) is self._array_type and _holders(part) > self._alone for part in packed.parts]
        if not any(shared):
            return packed
        parts = tuple(part.copy("A") if is_ else part for part, is_ in zip(packed.parts, shared, strict=True))
        return packed._replace(parts=parts)

    def _can_stay(self, value: Any) -> bool:
        """A 0-d array becomes a scalar on the host."""
        if type(value) is self._array_type:
            return bool(value.ndim)
        return is_gpu_tensor(value) and value.layout is sys.modules["torch"].strided and not value.is_nested

    def _take_over(self, array: Any) -> Any:
        if type(array) is not self._array_type:
            return array.detach().clone()  # PyTorch has no public way to tell who else holds its memory
        memory, cupy = array.data.mem, self._cupy
        if type(memory) is not self._pooled or not array.flags.forc or memory.size > 2 * array.nbytes:
            return array.copy("A")
        # A new array on the same allocation. Its reference count later tells if the task kept a view of it.
        start = cupy.cuda.MemoryPointer(memory, array.data.ptr - memory.ptr)
        return cupy.ndarray(array.shape, array.dtype, start, array.strides)


def _holders(array: Any) -> int:
    return sys.getrefcount(array.data.mem)
