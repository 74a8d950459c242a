"""What a second of each device is worth to the queue as it stands.

A linear program spreads the queue over the devices so that all work ends as early as possible. The prices are
its dual values. A task belongs where its time multiplied by the price is least. That gives each device the
work at which it is relatively best, for any number of unlike devices.
"""

import numpy as np

from passport.cost.estimator import Vector

_SHARPNESS = (2, 4, 8, 16, 32)
_STEPS = 8
_LEVEL = 0.01  # finish times within this share of each other count as equal
_FREE = -12  # the log of the least price, which a device has if there is too little work that it can do


def balance(loads_s: Vector, counts: Vector, lanes: Vector, prices: Vector) -> Vector:
    """Raise the price of devices in demand, and lower the others', until all would finish together.

    `loads_s` is lane-seconds by sort of task and device, inf where it cannot run. Each sort spreads itself
    over the devices that are nearly cheapest for it, and "nearly" gets stricter with each value of
    `_SHARPNESS`. `prices` is where to start.
    """
    used = np.isfinite(loads_s).any(axis=0) & (lanes > 0)
    if used.sum() < 2:
        return prices
    loads_s, lanes = loads_s[:, used], lanes[used]
    runnable = np.isfinite(loads_s).any(axis=1)
    loads_s, counts = loads_s[runnable], counts[runnable]
    logs, finite_s = np.log(loads_s), np.where(np.isfinite(loads_s), loads_s, 0)
    level = np.log(prices[used])

    def imbalance(sharpness: int) -> Vector | None:
        """By device, the log of how much later than the mean it would end. None if no price needs to move."""
        priced = logs + level
        shares = np.exp(sharpness * (priced.min(axis=1, keepdims=True) - priced)) * lanes
        ends_s = (counts / shares.sum(axis=1)) @ (shares * finite_s) / lanes
        weights = lanes * np.exp(level)
        excess = np.log(ends_s + 1e-300) - np.log(ends_s @ weights / weights.sum())
        is_free = level <= level.max() + _FREE + _LEVEL
        return excess if np.where(is_free, excess, abs(excess)).max() >= _LEVEL else None

    for sharpness in _SHARPNESS if imbalance(_SHARPNESS[-1]) is not None else ():
        for _ in range(_STEPS):
            if (excess := imbalance(sharpness)) is None:
                break
            level += (excess / sharpness).clip(-1, 1)
    balanced = np.ones_like(prices)
    balanced[used] = np.exp(np.maximum(level - level.max(), _FREE))
    return balanced
