"""Policies. One narrows a task's choice of devices, and the planner schedules among those left."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from passport.cost import Work
from passport.model.errors import UsageError, unknown


class Candidate(NamedTuple):
    """A device that could run a task."""

    device_id: str
    device_kind: str
    node: str
    passport_s: float  # the class's kernel at the task's size
    compute_s: float  # the function itself, as learned so far
    copy_s: float


class Policy(Protocol):
    def allow(self, work: Work, candidates: Sequence[Candidate]) -> Collection[str]:
        """The ids of the devices that may take the task. Asked once for each sort of task."""


class Earliest:
    """The default: any device, so that the whole queue finishes soonest."""

    def allow(self, work: Work, candidates: Sequence[Candidate]) -> Collection[str]:
        return [candidate.device_id for candidate in candidates]


class Fastest:
    """The device with the best measured latency, however long its queue."""

    def allow(self, work: Work, candidates: Sequence[Candidate]) -> Collection[str]:
        return [min(candidates, key=lambda c: c.passport_s if work.kernel_class else c.compute_s).device_id]


@dataclass(frozen=True)
class Threshold:
    """A GPU for matrix products and elementwise maps of so many elements; a CPU for all else."""

    elements: int = 2**20
    gpu: str | None = None  # a device's id; None for any GPU

    def allow(self, work: Work, candidates: Sequence[Candidate]) -> Collection[str]:
        power = {"dense_linear": 2, "elementwise": 1}.get(work.kernel_class or "")
        gpus = [c.device_id for c in candidates if c.device_kind == "gpu" and self.gpu in (None, c.device_id)]
        cpus = [c.device_id for c in candidates if c.device_kind == "cpu"]
        return gpus if gpus and (not cpus or (power and (work.size or 0) ** power >= self.elements)) else cpus


_BY_NAME: dict[str, type[Policy]] = {"default": Earliest, "fastest": Fastest, "threshold": Threshold}


def find_policy(policy: str | Policy | None) -> Policy:
    if policy is None or isinstance(policy, str):
        if (name := (policy or "default").lower()) not in _BY_NAME:
            raise unknown("policy", policy, _BY_NAME)
        return _BY_NAME[name]()
    if isinstance(policy, type) or not callable(getattr(policy, "allow", None)):
        raise UsageError(f"a policy is a name, or an object with a method `allow`, not {policy!r}")
    return policy
