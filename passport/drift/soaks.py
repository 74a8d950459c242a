"""What soaks say about a device. A speed under lasting load is compared only with other such speeds."""

from collections.abc import Iterable
from typing import NamedTuple

from passport.drift.verdict import Alarm

# How much slower is a fault. A healthy GPU loses up to a fifth at its power cap, where another may lose
# nothing. A CPU's speed on many threads varies by 15%, and more in a virtual machine.
_SLOW = {"gpu": 1.3, "cpu": 1.5}
_SLOW_BESIDE_ONE = 2.0  # a single peer may be the odd one


class Soak(NamedTuple):
    """One soak of one device. All speeds are from the second half of a soak."""

    device_id: str
    device_kind: str
    at: float
    speed: float
    earlier_speed: float | None
    peers_speed: float | None
    peers: int
    max_temperature_c: float | None
    throttle_reasons: list[str]
    is_long: bool  # enough to outlast a CPU's turbo, and to heat the device


def slow_alarm(soaks: Iterable[Soak]) -> Alarm | None:
    """`soaks` are one device's, newest first. A slow long soak is cleared only by a good long one."""
    cleared_brief = False
    for soak in soaks:
        if (alarm := _slow(soak)) and (soak.is_long or not cleared_brief):
            return alarm
        if not alarm and (soak.earlier_speed or soak.peers_speed):
            if soak.is_long:
                break
            cleared_brief = True
    return None


def _slow(soak: Soak) -> Alarm | None:
    least = _SLOW[soak.device_kind]
    measures = (
        (soak.earlier_speed, least, "in an earlier soak"),
        (soak.peers_speed, least, "its peers")
        if soak.peers > 1
        else (soak.peers_speed, _SLOW_BESIDE_ONE, "its peer"),
    )
    beaten = [
        (speed / soak.speed, than) for speed, bar, than in measures if speed and speed >= bar * soak.speed
    ]
    if not beaten:
        return None
    ratio, than = max(beaten)
    facts = [f"under lasting load, {ratio:.2f}× slower than {than}"]
    if soak.throttle_reasons:
        facts.append(f"throttled: {', '.join(soak.throttle_reasons)}")
    if soak.max_temperature_c is not None:
        facts.append(f"up to {soak.max_temperature_c:.0f} °C")
    return Alarm(soak.device_id, "soak_slow", soak.at, "; ".join(facts), ratio, "degraded")


def wrong_alarm(device_id: str, results: int, at: float) -> Alarm:
    if results == 1:
        return Alarm(device_id, "soak_wrong", at, "a wrong result under lasting load, once", state="suspect")
    return Alarm(
        device_id, "soak_wrong", at, f"{results} wrong results under lasting load", state="quarantined"
    )
