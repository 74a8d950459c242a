"""The caller's copy of a large array. Several threads copy, since most of the time goes to page faults."""

import os
import threading
from typing import Any

import numpy as np

from passport.cluster.tasks.values import writable

_LEAST_BYTES, _MOST_THREADS = 2**22, 8  # for each thread


def own_copy(array: Any) -> Any:
    """As `writable`."""
    count = min(array.nbytes // _LEAST_BYTES, _MOST_THREADS, os.cpu_count() or 1)
    if count < 2 or array.flags.writeable or not array.flags.forc:
        return writable(array)
    copy = np.empty_like(array)
    first, *pairs = zip(*(np.array_split(each.ravel("K"), count) for each in (copy, array)), strict=True)
    threads = [threading.Thread(target=np.copyto, args=pair, name="passport-copy") for pair in pairs]
    for thread in threads:
        thread.start()
    np.copyto(*first)
    for thread in threads:
        thread.join()
    return copy
