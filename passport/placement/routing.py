"""Which replica of a service gets the next request. No I/O and no clock: the caller gives the time.

A replica's *pace* is the time that a request takes when it has the replica to itself. Its *load* is the
number of requests that it holds, from all routers. A request ends after about pace × (load + 1).
"""

import math
import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

Outcome = Literal["done", "failed", "cancelled", "unknown"]  # the last: either done or failed

_OVERHEAD_S = 0.002  # of any call; differences below it say nothing about a replica
_ALIKE = 1.25  # ends within this factor may swap places, so that routers do not all pick one replica
_STALE_S = 0.015  # after this long, other routers' requests may have ended
_ASKED_AT_ONCE = 2
_DELAY_TO_OTHERS = 0.6  # the weight of the delay that a waiting request causes to others
_CROWDING_WEIGHT = 32
_OVERDUE = 3.0  # times a request's expected stay

# Paces are learned as logarithms, so these are variances of logarithms.
_PRIOR_VARIANCE = 0.4  # how far a passport may be off, as a guide to the user's work
_FIRST_NOISE = 0.5  # assumed for requests' times, until it has been measured
_WANTED_VARIANCE = 0.02  # of a learned pace; it sets how many requests are averaged
_LEAST_WEIGHT, _MOST_WEIGHT = 4, 60
_NOISE_WEIGHT = 50
_LEAST_SURPRISE = math.log(1.6)
_MEMORY_REQUESTS = 400  # a replica's evidence halves while this many go elsewhere

# Two requests that share a core both end late. So where sharing gains nothing, and requests are about equally
# long, the next one is held until the present one has nearly ended.
_LEAST_CONTENTION = 0.7
_CONTENTION_GAIN, _CONTENTION_FADING = 0.35, 0.998  # holding hides the evidence, so it must be renewed
_MOST_NOISE_TO_HOLD = 0.1
_LEAD_S, _LEAD_SHARE = 0.01, 0.1  # a held request is sent this early, so the replica never idles
_MOST_HELD = 4
_ON_ITS_WAY_S = 0.1  # a request that has not begun by then was refused
_ALONE, _IN_COMPANY = 1.15, 1.4  # mean loads during a request

_FAILURE_GAIN = 0.15
_FAILURE_GAP = 0.5  # a replica that fails this much more often than the best one is set aside
_TOO_QUICK = 4.0  # times quicker than every replica is, and than this one ever was
_SLOWEST_ERROR_S = 0.05

# A trial is a request for a replica that would get none, to see whether it has changed.
_FIRST_GAP, _USUAL_GAP = 4, 50  # in requests; the gap doubles while nothing changes
_TRIAL_COST = 0.1  # at most this share of all requests' time goes to one replica's trials
_TRIAL_SHARE, _SAVED_TRIALS = 0.03, 3.0  # under 5%, so that trials stay out of the 95th percentile


class Replica(NamedTuple):
    slots: int  # the most requests that it takes at once
    prior_s: float | None = None  # from its passport; only the ratios between replicas count
    usable: bool = True


@dataclass(slots=True)
class _Record:
    replica: Replica
    own: int = 0  # this router's requests under way
    others: int = 0  # other routers', when the last of ours began
    usual_others: float = 0.0
    heard_at: float = -math.inf
    # Requests under way share the replica's time equally. This is the running total of one such share.
    share_s: float = 0.0
    shared_at: float = 0.0
    log_pace: float = 0.0
    weight: float = 0.0  # the number of requests behind `log_pace`
    best_pace_s: float | None = None
    last_sample: float = 0.0
    surprise: float | None = None  # a sample that is believed only if the next agrees
    alone_s: float = 0.0  # what a request took with no company
    contention: float = 0.0  # a request's time grows as load ** contention
    newest_share_s: float = 0.0  # `share_s` when the newest request began
    takes_turns: bool = False
    held_until: float = -math.inf
    sent_at: float = -math.inf  # of a request that has not yet begun
    failure_rate: float = 0.0
    used_at: int = 0  # in requests
    gap: float = _FIRST_GAP

    def advance(self, now: float) -> None:
        if self.own:
            self.share_s += (now - self.shared_at) / (self.own + (self.others + self.usual_others) / 2)
        self.shared_at = now

    def learn_contention(self, took_s: float, share_s: float) -> None:
        load = took_s / share_s
        self.contention *= _CONTENTION_FADING
        if load < _ALONE:
            self.alone_s += (share_s - self.alone_s) / (_LEAST_WEIGHT if self.alone_s else 1)
        elif load > _IN_COMPANY and self.alone_s:
            shown = min(max(math.log(took_s / self.alone_s, load), 0), 1)
            self.contention += _CONTENTION_GAIN * (shown - self.contention)


class Ticket(NamedTuple):
    """A request under way. The caller keeps it, so a request that never ends leaves nothing here."""

    record: _Record
    began_at: float
    share_s: float
    typical: bool


class Balancer[Key: Hashable]:
    """One router's knowledge. `loads` name the replicas that can be reached, with their last known loads."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = random.Random(seed)
        self._records: dict[Key, _Record] = {}
        self._paces_s: dict[Key, float] | None = None  # None after a change
        self._noise, self._noise_weight = _FIRST_NOISE, 1
        self._requests = 0
        self._trials = _SAVED_TRIALS
        self._crowding = 0.0  # the share of requests that found a faster replica full
        self._was_crowded = False  # for the next request

    def set_replicas(self, replicas: Mapping[Key, Replica]) -> None:
        """Those that stay keep what was learned; the others are forgotten."""
        old, self._records, self._paces_s = self._records, {}, None
        for key, replica in replicas.items():
            self._records[key] = old.get(key) or _Record(replica, used_at=self._requests)
            self._records[key].replica = replica

    def usable(self) -> list[Key]:
        """All of them if none is usable: a doubtful answer is better than none."""
        return [key for key, record in self._records.items() if record.replica.usable] or list(self._records)

    def paces_s(self) -> dict[Key, float]:
        """Each replica's pace: its passport's time, scaled to real requests, then moved towards its own."""
        if self._paces_s is None:
            records = self._records
            priors = {key: math.log(s) for key, record in records.items() if (s := record.replica.prior_s)}
            usual = fmean(priors.values()) if priors else 0.0
            offsets = {k: r.log_pace - priors.get(k, usual) for k, r in records.items() if r.weight}
            trust = {
                k: _PRIOR_VARIANCE / (_PRIOR_VARIANCE + self._noise / records[k].weight) for k in offsets
            }
            scale = fmean(list(offsets.values()), list(trust.values())) if offsets else 0.0
            own = {key: trust[key] * (offset - scale) for key, offset in offsets.items()}
            self._paces_s = {k: math.exp(priors.get(k, usual) + scale + own.get(k, 0.0)) for k in records}
        return self._paces_s

    def choose(
        self, loads: Mapping[Key, int], now: float, waiting: int = 1, waited_s: float = 0
    ) -> Key | None:
        """The replica for the oldest of `waiting` requests. None: wait until a better one has room.

        With `waited_s` infinite, the answer is None only if no replica has room.
        """
        if (trial := self._due_for_trial(loads)) is not None:
            return trial
        may_hold = waiting <= _MOST_HELD and waited_s < math.inf
        ends_s, full = self._ends_s(loads, now if may_hold else math.inf)
        if not ends_s:
            return None
        best = min(ends_s, key=lambda key: ends_s[key] * self._random.uniform(1, _ALIKE))
        # Other routers may take each slot that comes free, so a request waits only for so long.
        if waited_s < ends_s[best] and self._is_worth_waiting(full, ends_s[best], waiting, now):
            return None
        return best

    def worth_asking(self, loads: Mapping[Key, int], now: float) -> list[Key]:
        """Replicas that would be chosen if other routers' requests there have ended. Nobody tells us that."""
        records = self._records
        stale = [k for k, n in loads.items() if n > records[k].own and now - records[k].heard_at > _STALE_S]
        if not stale:
            return []
        best_s, paces_s = min(self._ends_s(loads, now)[0].values(), default=math.inf), self.paces_s()
        better = [key for key in stale if paces_s[key] * (records[key].own + 1) * _ALIKE < best_s]
        return sorted(better, key=lambda key: records[key].heard_at)[:_ASKED_AT_ONCE]

    def heard(self, key: Key, now: float) -> None:
        """The replica's load is up to date."""
        if record := self._records.get(key):
            record.heard_at = now

    def sent(self, key: Key, now: float) -> None:
        """A request is on its way. The reply, which says whether it was taken, will give the load."""
        if record := self._records.get(key):
            record.heard_at = record.sent_at = now

    def started(self, key: Key, load: int, now: float, *, typical: bool = True) -> Ticket | None:
        """The replica took a request, and now holds `load`. Only a typical request's time is learned."""
        if (record := self._records.get(key)) is None:
            return None
        record.advance(now)
        record.own, record.sent_at = record.own + 1, -math.inf
        record.others = max(load - record.own, 0)
        record.usual_others += (record.others - record.usual_others) / 8
        if self._requests - record.used_at >= record.gap:
            paces_s = self.paces_s()
            longest = max(_USUAL_GAP, paces_s[key] / min(paces_s.values()) / _TRIAL_COST)
            record.gap = min(2 * record.gap, longest)
            self._trials = max(self._trials - 1, 0)
        record.weight /= 1 + (self._requests - record.used_at) / _MEMORY_REQUESTS
        self._crowding += (self._was_crowded - self._crowding) / _CROWDING_WEIGHT
        self._was_crowded = False
        self._requests += 1
        self._trials = min(self._trials + _TRIAL_SHARE, _SAVED_TRIALS)
        record.used_at = self._requests
        record.newest_share_s = record.share_s
        self._plan_hold(record, now)
        return Ticket(record, now, record.share_s, typical)

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        record = ticket.record
        record.advance(now)
        record.own -= 1
        share_s = record.share_s - ticket.share_s + _OVERHEAD_S
        if outcome == "unknown":
            outcome = self._guess_outcome(record, share_s)
        if outcome == "failed":
            if record.failure_rate < _FAILURE_GAP:
                record.gap = _FIRST_GAP
            record.failure_rate += _FAILURE_GAIN * (1 - record.failure_rate)
        elif outcome == "done":
            # One that was set aside gets few requests, so each of its successes must count for more.
            record.failure_rate *= 0.5 if record.failure_rate > _FAILURE_GAP else 1 - _FAILURE_GAIN
        sample = math.log(share_s)
        # A request that was cut short can show that a replica is slow, but not that it is fast.
        if ticket.typical and (outcome == "done" or (record.weight and sample > record.log_pace)):
            self._learn(record, sample)
        if ticket.typical and outcome == "done":
            record.learn_contention(now - ticket.began_at + _OVERHEAD_S, share_s)
        self._plan_hold(record, now)

    def next_release_at(self, now: float) -> float:
        """When `choose` may change its mind with no other news."""
        return min((r.held_until for r in self._records.values() if r.held_until > now), default=math.inf)

    def _guess_outcome(self, record: _Record, share_s: float) -> Outcome:
        """Unseen errors would make a broken replica look fastest, so a very quick answer is doubted."""
        fastest_s = min(self.paces_s().values(), default=0)
        if share_s > min(_SLOWEST_ERROR_S, fastest_s / _TOO_QUICK):
            return "done"
        records = [self._records[key] for key in self.usable()]
        all_are_quick = all(each.failure_rate > _FAILURE_GAP / 2 for each in records)
        if all_are_quick or all(each.best_pace_s is None for each in records):
            return "done"
        if record.best_pace_s is None:  # it may be a faster device: then it is neither shunned nor preferred
            return "unknown" if share_s < fastest_s / _TOO_QUICK**2 else "done"
        return "failed" if share_s < record.best_pace_s / _TOO_QUICK else "done"

    def _plan_hold(self, record: _Record, now: float) -> None:
        record.held_until = -math.inf
        # Another router would take the place that this one keeps free.
        only_ours = not record.others and record.usual_others < _ALONE - 1
        pace_s = math.exp(record.log_pace)
        is_steady = pace_s > 2 * _LEAD_S and self._noise < _MOST_NOISE_TO_HOLD
        record.takes_turns = only_ours and is_steady and record.contention > _LEAST_CONTENTION
        if record.takes_turns and record.own:
            left_s = pace_s - (record.share_s - record.newest_share_s)
            record.held_until = now + record.own * left_s - max(_LEAD_S, _LEAD_SHARE * pace_s)

    def _learn(self, record: _Record, sample: float) -> None:
        self._paces_s = None
        previous, record.last_sample = record.last_sample, sample
        if not record.weight:
            record.log_pace, record.weight = sample, 1
            return
        limit = max(3 * math.sqrt(self._noise), _LEAST_SURPRISE)
        # From successive differences, so that a change of pace is not taken for noise.
        self._noise_weight = min(self._noise_weight + 1, _NOISE_WEIGHT)
        self._noise += (min((sample - previous) ** 2 / 2, limit**2) - self._noise) / self._noise_weight
        error, earlier, record.surprise = sample - record.log_pace, record.surprise, None
        if abs(error) < limit:
            enough = min(max(self._noise / _WANTED_VARIANCE, _LEAST_WEIGHT), _MOST_WEIGHT)
            record.weight = min(record.weight + 1, enough)
            record.log_pace += error / record.weight
            record.best_pace_s = min(record.best_pace_s or math.inf, math.exp(record.log_pace))
        elif earlier is not None and (earlier - record.log_pace) * error > 0:
            record.log_pace, record.weight, record.gap = (earlier + sample) / 2, 2, _FIRST_GAP
        elif error < 0 and record.weight <= 1:  # its first request paid for a cold start
            record.log_pace, record.gap = sample, _FIRST_GAP
        else:
            record.surprise = sample
            if error < 0:
                record.gap = 1

    def _ends_s(self, loads: Mapping[Key, int], now: float) -> tuple[dict[Key, float], dict[Key, int]]:
        """When a request would end on each replica that has room; and the others' numbers of slots."""
        paces_s, ends_s, full = self.paces_s(), {}, {}
        tolerated = min((self._records[key].failure_rate for key in loads), default=0) + _FAILURE_GAP
        for key, load in loads.items():
            record = self._records[key]
            if record.failure_rate > tolerated:
                continue
            if max(load, record.own) >= record.replica.slots:
                full[key] = record.replica.slots
            elif now < record.held_until or (record.takes_turns and now - record.sent_at < _ON_ITS_WAY_S):
                full[key] = 1
            else:  # other routers may have sent more since we heard
                ahead = max(load, record.own + record.usual_others)
                ends_s[key] = paces_s[key] * (1 + ahead * (1 + _DELAY_TO_OTHERS))
        return ends_s, full

    def _is_worth_waiting(self, full: dict[Key, int], otherwise_s: float, waiting: int, now: float) -> bool:
        """Whether even the last waiting request would end sooner on the replicas that are now full."""
        paces_s, per_s, slots = self.paces_s(), 0.0, 0
        for key, own_slots in full.items():
            record = self._records[key]
            stay_s = paces_s[key] * own_slots
            stuck = record.own and now - record.shared_at > _OVERDUE * stay_s
            if stay_s * _ALIKE < otherwise_s and not stuck:
                per_s += 1 / paces_s[key]
                slots += own_slots
        self._was_crowded |= bool(slots)
        return waiting + slots < otherwise_s * per_s * (1 - _DELAY_TO_OTHERS * self._crowding)

    def _due_for_trial(self, loads: Mapping[Key, int]) -> Key | None:
        if self._trials < 1:
            return None
        records = self._records
        due = [
            key
            for key, load in loads.items()
            if not load and not records[key].own and self._requests - records[key].used_at >= records[key].gap
        ]
        return min(due, key=lambda key: records[key].used_at, default=None)
