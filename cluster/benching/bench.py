"""`passport.bench`: from a function to a table of devices."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

from passport.cluster.benching.node_bench import NodeBench, Plan, Trial, start_cpu_timer
from passport.cluster.benching.request import TOLERANCE, Request
from passport.cluster.benching.subject import subject_of
from passport.cluster.benching.voting import mark_disagreements
from passport.cluster.nodes.describe import offers_devices
from passport.cluster.nodes.head import StorePath, head
from passport.cluster.nodes.inspector import ask_nodes
from passport.cluster.nodes.profiles import live_profiles
from passport.cluster.runtime.connect import connect, live_nodes, own_node
from passport.cluster.runtime.remote import Remote, fetch
from passport.cluster.runtime.runtime_env import Environment
from passport.cost import profiles_of
from passport.model.bench_table import BenchTable, bench_table
from passport.model.errors import PassportError, PlacementError
from passport.model.nodes import find_device, name_apart, select_nodes
from passport.model.prices import PriceList
from passport.model.records import DeviceReport
from passport.placement.fit import misfit, no_fit_message

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger("passport")
_DESCRIBE_S = 20
_MOST_NODES = 256  # at once: each takes a thread


def bench(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    devices: Iterable[str] | str = (),
    nodes: Iterable[str] | str = (),
    by: str = "device",
    prices: PriceList | None = None,
    timeout: float | None = None,
    tolerance: float = TOLERANCE,
    runtime_env: Mapping[str, Any] | None = None,
    store: StorePath = None,
    address: str | None = None,
    **named: Any,
) -> "pa.Table":
    """Time `fn(*args, **named)` on every device that suits it, and store the results. The fastest is first.

    kwargs: keyword arguments for `fn` whose names are taken by these options.
    devices: "cpu", "gpu" or both. By default a task's own, and CPUs for a plain function.
    nodes: only these.
    by: "device", or "instance_type" for a row for each type and model of device.
    prices: dollars an hour, by instance type or node: a dict, or a CSV file. They give `runs_per_dollar`.
    timeout: seconds for one run. By default the task's, or 60.
    tolerance: how far numbers in results may differ, relative to the largest in their array.
    """
    request = Request.of(
        fn, args, {**named, **(kwargs or {})}, devices, nodes, by, prices, timeout, tolerance
    )
    connect(address)
    return run_bench(request, runtime_env, store).to_arrow()


def run_bench(request: Request, runtime_env: Mapping[str, Any] | None, store: StorePath) -> BenchTable:
    options = Environment(runtime_env).options
    alive = {id_: node for id_, node in live_nodes().items() if offers_devices(node)}
    # A CPU's timer can describe its node, which saves a process. But it sees no GPU, and a runtime
    # environment may take minutes to build.
    early = [id_ for id_, node in alive.items() if not (options or node["Resources"].get("GPU"))]
    with head(store) as registry, _cpu_timers(early) as timers:
        subject = subject_of(request.task, request.args, request.kwargs)
        plan = Plan(request, subject, options, own_node(), threading.Event(), timers)
        trials = _trials(registry, plan, alive)
        rows = _measure(plan, trials)
        try:
            rows = _store_and_confirm(registry, plan, trials, rows)
        except PassportError as error:
            log.warning("the results were not stored: %s", error)
    return bench_table(rows, request.by, request.prices)


@contextmanager
def _cpu_timers(node_ids: list[str]) -> Iterator[dict[str, Remote]]:
    """Those that are still in the dict at the end are killed."""
    timers: dict[str, Remote] = {}
    try:
        timers.update((id_, start_cpu_timer(id_)) for id_ in node_ids)
        yield timers
    finally:
        for timer in timers.values():
            timer.kill()


def _trials(registry: Remote, plan: Plan, alive: dict[str, dict[str, Any]]) -> list[Trial]:
    """One for each device of a kind that is asked for. Those that are to run are `ok`."""
    work, names = plan.subject.work._replace(devices=plan.request.kinds), plan.request.nodes
    devices = registry.send("read", "named_records", ["profile_devices"])
    questions = {id_: (node,) for id_, node in alive.items()}
    answers, errors = ask_nodes("describe", questions, _DESCRIBE_S, plan.started)
    nodes = name_apart(node for node, _ in answers.values())
    for id_, error in errors.items():  # its name is not known, so it may be one of `names`
        log.warning("%s (Ray node %.8s) is left out: %s", alive[id_]["NodeManagerHostname"], id_, error)
    chosen = select_nodes(nodes, names)
    stored, trials, reasons = profiles_of(fetch(devices)), [], {}
    if work.forced not in (None, "cpu", "gpu"):
        everyone = (profile for node in nodes for profile in live_profiles(node, stored))
        work = work._replace(forced=find_device(str(work.forced), everyone).device_id)
    for node in chosen:
        for fault in node.faults:
            log.warning("%s: %s", node.name, fault)
        for device, profile in zip(node.devices, live_profiles(node, stored), strict=True):
            profile.has_cupy = answers[node.ray_node_id][1]
            reasons[device.device_id] = why = misfit(work, profile, profile.cores) or ""
            if device.device_kind in work.devices and work.forced in (
                None,
                device.device_kind,
                device.device_id,
            ):
                trials.append(Trial(node, device, "skipped" if why else "ok", why or None))
    if work.devices == ("gpu",) and not any(node.gpu_tokens for node in chosen):
        raise PlacementError(
            f"{work.function} is to run on a GPU, but {'those nodes have' if names else 'Ray has'} none"
        )
    if all(reasons.values()):
        raise PlacementError(no_fit_message(work, reasons or {"every node": "it offers no device"}))
    return trials


def _measure(plan: Plan, trials: list[Trial]) -> list[dict[str, Any]]:
    """Rows of `benches`."""
    due = (trial for trial in trials if trial.status == "ok")
    benches = [NodeBench(plan, list(own)) for _, own in groupby(due, lambda trial: trial.node.ray_node_id)]
    with ThreadPoolExecutor(_MOST_NODES, "passport-bench") as threads:
        try:
            list(threads.map(NodeBench.run, benches))
        except BaseException:
            plan.stop.set()
            raise
    mark_disagreements(trials, plan.request.tolerance)
    return [
        {
            "node": trial.node.name,
            "instance_type": trial.node.instance_type,
            **trial.device.model_dump(include={"device_id", "device_kind", "device_model"}),
            **plan.subject.columns,
            "status": trial.status,
            "reason": trial.reason,
            **(trial.timing._asdict() if trial.timing else {}),
            "runs_per_s": trial.runs_per_s,
            "alike_devices": sum(d.device_kind == trial.device.device_kind for d in trial.node.devices),
        }
        for trial in trials
    ]


def _store_and_confirm(
    registry: Remote, plan: Plan, trials: list[Trial], rows: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """A device that is slower than in earlier benches is timed again at once, as in a sweep."""
    slow = registry.ask("record_bench", rows)
    doubted = {row["device_id"] for row in slow if row["times"] == 1}
    again = [Trial(trial.node, trial.device) for trial in trials if trial.device.device_id in doubted]
    if again:
        _make_known(registry, again)
        second = _measure(plan, again)
        slow = [row for row in slow if row["times"] > 1] + registry.ask("record_bench", second)
        newer = {row["device_id"]: row for row in second if row["status"] == "ok"}
        rows = [newer.get(row["device_id"], row) for row in rows]
    ratios = {row["device_id"]: row["ratio"] for row in slow}
    return [row | {"slowdown": ratios.get(row["device_id"])} for row in rows]


def _make_known(registry: Remote, trials: list[Trial]) -> None:
    """Only a device that the store has a passport of can have a finding."""
    known = {id_ for (id_,) in registry.ask("read", "rows", ["SELECT device_id FROM devices"])[1]}
    if new := [trial for trial in trials if trial.device.device_id not in known]:
        sweep_id = registry.ask("open", "roll call", False).sweep_id
        for node, own in groupby(new, lambda trial: trial.node):
            reports = (
                DeviceReport(device=t.device, status="not_probed", reason="it was only benched") for t in own
            )
            registry.ask("push", node.passport(sweep_id, reports))
        registry.ask("close", sweep_id)
