"""A call whose kernels may still run. The lane launches the next call meanwhile, or the GPU would idle."""

import time
from typing import Any

from passport.cluster.tasks.messages import Receipt


class Unfinished:
    """It is timed on the GPU's clock, since the host's cannot tell its kernels from those before."""

    def __init__(self, cupy: Any, receipts: list[Receipt], index: int) -> None:
        self._cuda, self._receipts, self._index = cupy.cuda, receipts, index
        self._start, self._started_at = self._cuda.Stream.null.record(), time.perf_counter()
        self._end: Any = None
        self._reads: Any = None

    def launched(self, reads: Any) -> Any:
        """`reads` is held, so that no upload takes its memory. Returns an event for the end."""
        self._end, self._reads = self._cuda.Stream.null.record(), reads
        return self._end

    def timed(self, receipt: Receipt, *, waited: bool) -> Receipt:
        """Wait for the call's kernels, and put their time in its receipt.

        `waited`: the host's times in the receipt already include waiting for this call and the one before.
        """
        self._end.synchronize()
        outcome, payload, host_s, total_s, size_bytes, began = receipt
        compute_s = self._cuda.get_elapsed_time(self._start, self._end) / 1e3
        if waited:
            compute_s = min(compute_s, host_s)
        else:  # the GPU's clock ran from before the function was loaded
            began = self._started_at - (total_s - host_s)
        return outcome, payload, compute_s, total_s - host_s + compute_s, size_bytes, began

    def finish(self) -> None:
        """Raises if the GPU's context is broken. No one call can be blamed then, so the lane must end."""
        self._receipts[self._index] = self.timed(self._receipts[self._index], waited=False)
