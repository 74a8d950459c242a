"""A request router for Ray Serve, which sends each request where it will end soonest.

Serve pickles this module by value, and runs a router for each handle, on an event loop that must not block.
"""

# ruff: noqa: E402

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from passport.model.extras import require

require("ray.serve", "2.61", "serve")

from ray.exceptions import ActorDiedError, RayTaskError, TaskCancelledError
from ray.serve.request_router import (
    FIFOMixin,
    MultiplexMixin,
    PendingRequest,
    ReplicaID,
    RequestRouter,
    RunningReplica,
)

from passport.cluster.nodes.speeds import Speed, SpeedReader, speed_of
from passport.cluster.runtime.ray_internals import http_status_of, locations_of, on_completed
from passport.model.classes import find_class
from passport.model.errors import UsageError, unknown
from passport.placement.routing import Balancer, Outcome, Replica, Ticket

log = logging.getLogger("passport")

_DEFAULT_CLASS = "dense_linear"
_READ_EVERY_S = 2
_STATUS_S = 0.25  # a proxy that has not read an answer by then has lost its client
_POLL_S = 0.02  # nothing tells a router that another one's request has ended
_TURN_S = 2.0  # a backlogged router would refill every free slot, so it lets other routers in this often
_UNREACHABLE_S = 1.0


class Router(FIFOMixin, MultiplexMixin, RequestRouter):
    """For `RequestRouterConfig(request_router_class=Router)`.

    `request_router_kwargs` may give `kernel_class`, the class that the requests' work resembles, and `store`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # False over ray://, where Serve reports neither queue lengths nor accepted requests.
        self._is_informed = kwargs.get("use_replica_queue_len_cache", False)
        self._balancer: Balancer[ReplicaID] = Balancer()
        self._kernel_class, self._store = _DEFAULT_CLASS, None
        self._speeds: dict[str, list[Speed]] = {}
        self._reading: asyncio.Task[None] | None = None
        self._has_read = asyncio.Event()  # requests wait for the passports, to avoid quarantined devices
        self._changed = asyncio.Event()  # a replica may have room now
        self._choosing = asyncio.Lock()
        self._questions: dict[ReplicaID, asyncio.Task[None]] = {}  # a replica gets nothing until it answers
        self._turn_began_at = time.monotonic()

    def initialize_state(self, kernel_class: str = _DEFAULT_CLASS, store: Any = None, **others: Any) -> None:
        # Warnings only: after an exception here, Serve would leave every request waiting for ever.
        self._store = store
        try:
            self._kernel_class = find_class(kernel_class).name
        except UsageError as error:
            log.warning("Serve's router: %s", error)
        for name in others:
            log.warning("Serve's router: %s", unknown("option", name, ("kernel_class", "store")))

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        self._keep_reading()
        if len(candidate_replicas) > 1:
            await self._has_read.wait()
        if pending_request and pending_request.metadata.multiplexed_model_id:
            return self._choose_for_model(pending_request)
        if not self._is_informed:
            if pending_request:
                pending_request.routing_context.should_backoff = True
            return [[self.curr_replicas[id_] for id_ in self._balancer.usable()]]
        # One at a time, and only once Serve has sent the previous request and counted it.
        async with self._choosing:
            await asyncio.sleep(0)
            best = await self._choose(pending_request.created_at if pending_request else time.time())
            return [] if best is None else [[self.curr_replicas[best]]]

    async def _choose(self, created_at: float) -> ReplicaID | None:
        """Waits until the right replica has room. Serve's own retries would sleep for up to half a second."""
        balancer = self._balancer
        while self.curr_replicas:
            await self._ask(balancer.worth_asking(self._loads(balancer.usable()), time.monotonic()))
            self._changed.clear()
            now, waiting = time.monotonic(), max(self.num_pending_requests, 1)
            best = balancer.choose(self._loads(balancer.usable()), now, waiting, time.time() - created_at)
            if best is None:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(
                        self._changed.wait(), min(_POLL_S, balancer.next_release_at(now) - now)
                    )
            elif self.replica_queue_len_cache.get(best) is None:  # long unused, or it was unreachable
                await self._ask([best])
            elif time.time() - created_at < _POLL_S:
                self._turn_began_at = now
                return best
            elif now - self._turn_began_at < _TURN_S:
                return best
            else:
                await asyncio.sleep(2 * _POLL_S)
                self._turn_began_at = time.monotonic()
        return None

    def _choose_for_model(self, request: PendingRequest) -> list[list[RunningReplica]]:
        """Serve says which replicas suit the model, and when to try others."""
        if not (suited := self.apply_multiplex_routing(request)):
            return []
        usable = self._balancer.usable()
        ids = [id_ for id_ in usable if id_ in suited] or usable
        best = self._balancer.choose(self._loads(ids), time.monotonic(), waited_s=float("inf"))
        ranks = ([id_ for id_ in ids if id_ == best], [id_ for id_ in ids if id_ != best])
        return [[self.curr_replicas[id_] for id_ in rank] for rank in ranks if rank]

    def _loads(self, ids: Iterable[ReplicaID]) -> dict[ReplicaID, int]:
        return {id_: self.replica_queue_len_cache.get(id_) or 0 for id_ in ids if id_ not in self._questions}

    async def _ask(self, ids: list[ReplicaID]) -> None:
        """Ask these replicas for their loads. A late answer still counts, but nobody waits for it."""
        if questions := {id_: asyncio.create_task(self._question(self.curr_replicas[id_])) for id_ in ids}:
            self._questions |= questions
            await asyncio.wait(questions.values(), timeout=self.queue_len_response_deadline_s)

    async def _question(self, replica: RunningReplica) -> None:
        try:
            load = await replica.get_queue_len(deadline_s=self.max_queue_len_response_deadline_s)
            self.on_new_queue_len_info(replica.replica_id, load)
        except ActorDiedError:
            self.on_replica_actor_died(replica.replica_id)
        except Exception:
            self.on_replica_actor_unavailable(replica.replica_id)
            await asyncio.sleep(_UNREACHABLE_S)
        finally:
            self._questions.pop(replica.replica_id, None)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._describe_replicas()
        if replicas:
            self._keep_reading()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._describe_replicas()

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._balancer.sent(replica_id, time.monotonic())

    def on_new_queue_len_info(self, replica_id: ReplicaID, num_ongoing_requests: int) -> None:
        super().on_new_queue_len_info(replica_id, num_ongoing_requests)
        self._balancer.heard(replica_id, time.monotonic())
        self._changed.set()

    def decrement_queue_len_cache(self, replica_id: ReplicaID) -> None:
        super().decrement_queue_len_cache(replica_id)
        self._changed.set()

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if result is None or (replica := self.curr_replicas.get(replica_id)) is None:
            return
        model = pending_request.metadata.multiplexed_model_id
        loaded = not model or model in replica.multiplexed_model_ids
        load, loop = self.replica_queue_len_cache.get(replica_id) or 1, asyncio.get_running_loop()
        ticket = self._balancer.started(replica_id, load, time.monotonic(), typical=loaded)

        reply = None if pending_request.metadata.is_streaming else _reply_of(result)
        status = http_status_of(result) if pending_request.metadata.is_http_request else None

        def report(outcome: Outcome) -> None:  # in one of Ray's threads
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._ended, ticket, outcome)

        def done(value: Any) -> None:
            with contextlib.suppress(RuntimeError):
                if status is None:
                    loop.call_soon_threadsafe(_find_outcome, value, reply, report)
                else:
                    loop.call_soon_threadsafe(loop.call_later, _STATUS_S, status.cancel)
                    status.add_done_callback(lambda _: _judge_status(status, value, report))

        # `on_request_completed` does not say how a request ended, and a parent's calls all share one id.
        result.add_done_callback(done)

    def _ended(self, ticket: Ticket | None, outcome: Outcome) -> None:
        if ticket:
            self._balancer.ended(ticket, outcome, time.monotonic())
        self._changed.set()

    def _describe_replicas(self) -> None:
        replicas = {}
        for id_, replica in self.curr_replicas.items():
            gpu_ids = (replica.routing_stats or {}).get("gpu_ids")
            devices = self._speeds.get(replica.node_id, [])
            speed = speed_of(devices, gpu_ids if isinstance(gpu_ids, list) else None)
            replicas[id_] = Replica(replica.max_ongoing_requests, *speed)
        self._balancer.set_replicas(replicas)
        for id_ in self._questions.keys() - replicas.keys():
            self._questions.pop(id_).cancel()
        self._changed.set()

    def _keep_reading(self) -> None:
        if self._reading is None or self._reading.done():
            self._has_read.clear()  # what it knew is old
            reader = SpeedReader(self._store, self._kernel_class)
            self._reading = asyncio.create_task(Router._read(weakref.ref(self), reader))

    @staticmethod
    async def _read(owner: "weakref.ref[Router]", reader: SpeedReader) -> None:
        """Serve never closes a router, so this ends by itself once the router is gone or empty."""
        failures = 0
        while True:
            speeds, trouble = await reader.read()
            failures = failures + 1 if trouble else 0
            if failures == 1 and reader.is_connected:
                log.warning("Serve's router gets no new passports: %s", trouble)
            if (router := owner()) is None:
                return
            if (speeds := router._speeds | speeds if trouble else speeds) != router._speeds:
                router._speeds = speeds
                router._describe_replicas()
            router._has_read.set()
            del router
            doublings = 0 if reader.has_actor else min(failures - 1, 4)
            await asyncio.sleep(_READ_EVERY_S * 2**doublings)
            router = owner()
            if not (router and router.curr_replicas and reader.is_connected):
                return
            del router


def _reply_of(result: Any) -> Any:
    """The ObjectRef of a request's reply. None if the reply travels by gRPC."""
    try:
        return result.to_object_ref()
    except RuntimeError as error:
        error.__traceback__ = None  # Serve raises one object each time, whose traceback would grow
        return None


def _judge_status(status: "Future[int]", value: Any, report: Callable[[Outcome], None]) -> None:
    if status.cancelled() or isinstance(value, BaseException):
        _find_outcome(value, None, report)
    else:  # a bad request is not the replica's fault, but neither does it show its speed
        report("done" if status.result() < 400 else "cancelled" if status.result() < 500 else "failed")


def _find_outcome(value: Any, reply: Any, report: Callable[[Outcome], None]) -> None:
    """`value` is Ray's own error, a gRPC call, or None. A handler's error shows only in its reply."""
    if isinstance(value, BaseException):
        report("cancelled" if isinstance(getattr(value, "cause", value), TaskCancelledError) else "failed")
    elif reply is None:
        report("cancelled" if hasattr(value, "cancelled") and value.cancelled() else "unknown")
    elif locations_of([reply]).get(reply, {}).get("node_ids"):  # too large to be an error, or to fetch
        report("done")
    else:
        on_completed(reply, lambda answer: report("failed" if isinstance(answer, RayTaskError) else "done"))
