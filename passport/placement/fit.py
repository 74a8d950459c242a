"""Whether a task can run on a device at all."""

from passport.cost import Profile, Work

UNUSABLE = ("quarantined", "failing", "missing", "retired")
_GPU_FOOTPRINT = 2  # the inputs, and a result as large


def misfit(work: Work, profile: Profile, lanes: int) -> str | None:
    """Why the task cannot run on the device, or None if it can."""
    kind = profile.device_kind
    if profile.state in UNUSABLE:
        return profile.state
    if work.forced not in (None, kind, profile.device_id):
        return f"the task is forced to {work.forced}"
    if profile.beside and work.forced != profile.device_id:
        return "it only helps a map_batches"
    if kind not in work.devices:
        return f"the task has no {kind.upper()} code"
    if profile.device_id in work.avoid:
        return "it ran out of memory there"
    if work.kernel_class in profile.wrong_classes:
        return f"it computed {work.kernel_class} wrongly"
    if kind == "cpu" and work.cores > lanes:
        return f"it offers {lanes} of the {work.cores} cores asked for"
    if kind == "gpu" and work.needs_cupy and not profile.has_cupy:
        return "CuPy is not installed on its node"
    needed = max(
        work.memory_bytes, work.input_bytes * (_GPU_FOOTPRINT if kind == "gpu" and not work.forced else 0)
    )
    if needed > profile.memory_bytes:
        return f"it offers {profile.memory_bytes / 2**30:.3g} of the {needed / 2**30:.3g} GiB needed"
    return None


def no_fit_message(work: Work, reasons: dict[str, str]) -> str:
    """`reasons` are by device. Equal ones are listed once."""
    examples = {reason: device_id for device_id, reason in reversed(reasons.items())}
    listed = "; ".join(f"{device_id}: {reason}" for reason, device_id in list(examples.items())[:4])
    return f"no device can run {work.function or 'the task'} ({listed})"
