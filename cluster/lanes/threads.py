"""Holding numerical libraries to a task's cores."""

import os
import sys

from threadpoolctl import threadpool_limits

from passport.model.nodes import Node

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", **dict.fromkeys(THREAD_VARIABLES, "1")}  # of a CPU lane


class ThreadLimit:
    def __init__(self) -> None:
        self._applied = (0, 0)  # threads, and how many modules were loaded then

    def apply(self, threads: int) -> None:
        """Also to the libraries that were loaded since last time."""
        if self._applied == (threads, len(sys.modules)):
            return
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        threadpool_limits(threads)
        if numba := sys.modules.get("numba"):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self._applied = threads, len(sys.modules)


def copy_threads(node: Node) -> int:
    """For each of the node's GPU lanes."""
    cores = sum(device.cores or 0 for device in node.devices)
    return max(1, min(6, cores // (2 * max(len(node.gpu_tokens), 1))))
