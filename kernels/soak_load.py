"""A soak's work: one matrix product over and over, with each result compared bit by bit.

The output is larger than a core's or a GPU's cache, so writing and comparing it loads the memory too.
"""

from concurrent.futures import Executor
from typing import Any

import numpy as np

from passport.kernels import catalogue
from passport.kernels.backend import Call, Session
from passport.kernels.buffers import HostBuffers, data_bytes
from passport.kernels.host import free_memory_bytes
from passport.kernels.verify import Reference
from passport.model.classes import make_problem
from passport.model.errors import PassportError
from passport.model.records import Device

# The backend, the dtype, a block's (m, k, n), and how many copies of the block are stacked. The host then
# computes only one block's reference.
_LOADS = {
    "cpu": ("cpu", "float32", (1024, 256, 1024), 4),
    "gpu": ("cuda", "float16", (2048, 4096, 2048), 16),
}
_FOOTPRINT = 2.5  # of a thread's data, with the known result and temporaries


class Load:
    """What all threads of a soak share."""

    def __init__(self, device: Device, threads: int, helpers: Executor) -> None:
        name, dtype, (m, k, n), self.copies = _LOADS[device.device_kind]
        backend = catalogue.backends(device.device_kind)[name]
        if isinstance(backend, str):
            raise PassportError(backend)
        self._backend, self._device = backend, device
        self.threads = threads if device.device_kind == "cpu" else 0
        self.name = f"gemm {dtype} {self.copies * m}x{k}x{n}"
        self.gflop = 2 * self.copies * m * k * n / 1e9  # of one product
        self.problem = make_problem("dense_linear", "gemm", dtype, (self.copies * m, k, n))
        needed, free = _FOOTPRINT * data_bytes(self.problem) * (self.threads or 1), free_memory_bytes()
        if needed > free:
            raise PassportError(
                f"a soak needs {needed / 2**20:.0f} MiB of host memory; {free / 2**20:.0f} MiB are free"
            )
        specs = ((kernel.spec, kernel) for kernel in backend.kernels())
        self.kernel = next(
            kernel
            for spec, kernel in specs
            if spec.backend == name and spec.family == "library" and spec.suits(self.problem)
        )
        block = make_problem("dense_linear", "gemm", dtype, (m, k, n))
        self.inputs = HostBuffers([block], 0, helpers).inputs(block)
        self.reference = Reference(block, self.inputs, helpers, threads)
        self._host_session = backend.open(device) if self.threads else None

    def rounds(self) -> "Rounds":
        """Call this in the thread that will run them: CUDA's choice of a card holds for one thread."""
        return Rounds(self, self._host_session or self._backend.open(self._device))


class Rounds:
    """One thread's data. It uses only what NumPy's and CuPy's arrays have in common."""

    def __init__(self, load: Load, session: Session) -> None:
        self._load, self._session = load, session
        self._known: Any = None  # the bits of a result that the reference has confirmed

    def is_right(self, repeats: int) -> bool:
        """Run the product so many times.

        After a wrong result it starts afresh, or one flipped bit in its own data would be counted for ever.
        """
        if self._known is None and not self._start():
            return False
        differing: Any = 0
        for _ in range(repeats):
            self._run()
            self._bits ^= self._known  # which also wipes a right result, so that the next must be written
            differing = differing + (self._bits.max() > 0)
        if int(differing):  # the only wait for a GPU
            self._known = None
        return self._known is not None

    def _start(self) -> bool:
        load, session, (a, b) = self._load, self._session, self._load.inputs
        inputs = [session.put(np.tile(a, (load.copies, 1))), session.put(b.copy())]
        out = session.put(np.zeros((load.copies * len(a), b.shape[1]), a.dtype))
        # Kept, since a bound kernel may hold only the arrays' addresses.
        self._call = Call(load.problem, inputs, out, min(load.threads, 1))
        self._run = load.kernel.bind(self._call)
        self._bits = out.view(np.uint64)
        self._run()
        verdicts = map(load.reference.judge, np.split(session.get(out), load.copies))
        if all(error <= bound for error, bound in verdicts):
            self._known = self._bits.copy()
            self._bits ^= self._known
        return self._known is not None
