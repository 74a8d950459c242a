"""How many processes it takes to keep a GPU busy, when each spends part of its time on the host."""

import math
from typing import NamedTuple

_BUSY = 0.9
_QUEUEING = 1.5  # lanes also wait for each other's turns on the GPU
_MOST_LANES, _MOST_GROWTH = 8, 4  # at most fourfold at once, since one reading may be too low
_GPU_SHARE, _HOST_SHARE = 0.6, 0.5  # of the free memory of each


class Load(NamedTuple):
    busy: float  # the share of the time in which the GPU computed
    gpu_memory: float  # what the lanes take, as a share of what they found free
    host_memory: float  # what one lane takes, as a share of what is free


def lanes_for(load: Load, lanes: int, cores: int) -> int:
    """The number of lanes to use, given the load that `lanes` lanes caused. It is never fewer than those."""
    if not 0 < load.busy < _BUSY:
        return lanes
    limits = (
        math.ceil(lanes * _QUEUEING / load.busy),
        min(_MOST_GROWTH * lanes, _MOST_LANES, cores),
        lanes * _GPU_SHARE / max(load.gpu_memory, 1e-9),
        lanes + _HOST_SHARE / max(load.host_memory, 1e-9),
    )
    return max(int(min(limits)), lanes)
