"""The built-in CPU backend. Another CPU backend can use its session as it is."""

import platform
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

import numba
import numpy as np
import scipy
from threadpoolctl import ThreadpoolController

from passport.kernels.backend import Kernel, Run
from passport.kernels.declare import DECLARED
from passport.kernels.host import free_memory_bytes
from passport.kernels.timing import median_time, wall_time
from passport.kernels.workloads import Array
from passport.model.compiling import target
from passport.model.records import Bandwidths, Device, DeviceKind

_MODULES = ("streams", "pairs", "walks", "fft", "matmul", "tiled")


class HostSession:
    shares_host_memory = True

    def __init__(self, device: Device) -> None:
        self._cores = device.cores or 1
        self._threads = 0
        self._blas = ThreadpoolController().select(user_api="blas")
        self.versions = self.library_versions()
        # glibc keeps freed blocks up to the largest that it has seen, or 32 MiB. Without this, a kernel that
        # allocates would be a quarter slower in a panel that has no large problem.
        np.empty(2**25 - 2**14, np.uint8)

    @staticmethod
    def library_versions() -> dict[str, str]:
        """What decides the speed of the CPU kernels, other than the CPU."""
        # SciPy may have loaded a BLAS of its own.
        found = ThreadpoolController().select(user_api="blas").info()
        blas: dict[str, Any] = min(found, key=lambda info: "scipy.libs" in info["filepath"], default={})
        return {
            "python": platform.python_version(),
            "os": f"{platform.system()} {platform.release()}",
            "numpy": np.__version__,
            "scipy": scipy.__version__,
            "numba": numba.__version__,
            "numba_target": target(),
            "blas": " ".join(
                str(blas[key]) for key in ("internal_api", "version", "architecture") if key in blas
            ),
        }

    def free_bytes(self) -> int:
        return free_memory_bytes()

    def put(self, array: Array, into: Any = None) -> Array:
        return array

    def get(self, array: Any, into: Array | None = None) -> Array:
        return array

    def use_threads(self, threads: int) -> None:
        # Set here, since `ray up` presets OMP_NUM_THREADS to 1 and numba ignores cgroup quotas.
        if threads != self._threads:
            self._threads = threads
            self._blas.limit(limits=threads)
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))

    def time(self, run: Run, repeats: int) -> float:
        return wall_time(run, repeats)

    def bandwidths(self, source: Array, target: Array) -> Bandwidths:
        def copy_rate(threads: int) -> float:
            parts = np.array_split(target, threads), np.array_split(source, threads)
            with ThreadPoolExecutor(threads) as pool:
                return (
                    2
                    * source.nbytes
                    / median_time(partial(wall_time, lambda: list(pool.map(np.copyto, *parts))))
                )

        rates = {threads: copy_rate(threads) for threads in {1, self._cores}}
        return Bandwidths(copy_bytes_per_s=rates[self._cores], copy_one_thread_bytes_per_s=rates[1])


class CpuBackend:
    name = "cpu"
    device_kind: DeviceKind = "cpu"
    library_versions = staticmethod(HostSession.library_versions)

    def __init__(self) -> None:
        for module in _MODULES:
            import_module(f"passport.kernels.cpu.{module}")

    def kernels(self) -> Sequence[Kernel]:
        return list(DECLARED[self.name].values())

    def open(self, device: Device) -> HostSession:
        return HostSession(device)
