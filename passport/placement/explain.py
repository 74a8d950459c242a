"""Why a task goes where it goes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from passport.cost import Estimator, Profile, Source, Work
from passport.cost.estimator import Vector
from passport.cost.link_speeds import Measured
from passport.model.classes import CLASSES, ITEM_BYTES
from passport.placement import messages as m
from passport.placement.lanes import READY
from passport.placement.planner import Planner
from passport.placement.policy import Policy
from passport.placement.values import Value


class Verdict(NamedTuple):
    """How a task would fare on one device. A device that is ruled out has no times."""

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
    reason: str | None  # why it was not chosen
    onward_s: float | None = None  # what its reader loses by a result made here. It is part of `finish_s`
    tail_s: float = 0.0  # the longest path of tasks that wait for it
    slack_s: float | None = None  # how much later it could finish, without lengthening the graph
    consumes: bool = False  # it is among the last readers of a large result, so it goes before producers


def explain(planner: Planner, work: Work, task: Value | None = None) -> list[Verdict]:
    """Every device, the earliest finish first. With a `task` of the graph, its readers count too."""
    if not planner.pools.all:
        return []
    if task and task.readers:
        planner.path.update(at_once=True)
    work, tail_s = planner.path.review(task, work)
    estimate, reasons = planner.estimator.estimate(work), planner.eligibility.exclusions(work)
    queues_s, verdicts = _queue_s(planner, tail_s), []
    if (sort := planner.backlog.quote(work)).routes:
        queues_s = np.maximum(queues_s, planner.links.delays_s(sort))
    for pool in planner.pools.all:
        p, i = pool.profile, pool.index
        if p.beside:
            continue
        who = p.node, p.device_id, p.device_kind, p.device_model
        if reason := reasons[p.device_id] or pool.down:
            verdicts.append(Verdict(*who, None, None, None, None, None, False, reason))
            continue
        times = float(estimate.compute_s[i]), float(estimate.copy_s[i]), float(queues_s[i])
        basis = "learned" if estimate.timed[i] else _basis(p, work)
        onward_s = float(estimate.onward_s[i])
        verdicts.append(Verdict(*who, *times, sum(times) + onward_s, basis, False, None, onward_s))
    verdicts.sort(key=lambda v: (v.finish_s is None, v.finish_s, v.device_id))
    verdicts = [v._replace(tail_s=tail_s, consumes=work.consumes) for v in verdicts]
    if tail_s and (soonest_s := verdicts[0].finish_s):
        due_s = max(planner.path.remaining_s() - tail_s, soonest_s)
        verdicts = [v._replace(slack_s=due_s - v.finish_s) if v.finish_s else v for v in verdicts]
    best = verdicts[0]
    return [
        v._replace(chosen=v is best, reason=None if v is best else _lateness(v.finish_s / best.finish_s))
        if v.finish_s and best.finish_s
        else v
        for v in verdicts
    ]


def _queue_s(planner: Planner, tail_s: float) -> Vector:
    """By device: how long until a lane is free, or opened, and has done its share of the backlog."""
    backlog, pools, drain_s = planner.backlog, planner.pools, planner.backlog.horizon_s
    helps = backlog.counts @ (backlog.cost_s <= drain_s) > 0
    if len(backlog.waiting) == 1 and helps.any():  # one sort has no prices, and its horizon is loose
        drain_s = 1 / (pools.size[helps] / (backlog.counts @ backlog.load_s)[helps]).sum()
    if tail_s > backlog.longest_tail_s():  # it goes first
        drain_s = 0.0
    return np.minimum(planner.declining.waits_s(), pools.open_s) + helps * drain_s


def _basis(profile: Profile, work: Work) -> str:
    if work.kernel_class is None:
        return "guessed"
    size = work.size or CLASSES[work.kernel_class].reference_size
    return profile.latency(work.kernel_class, work.dtype, size, work.cores).basis


def _lateness(ratio: float) -> str:
    if ratio == math.inf:
        return "no free lane"
    return "finishes as soon" if ratio < 1.005 else f"finishes {ratio:.3g}× later"


def typical_work(kernel_class: str, dtype: str, size: int, cores: int = 1, home: str | None = None) -> Work:
    """A task that runs the class's own kernel, on inputs that start in host memory, on the node `home`."""
    elements = {"dense_linear": 2 * size**2, "all_pairs": 3 * size, "fft": 2 * size, "divergent": 0}
    source = Source(elements.get(kernel_class, size) * ITEM_BYTES[dtype], frozenset(filter(None, [home])))
    return Work(kernel_class, "", kernel_class, dtype, size, (source,), ("cpu", "gpu"), cores=cores)


def planner_with(
    profiles: list[Profile],
    policy: Policy,
    queued: list[Work],
    links: Iterable[Measured] = (),
    home: str | None = None,
) -> Planner:
    """A fleet with every lane warm, that has just been given these tasks."""
    planner = Planner(Estimator(home), policy)
    planner.estimator.network.set_links(links)
    events: list[m.Event] = [m.DeviceUp(profile, profile.cores, 0.0) for profile in profiles]
    if queued:
        events += [m.LaneChanged((p.device_id, n), READY) for p in profiles for n in range(p.cores)]
    planner.handle([*events, *(m.Submitted(*pair) for pair in enumerate(queued))], 0.0)
    return planner


def explain_chain(planner: Planner, work: Work, readers: int) -> list[Verdict]:
    """Explain the first task of a chain, which `readers` more tasks of the same kind follow."""
    chain = [Value()]
    for _ in range(readers):
        chain.append(Value(inputs=(chain[-1],)))
        chain[-2].readers[chain[-1]] = None
    planner.handle([m.Foreseen(task, work) for task in chain[1:]], planner.pools.now)
    return explain(planner, work, chain[0])
