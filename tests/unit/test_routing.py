"""The choice of a replica, in seeded simulations beside two oracles."""

import random
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, quantiles

import pytest

from passport.placement.routing import Balancer, Replica

FAST_S, SLOW_S = 0.05, 0.25


@dataclass
class Server:
    """It shares its cores equally among its requests."""

    pace_s: float
    cores: int = 1
    outcome: str = "done"  # as the router sees it
    running: list = field(default_factory=list)

    def rate(self):
        return min(self.cores / len(self.running), 1) / self.pace_s


@dataclass(eq=False)
class Request:
    arrived_at: float
    work: float
    router: "Ours" = None
    server: int = None
    ticket: object = None
    latency_s: float = None


class Ours:
    """As in Serve, a router hears a replica's load only when it sends there, or asks."""

    def __init__(self, servers, slots, seed, priors=None):
        self.servers, self.slots, self.queue = servers, slots, []
        self.loads = dict.fromkeys(range(len(servers)), 0)
        self.balancer = Balancer(seed)
        self.balancer.set_replicas({i: Replica(slots, priors and priors[i]) for i in self.loads})

    def hear(self, i, now):
        self.loads[i] = len(self.servers[i].running)
        self.balancer.heard(i, now)

    def choose(self, now):
        for i in self.balancer.worth_asking(self.loads, now):
            self.hear(i, now)
        return self.balancer.choose(self.loads, now, len(self.queue), now - self.queue[0].arrived_at)

    def started(self, request, now):
        request.ticket = self.balancer.started(request.server, self.loads[request.server], now)

    def ended(self, request, outcome, now):
        self.loads[request.server] = max(self.loads[request.server] - 1, 0)
        self.balancer.ended(request.ticket, outcome, now)


class TwoChoices(Ours):
    """The shorter of two queues, with no delay when both are full. Serve's default does no better."""

    def __init__(self, servers, slots, seed):
        super().__init__(servers, slots, seed)
        self.random = random.Random(seed)

    def choose(self, now):
        for i in self.loads:
            if self.loads[i] >= self.slots:
                self.hear(i, now)
        free = [i for i in self.loads if self.loads[i] < self.slots]
        return min(self.random.sample(free, min(len(free), 2)), key=self.loads.get, default=None)

    def started(self, request, now):
        pass

    def ended(self, request, outcome, now):
        self.loads[request.server] = max(self.loads[request.server] - 1, 0)


class Knowing(TwoChoices):
    """It knows the true paces and loads."""

    def choose(self, now):
        def end_s(i):
            load = len(self.servers[i].running)
            return self.servers[i].pace_s * (load + (len(self.queue) if load >= self.slots else 1))

        best = min(self.loads, key=end_s)
        return best if len(self.servers[best].running) < self.slots else None


def simulate(policy, paces_s, load, *, slots=5, routers=1, cores=1, spread=0.1, count=400, events=(), seed=0):
    """Poisson arrivals at a share of the capacity. `events` are (request's number, server, changes)."""
    rng, servers = random.Random(seed), [Server(pace_s, cores) for pace_s in paces_s]
    routers = [policy(servers, slots, seed + i) for i in range(routers)]
    per_s, requests, now = load * sum(cores / pace_s for pace_s in paces_s), [], 0.0
    for _ in range(count):
        now += rng.expovariate(per_s)
        requests.append(Request(now, rng.lognormvariate(-(spread**2) / 2, spread), rng.choice(routers)))
    now, arrived, left = 0.0, 0, count
    while left:
        busy = [(server, server.rate()) for server in servers if server.running]
        steps_s = [min(request.work for request in server.running) / rate for server, rate in busy]
        steps_s += [requests[arrived].arrived_at - now] if arrived < count else []
        steps_s += [min(0.02, each.balancer.next_release_at(now) - now) for each in routers if each.queue]
        step_s = min(steps_s)
        now += step_s
        for server, rate in busy:
            for request in list(server.running):
                request.work -= step_s * rate
                if request.work < 1e-9:
                    server.running.remove(request)
                    request.latency_s, left = now - request.arrived_at, left - 1
                    request.router.ended(request, server.outcome, now)
        if arrived < count and requests[arrived].arrived_at < now + 1e-9:
            for number, i, changes in events:
                if number == arrived:
                    vars(servers[i]).update(changes)
            requests[arrived].router.queue.append(requests[arrived])
            arrived += 1
        for router in routers:
            while router.queue and (i := router.choose(now)) is not None:
                if len(servers[i].running) < slots:
                    request = router.queue.pop(0)
                    request.server = i
                    servers[i].running.append(request)
                    router.hear(i, now)
                    router.started(request, now)
                router.hear(i, now)
    return requests


def mean_s(requests):
    return fmean(request.latency_s for request in requests)


def p95_s(requests):
    return quantiles([request.latency_s for request in requests], n=20)[-1]


def share(requests, server):
    return fmean(request.server == server for request in requests)


UNLIKE, EQUAL = (FAST_S, SLOW_S), (FAST_S, FAST_S)


@pytest.mark.parametrize("priors", [UNLIKE, None, UNLIKE[::-1]], ids=["passports", "none", "misleading"])
@pytest.mark.parametrize("load", [0.3, 0.6])
def test_on_unlike_replicas_it_matches_a_router_that_knows_their_speeds(priors, load):
    ours, usual, best = (
        simulate(p, UNLIKE, load) for p in (partial(Ours, priors=priors), TwoChoices, Knowing)
    )
    assert mean_s(ours) < min(1.05 * mean_s(best), 0.65 * mean_s(usual))
    assert p95_s(ours) < 0.5 * p95_s(usual)


@pytest.mark.parametrize("options", [{"slots": 1}, {"routers": 3}, {"spread": 1.0}], ids=str)
def test_it_stays_near_that_router_with_one_slot_several_routers_or_uneven_requests(options):
    ours, usual, best = (simulate(p, UNLIKE, 0.3, **options) for p in (Ours, TwoChoices, Knowing))
    assert mean_s(ours) < min(1.15 * mean_s(best), 0.7 * mean_s(usual))


@pytest.mark.parametrize(
    "options", [{}, {"slots": 1}, {"routers": 3}, {"spread": 1.0}, {"cores": 4}, {"load": 1.5}], ids=str
)
def test_on_equal_replicas_it_costs_nothing(options):
    ours, usual = (simulate(p, EQUAL, **{"load": 0.6} | options) for p in (Ours, TwoChoices))
    assert mean_s(ours) < 1.05 * mean_s(usual)
    assert 0.4 < share(ours, 0) < 0.6


def test_under_overload_the_slow_replica_does_its_share():
    for slots in (1, 5):
        assert share(simulate(Ours, UNLIKE, 1.5, slots=slots), 1) == pytest.approx(1 / 6, abs=0.02)


def test_it_notices_a_replica_that_turns_slow_and_one_that_recovers():
    events = [(200, 0, {"pace_s": 10 * FAST_S}), (500, 0, {"pace_s": FAST_S})]
    requests = simulate(partial(Ours, priors=EQUAL), EQUAL, 0.2, count=800, events=events)
    assert share(requests[220:500], 0) < 0.05
    assert share(requests[620:], 0) > 0.4


@pytest.mark.parametrize("outcome", ["failed", "unknown"])
def test_a_replica_that_fails_at_once_is_set_aside_until_it_is_mended(outcome):
    events = [
        (100, 0, {"pace_s": 0.001, "outcome": outcome}),
        (400, 0, {"pace_s": FAST_S, "outcome": "done"}),
    ]
    requests = simulate(Ours, EQUAL, 0.3, count=700, events=events)
    assert share(requests[120:400], 0) < 0.05
    assert share(requests[500:], 0) > 0.4


def test_requests_that_fail_everywhere_are_still_spread():
    events = [(100, i, {"outcome": "failed"}) for i in range(2)]
    assert 0.4 < share(simulate(Ours, EQUAL, 0.6, events=events)[100:], 0) < 0.6


def balancer_of(**replicas):
    balancer = Balancer(0)
    balancer.set_replicas(replicas)
    return balancer


def serve(balancer, key, took_s, outcome="done", count=1, **options):
    for _ in range(count):
        balancer.ended(balancer.started(key, 1, 0, **options), outcome, took_s)


def test_it_starts_from_the_passports():
    balancer = balancer_of(slow=Replica(5, 9.0), fast=Replica(5, 1.0), unmeasured=Replica(5))
    assert balancer.paces_s() == pytest.approx({"slow": 9, "fast": 1, "unmeasured": 3})
    assert balancer.choose({"slow": 0, "fast": 2}, 0) == "fast"
    serve(balancer, "fast", 0.5)
    assert balancer.paces_s()["slow"] == pytest.approx(4.5, rel=0.01)


def test_requests_that_all_turn_quick_are_not_errors():
    balancer = balancer_of(a=Replica(5), b=Replica(5))
    for took_s in [1.0] * 10 + [0.02] * 10:
        for key in "ab":
            serve(balancer, key, took_s, "unknown")
    assert max(balancer.paces_s().values()) < 0.03


def test_a_quick_answer_is_no_error_if_the_replica_was_once_as_quick():
    balancer = balancer_of(a=Replica(5), b=Replica(5))
    serve(balancer, "b", 1.0, "unknown")
    for took_s in (0.01, 2.0, 0.01):
        serve(balancer, "a", took_s, "unknown", count=10)
    assert balancer.paces_s()["a"] < 0.02


def test_a_new_replica_that_answers_at_once_is_not_preferred():
    balancer = balancer_of(old=Replica(5), new=Replica(5))
    serve(balancer, "old", 1.0, "unknown", count=5)
    serve(balancer, "new", 0.005, "unknown", count=20)
    assert balancer.paces_s()["new"] == pytest.approx(1, rel=0.01)


def test_a_request_that_was_cut_short_or_loaded_a_model_shows_no_speed():
    balancer = balancer_of(a=Replica(5))
    serve(balancer, "a", 1.0, count=10)
    serve(balancer, "a", 0.01, "cancelled", count=10)
    serve(balancer, "a", 50.0, count=10, typical=False)
    assert balancer.paces_s()["a"] == pytest.approx(1, rel=0.01)
    serve(balancer, "a", 9.0, "cancelled", count=2)  # such as timeouts
    assert balancer.paces_s()["a"] == pytest.approx(9, rel=0.01)


def test_waiting_for_a_full_replica_has_limits():
    balancer = balancer_of(fast=Replica(1, 1.0), slow=Replica(1, 6.0))
    balancer.started("fast", 1, 0)
    loads = {"fast": 1, "slow": 0}
    assert balancer.choose(loads, 0.5) is None
    assert balancer.choose(loads, 0.5, waiting=8) == "slow"
    assert balancer.choose(loads, 0.5, waited_s=7) == "slow"
    assert balancer.choose(loads, 5) == "slow"  # the fast one seems stuck


@pytest.mark.parametrize(("together_s", "held"), [(2.0, True), (1.0, False)])
def test_requests_take_turns_only_where_they_would_slow_each_other(together_s, held):
    balancer = balancer_of(a=Replica(5))
    serve(balancer, "a", 1.0, count=20)
    for _ in range(3):
        for ticket in [balancer.started("a", load, 0) for load in (1, 2)]:
            balancer.ended(ticket, "done", together_s)
    balancer.sent("a", 10)
    assert (balancer.choose({"a": 1}, 10) is None) == held
    balancer.started("a", 1, 10)
    assert (balancer.choose({"a": 1}, 10.3) is None) == held
    assert balancer.choose({"a": 1}, 10.3, waiting=9) == "a"
    assert balancer.choose({"a": 1}, 10.95) == "a"


def test_only_loads_that_other_routers_caused_are_asked_for():
    balancer = balancer_of(fast=Replica(1, 1.0), slow=Replica(1, 6.0))
    balancer.heard("fast", 0)
    loads = {"fast": 1, "slow": 0}
    assert [balancer.worth_asking(loads, now) for now in (0, 1)] == [[], ["fast"]]
    balancer.started("fast", 1, 1)
    assert balancer.worth_asking(loads, 2) == []


def test_unusable_replicas_serve_only_if_all_are():
    assert balancer_of(a=Replica(5, usable=False), b=Replica(5)).usable() == ["b"]
    assert balancer_of(a=Replica(5, usable=False), b=Replica(5, usable=False)).usable() == ["a", "b"]


def test_replicas_come_and_go_and_leave_nothing_behind():
    balancer = balancer_of(stays=Replica(5))
    serve(balancer, "stays", 2.0, count=5)
    ticket = None
    for key in range(50):
        balancer.set_replicas({"stays": Replica(5), key: Replica(5)})
        if ticket:
            balancer.ended(ticket, "done", 99)
        ticket = balancer.started(key, 1, 0)
    assert balancer.started(0, 1, 0) is None
    assert balancer.paces_s() == pytest.approx({"stays": 2, 49: 2}, rel=0.01)
    balancer.set_replicas({})
    balancer.ended(ticket, "unknown", 1)
    assert balancer.choose({}, 1) is None
