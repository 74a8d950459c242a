"""Which devices a task may take: those that it fits, narrowed by the policy."""

import math

import numpy as np
from numpy.typing import NDArray

from passport.cost import Estimator, Work
from passport.model.errors import one_line
from passport.placement.fit import misfit
from passport.placement.lanes import Pools
from passport.placement.policy import Candidate, Earliest, Policy

_FITS_ANY_GPU_BYTES = 2**29
_MOST_REMEMBERED = 1024


class Eligibility:
    def __init__(
        self, pools: Pools, estimator: Estimator, policy: Policy, max_cpus: float = math.inf
    ) -> None:
        self._pools = pools
        self._estimator = estimator
        self._policy = policy
        self._max_cpus = max_cpus
        self._fits: dict[Work, NDArray[np.bool_]] = {}
        self._refusal = ""  # why the policy ruled out devices for the last task that it saw

    def forget(self) -> None:
        """Call it after the devices have changed."""
        self._fits.clear()

    def allowed(self, work: Work) -> NDArray[np.bool_]:
        # Most tasks of a function share one answer.
        sources = work.sources if work.input_bytes > _FITS_ANY_GPU_BYTES else ()
        needs = work._replace(size=None, sources=sources, reader=None)
        if needs not in self._fits:
            if len(self._fits) > _MOST_REMEMBERED:
                self._fits.clear()
            self._fits[needs] = np.array([reason is None for reason in self._misfits(work).values()], bool)
        fits = self._fits[needs]
        if type(self._policy) is Earliest or work.forced or not fits.any():
            return fits
        return fits & self._ask_policy(work, fits)

    def exclusions(self, work: Work) -> dict[str, str | None]:
        """By device: why it may not run the task, or None."""
        pairs = zip(self._misfits(work).items(), self.allowed(work), strict=True)
        return {device: None if ok else why or self._refusal for (device, why), ok in pairs}

    def _misfits(self, work: Work) -> dict[str, str | None]:
        return {
            pool.profile.device_id: (pool.down if pool.gone else None)
            or misfit(work, pool.profile, int(min(len(pool.lanes), self._max_cpus)))
            for pool in self._pools.all
        }

    def _ask_policy(self, work: Work, fits: NDArray[np.bool_]) -> NDArray[np.bool_]:
        columns = (column.tolist() for column in self._estimator.estimate(work)[:3])
        times = zip(self._estimator.profiles, *columns, strict=True)
        everyone = [Candidate(p.device_id, p.device_kind, p.node, *rest) for p, *rest in times]
        try:
            chosen = set(self._policy.allow(work, [c for c, ok in zip(everyone, fits, strict=True) if ok]))
            self._refusal = "the policy does not allow it"
        except Exception as error:
            chosen, self._refusal = set(), f"the policy raised {one_line(error)}"
        return np.array([candidate.device_id in chosen for candidate in everyone])
