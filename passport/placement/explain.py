"""Why a task goes where it goes."""

import math
from typing import NamedTuple

from passport.cost import Profile, Source, Work
from passport.model.classes import CLASSES, ITEM_BYTES
from passport.placement import messages as m
from passport.placement.lanes import READY
from passport.placement.planner import Planner
from passport.placement.policy import Policy


class Verdict(NamedTuple):
    """One device's offer for a task. One that is ruled out has no times."""

    node: str
    device_id: str
    device_kind: str
    device_model: str
    compute_s: float | None
    copy_s: float | None
    queue_s: float | None
    finish_s: float | None
    basis: str | None  # learned, measured, fitted, borrowed, roofline, doubtful or guessed
    chosen: bool
    reason: str | None  # why not


def explain(planner: Planner, work: Work) -> list[Verdict]:
    """Every device, the earliest finish first."""
    if not planner.pools.all:
        return []
    estimate, reasons = planner.estimator.estimate(work), planner.exclusions(work)
    queues_s, verdicts = planner.queue_s(), []
    for pool in planner.pools.all:
        p, i = pool.profile, pool.index
        who = p.node, p.device_id, p.device_kind, p.device_model
        if reason := reasons[p.device_id] or pool.down:
            verdicts.append(Verdict(*who, None, None, None, None, None, False, reason))
            continue
        times = float(estimate.compute_s[i]), float(estimate.copy_s[i]), float(queues_s[i])
        basis = "learned" if estimate.timed[i] else _basis(p, work)
        verdicts.append(Verdict(*who, *times, sum(times), basis, False, None))
    verdicts.sort(key=lambda v: (v.finish_s is None, v.finish_s, v.device_id))
    best = verdicts[0]
    return [
        v._replace(chosen=v is best, reason=None if v is best else _lateness(v.finish_s / best.finish_s))
        if v.finish_s and best.finish_s
        else v
        for v in verdicts
    ]


def _basis(profile: Profile, work: Work) -> str:
    if work.kernel_class is None:
        return "guessed"
    size = work.size or CLASSES[work.kernel_class].reference_size
    return profile.latency(work.kernel_class, work.dtype, size, work.cores).basis


def _lateness(ratio: float) -> str:
    return "no free lane" if ratio == math.inf else f"finishes {ratio:.3g}× later"


def typical_work(kernel_class: str, dtype: str, size: int, cores: int = 1) -> Work:
    """A task that runs the class's own kernel, on inputs that start in host memory."""
    elements = {"dense_linear": 2 * size**2, "all_pairs": 3 * size, "fft": 2 * size, "divergent": 0}
    source = Source(elements.get(kernel_class, size) * ITEM_BYTES[dtype])
    return Work(kernel_class, "", kernel_class, dtype, size, (source,), ("cpu", "gpu"), cores=cores)


def planner_with(profiles: list[Profile], policy: Policy, queued: list[Work]) -> Planner:
    """A fleet with every lane warm, that has just been given these tasks."""
    planner = Planner(policy=policy)
    events: list[m.Event] = [m.DeviceUp(profile, profile.cores, 0.0) for profile in profiles]
    if queued:
        events += [m.LaneChanged((p.device_id, n), READY) for p in profiles for n in range(p.cores)]
    planner.handle([*events, *(m.Submitted(*pair) for pair in enumerate(queued))], 0.0)
    return planner
