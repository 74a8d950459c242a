"""Which devices' results differ from the others'."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from passport.cluster.benching.agreement import difference
from passport.cluster.benching.node_bench import Trial
from passport.cluster.runtime.remote import fetch, patience_s
from passport.model.errors import one_line

_MOST_HELD = 8  # unlike results in memory at once


class _Group(NamedTuple):
    result: Any
    trials: list[Trial]
    difference: str | None  # from the first group


def mark_disagreements(trials: Sequence[Trial], tolerance: float) -> None:
    """Those outside the majority get the status `differs`. Without a majority, all do."""
    timed = [trial for trial in trials if trial.answer]
    varying = {trial: trial.answer.varies for trial in timed if trial.answer and trial.answer.varies}
    if 2 * len(varying) > len(timed):
        for trial in timed:
            _note(trial, "not compared: the function's result varies from run to run")
        return
    for trial, how in varying.items():
        trial.status = "differs"
        _note(trial, f"its result varies from run to run: {how}")
    groups = _groups([trial for trial in timed if trial not in varying], tolerance)
    voters = sum(len(group.trials) for group in groups)
    for group in groups if len(groups) > 1 else ():
        if 2 * len(group.trials) <= voters:
            rival = groups[group is groups[0]]
            gap = group.difference or difference(group.result, rival.result, tolerance)
            for trial in group.trials:
                trial.status = "differs"
                _note(trial, f"its result differs from that of {rival.trials[0].device.device_id}: {gap}")


def _groups(trials: list[Trial], tolerance: float) -> list[_Group]:
    """The largest first. Results that are the same to the bit are fetched once."""
    alike: dict[bytes | None, list[Trial]] = {}
    for trial in trials:
        alike.setdefault(trial.answer and trial.answer.digest, []).append(trial)
    for trial in alike.pop(None, ()):
        _note(trial, "not compared: its result cannot be pickled")
    groups: list[_Group] = []
    for own in sorted(alike.values(), key=len, reverse=True) if len(alike) > 1 else ():
        try:
            result = fetch(
                own[0].result, patience_s(own[0].timing.output_bytes if own[0].timing else 0)
            ).open()
            found = [difference(result, group.result, tolerance) for group in groups[:_MOST_HELD]]
        except Exception as error:
            for trial in own:
                _note(trial, f"not compared: {one_line(error)}")
            continue
        if None in found:
            groups[found.index(None)].trials.extend(own)
        elif len(groups) < _MOST_HELD:
            groups.append(_Group(result, own, None))
        else:
            groups.append(_Group(None, own, "in a way that few others share"))
    return sorted(groups, key=lambda group: (group.difference is not None, -len(group.trials)))


def _note(trial: Trial, text: str) -> None:
    trial.reason = "; ".join(filter(None, (text, trial.reason)))
