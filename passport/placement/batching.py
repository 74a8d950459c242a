"""How many short tasks share one call to a lane."""

from passport.placement.lanes import Pool
from passport.placement.sorts import Sort
from passport.placement.tuning import Tuning


def batch_size(sort: Sort, pool: Pool, horizon_s: float, leeway_s: float, tuning: Tuning) -> int:
    """Few enough to leave other lanes their share of the queue, but enough to be worth a call."""
    if sort.count == 1 or not sort.is_plain(pool.index):
        return 1
    fair_s = max(horizon_s * tuning.fair_share, tuning.call_s if pool.is_cpu else tuning.least_gpu_batch_s)
    most_s = tuning.batch_s if pool.is_cpu else min(max(fair_s / 4, tuning.batch_s), tuning.gpu_batch_s)
    return max(
        1,
        min(
            sort.count,
            tuning.most_batched,
            int(min(most_s, fair_s, leeway_s * tuning.fair_share) / sort.busy_s[pool.index]),
        ),
    )
