"""Ray Train: Passport's check of the workers' devices, before each attempt at training.

The workers only say which devices they hold. Train's controller then checks each node once, so workers that
share a node do not disturb each other's probes, and Train's 60 s limit on a worker's probe does not apply.
"""

import logging
import os
import socket
from dataclasses import dataclass

import ray

from passport.cluster.nodes.head import StorePath, head_node
from passport.cluster.probing.check import DeviceCheck
from passport.cluster.probing.node_checks import check_nodes
from passport.model.errors import ClusterError, one_line
from passport.model.extras import require
from passport.model.settings import setting, store_path
from passport.placement.fit import UNUSABLE
from passport.store import Store

require("ray.train", "2.61", "train")

from ray.train import health  # noqa: E402

log = logging.getLogger("passport")
_PROBE = "passport"
_MOST_REFUSALS = 2  # in a row. Ray may place the next attempt elsewhere, but nothing makes it do so


def health_config(*, degraded: bool = True, store: StorePath = None) -> health.HealthConfig:
    """For `RunConfig(health_config=...)`: check the workers' devices before training, and store the result.

    A device that is quarantined, computes wrongly or does not answer fails the attempt, and the error names
    it. So does a degraded one, unless `degraded` is False.
    """
    # Resolve the store here: Train's controller has neither this program's environment nor its folder.
    named = store.path if isinstance(store, Store) else setting("store", store)
    named, absolute = (os.fspath(named), store_path(named)) if named else (None, None)
    host, most_refusals, refusals = socket.gethostname(), _MOST_REFUSALS, list[str]()

    # Train sends its config to every worker. Local definitions are pickled whole, so as long as they refer
    # to nothing of this package, the workers need no copy of it.
    def evaluators() -> list[health.Evaluator]:
        from passport.adapters.train import _Gate
        from passport.model.errors import ClusterError

        # No decision ends a run that has max_failures=-1, and Train ignores an evaluator's errors.
        # An error here does end it.
        if len(refusals) >= most_refusals:
            raise ClusterError(f"{refusals[-1]}. Failed checks in a row: {len(refusals)}")
        return [_Gate(degraded, named, absolute, host, refusals)]

    class Holdings(health.WorkerProbe):
        name = _PROBE

        def poll(self) -> health.ProbeResult:
            # A result has room only for named numbers, so the ids go in the names.
            names = [f"node:{ray.get_runtime_context().get_node_id()}"]
            names += [f"gpu:{token}" for token in ray.get_gpu_ids()]
            return health.ProbeResult(metrics=dict.fromkeys(names, 1.0))

    check = health.HealthCheck(lambda: [Holdings()], evaluators, requires_idle_workers=True)
    return health.HealthConfig(preflight_checks=[check])


def _held(state: health.HealthState) -> dict[str, set[str]]:
    """Ray's names for the workers' GPUs, by node id."""
    held: dict[str, set[str]] = {}
    for rank, result in state.probe_results[_PROBE].items():
        if result.error:
            raise ClusterError(f"worker {rank} did not name its devices: {one_line(result.error)}")
        node, *tokens = (name.partition(":")[2] for name in result.metrics)
        held.setdefault(node, set()).update(tokens)
    return held


@dataclass
class _Gate(health.Evaluator):
    """Decides whether one attempt at training may start. It runs in Train's controller."""

    shuns_degraded: bool
    named_store: str | None  # a relative path is the caller's only if the caller runs on the head
    absolute_store: str | None
    caller_host: str
    refusals: list[str]  # since training last started; all attempts share the list

    def evaluate(self, state: health.HealthState) -> health.HealthDecision:
        try:
            problems = self._problems(_held(state))
        except Exception as error:  # Train would log it, and train on unchecked devices
            problems = [one_line(error)]
        if not problems:
            self.refusals.clear()
            return health.Noop()
        self.refusals.append(f"Passport's check failed: {'; '.join(problems)}")
        # Not Evict: in Ray 2.61 the workers may come back on that node, whose second Evict is ignored.
        return health.Reattempt(self.refusals[-1])

    def _problems(self, held: dict[str, set[str]]) -> list[str]:
        on_head = head_node()["NodeManagerHostname"] == self.caller_host
        problems = []
        for node, result in check_nodes(held, self.absolute_store if on_head else self.named_store).items():
            problems += [f"{node}: {fault}" for fault in result.faults]
            for device in result.devices:
                text = f"{device.device_id} on {node} ({device.state}): {device.message}"
                if self._is_bad(device):
                    problems.append(text)
                elif not device.ok:
                    log.warning("Passport's check lets training start, but %s", text)
        return problems

    def _is_bad(self, device: DeviceCheck) -> bool:
        """A device that could not be probed, such as a GPU without CuPy, has shown no fault."""
        return (
            device.state in UNUSABLE
            or (device.state == "degraded" and self.shuns_degraded)
            or device.status in ("wrong", "failed", "timeout")
        )
