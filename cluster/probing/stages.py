"""Running a node's probers step by step. They run at the same time wherever that disturbs no timing."""

import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from passport.cluster.runtime.remote import ActorLostError, NoAnswerError, Remote, fetch
from passport.kernels.catalogue import unmeasured
from passport.kernels.probe import Progress, Stage, cut_short
from passport.model.errors import PassportError
from passport.model.panel import Panel
from passport.model.records import Device, DeviceReport, Status

_LONGEST_STEP_S = 120  # one compilation, reference or run; longer is a hang
SOAK_SLACK_S = 60  # for a soak's inputs and reference
_SOFT_LIMIT = 0.85  # a slow device stops by itself at this share of its time, and keeps what it has


@dataclass(eq=False)
class Probing:
    device: Device
    prober: Remote
    started: Any  # an ObjectRef that is ready once the prober's process has started
    step: Progress | None = None  # the next step
    interim: DeviceReport | None = None
    report: DeviceReport | None = None  # set when the probe has ended

    @property
    def stage(self) -> Stage:
        return self.step.stage if self.step else Stage.PREPARING

    @property
    def doing(self) -> str:
        return self.step.doing if self.step else "starting"


class Stages:
    def __init__(
        self,
        panel: Panel,
        limit_s: float,
        cores: int,
        excused: Collection[int],
        on_step: Callable[[Probing], None],
    ) -> None:
        """`on_step` is also called when a probing has ended, and from several threads."""
        self._panel = panel
        self._end, self._soft_end = time.monotonic() + limit_s, time.monotonic() + _SOFT_LIMIT * limit_s
        self._cores = cores
        self._excused = excused
        self._on_step = on_step
        self.is_soaking = False

    def run(self, probings: Sequence[Probing], most_at_once: int) -> None:
        """Run all probes to their end. They begin in the order given."""
        self._gpus = sum(each.device.device_kind == "gpu" for each in probings)
        with ThreadPoolExecutor(max(len(probings), 1)) as threads:
            while left := [each for each in probings if not each.report and each.stage != Stage.SOAKING]:
                under_way = left[:most_at_once]
                stage = min(each.stage for each in under_way)
                now = [each for each in under_way if each.stage == stage]
                now = now[:1] if stage == Stage.TIMING_HOST else now
                # They get only a share of the time, so that a hang leaves some for the others.
                share = 1 if len(left) == 1 else min(len(now) / len(left), 0.5)
                list(threads.map(self._take_turn, now, repeat(share)))
            self._end = self._soft_end = time.monotonic() + self._panel.soak_s + SOAK_SLACK_S
            self.is_soaking = True
            list(threads.map(self._take_turn, [each for each in probings if not each.report], repeat(1)))

    def stop_soak(self) -> None:
        """End the soak early. Each device then reports its samples so far."""
        self._soft_end = -math.inf

    def _take_turn(self, probing: Probing, share: float) -> None:
        status: Status
        try:
            return self._advance(probing, share)
        except NoAnswerError:
            status, reason = "timeout", f"hung, or ran out of time, at: {probing.doing}"
        except ActorLostError:
            status, reason = "failed", f"the probe crashed at: {probing.doing}"
        except PassportError as error:
            status, reason = "failed", str(error)
        interim, device = probing.interim, probing.device
        probing.report = (
            cut_short(interim, status, reason) if interim else unmeasured(device, self._panel, status, reason)
        )
        return self._on_step(probing)

    def _advance(self, probing: Probing, share: float) -> None:
        """Run the probe's steps until its present stage ends."""
        began, stage, ask = time.monotonic(), probing.stage, probing.prober.ask

        def left_s(until: float) -> float:
            return began + share * (until - began) - time.monotonic()

        if not probing.step:
            # Any call waits for the prober to start, which on an overloaded node uses up much of its time.
            fetch(probing.started, left_s(self._end))
            setting = probing.device, self._panel, self._cores, self._gpus, self._excused, os.getpid()
            ask("begin", *setting, timeout_s=left_s(self._end))
        while not probing.report and probing.stage == stage:
            step = ask("advance", left_s(self._soft_end), timeout_s=min(left_s(self._end), _LONGEST_STEP_S))
            if isinstance(step, DeviceReport):
                probing.report = step
            else:
                probing.step, probing.interim = step, step.interim or probing.interim
            self._on_step(probing)
