"""The parts of a Fleet: how they are put together, and taken apart. They live in the dispatcher's thread."""

import math
from collections.abc import Callable, Collection
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import ray

from passport.cluster.fleet.admission import Described
from passport.cluster.fleet.autoscaling import Autoscaling
from passport.cluster.fleet.cards import Cards, OnCard
from passport.cluster.fleet.copies import Copies
from passport.cluster.fleet.devices import Devices
from passport.cluster.fleet.dispatches import Dispatches
from passport.cluster.fleet.followers import Followers
from passport.cluster.fleet.forecasts import Forecasts
from passport.cluster.fleet.graph_driver import GraphDriver, Services
from passport.cluster.fleet.history import History
from passport.cluster.fleet.inspectors import Inspectors
from passport.cluster.fleet.lane_manager import LaneManager, Process, Site
from passport.cluster.fleet.membership import Membership
from passport.cluster.fleet.memory import MemoryReservations
from passport.cluster.fleet.node_news import NodeNews
from passport.cluster.fleet.ray_runs import RayRuns
from passport.cluster.fleet.receipts import Receipts
from passport.cluster.fleet.ref_watcher import RefWatcher
from passport.cluster.fleet.sharing import Sharing
from passport.cluster.fleet.side_lanes import SideLanes
from passport.cluster.fleet.threads import Post, Worker, log
from passport.cluster.fleet.transfers import Transfers
from passport.cluster.fleet.unread_results import UnreadResults
from passport.cluster.nodes.head import head_node, stop_head
from passport.cluster.runtime.connect import own_node
from passport.cluster.runtime.ray_internals import connection
from passport.cluster.runtime.remote import Remote
from passport.cluster.runtime.runtime_env import Environment
from passport.cost import Estimator
from passport.model.errors import ClusterError, PassportError
from passport.model.nodes import Node
from passport.placement import Planner, Policy
from passport.placement import graph_messages as g
from passport.placement import messages as m
from passport.placement.graph import Graph
from passport.placement.values import Value
from passport.placement.view import PlannerView

# How long a CPU lane's process stays warm with no core. It keeps its node from the autoscaler meanwhile, so
# the time is short, and shorter still with a small `idle_s`, except on the head, which is never removed.
_WARM_ON_HEAD_S, _MOST_WARM_S, _LEAST_WARM_S = 120, 30, 2
_SPARE_SHARE = 0.25  # of the head's object store: for inputs that are kept to make values again


class Options(NamedTuple):
    policy: Policy
    exclude: Collection[str]
    max_cpus: float
    share_gpus: bool
    idle_s: tuple[float, float]  # on a CPU, and on a GPU
    environment: Environment


class Parts:
    def __init__(
        self,
        registry: Remote,
        options: Options,
        post: Post,
        tell: Callable[[m.Event], None],
        abort: Callable[[BaseException], None],
    ) -> None:
        self._registry, self._options, self._connection = registry, options, connection()
        head = head_node()
        self._head = head["NodeID"]
        self.home = own_node() or self._head
        actor_options = options.environment.options
        self._copies = Copies(post, self.home, actor_options)
        # Calls that may block go to the janitor, and those that run users' code to the helper.
        self.janitor, self.helper = Worker("janitor"), Worker("helper")

        self.estimator = Estimator(self.home)
        self.planner = Planner(self.estimator, options.policy, options.max_cpus, options.idle_s)
        self.view = view = PlannerView(self.planner)
        self.graph = Graph(self.home, _SPARE_SHARE * head["Resources"].get("object_store_memory", 0))
        services = Services(
            self._find, self._save, self._run_on_ray, self._stop, self._free, self._forget, self._consider
        )
        self.history = history = History()
        self.forecasts = forecasts = Forecasts()
        self.driver = driver = GraphDriver(self.graph, forecasts, post, tell, self.helper, services, history)
        self.cards = cards = Cards(post, driver.report)

        self._inspectors = Inspectors()
        self.membership = membership = Membership(
            registry, self._inspectors, post, options.exclude, options.environment.renew
        )
        self.refs = RefWatcher(
            self._inspectors, lambda: membership.census.answering, self.home, post, driver.report
        )
        self._ray_runs = RayRuns(
            driver, history, post, self.helper, actor_options, self._shunned_nodes, self._node
        )

        self.lanes = lanes = LaneManager(
            post,
            tell,
            self.janitor,
            options.share_gpus,
            actor_options,
            self._is_up,
            self._unusable,
            self._closing,
            self._ended,
        )
        self._memory = MemoryReservations(post, self.janitor)
        receipts = Receipts(driver, self._copies, cards, forecasts)
        self.transfers = Transfers(view, tell)
        self.dispatches = Dispatches(
            driver, receipts, lanes, cards, self._memory, self.transfers, history, view, post, tell
        )
        self.followers = Followers(self.planner, driver, lanes, self.dispatches, forecasts, tell)
        self.side_lanes = SideLanes(lanes, view, post, tell, self.dispatches.crash, options.max_cpus)
        self.sharing = Sharing(view, lanes, self._memory, tell)
        self.devices = Devices(lanes, view, tell, self.sharing.forget)
        self._autoscaling = Autoscaling(view, post, self.janitor)
        self.news = NodeNews(
            membership=membership,
            devices=self.devices,
            lanes=lanes,
            dispatches=self.dispatches,
            driver=driver,
            copies=self._copies,
            sharing=self.sharing,
            side_lanes=self.side_lanes,
            autoscaling=self._autoscaling,
            tell=tell,
            site_of=self._site_of,
            record_doubt=self._record_doubt,
            on_disconnected=lambda reason: abort(ClusterError(reason)),
            share_gpus=options.share_gpus,
        )
        self.unread = UnreadResults(
            self.graph, driver, self.dispatches, self._inspectors, registry, post, self.news.cluster_state
        )

    # These pass calls on to parts that do not yet exist when their callers are built

    def _find(self, value: Value) -> None:
        self.refs.find(value)

    def _save(self, value: Value, data: Any) -> None:
        if type(data) is OnCard:
            self.cards.export(value, data)
            return
        size_bytes = value.facts.size_bytes if value.facts else 0
        self._copies.copy(
            data, size_bytes, self.home, lambda copy: self.driver.report(g.Saved(value, data, copy))
        )

    def _run_on_ray(self, task: Value) -> None:
        self.cards.when_stored(task.inputs, partial(self._ray_runs.launch, task))

    def _free(self, key: bytes, gpus: frozenset[str]) -> None:
        for device_id in gpus:
            for lane in takewhile(bool, (self.lanes.by_id.get((device_id, n)) for n in count())):
                if lane and lane.process:
                    lane.process.dropped.append(key)

    def _forget(self, value: Value) -> None:
        self.cards.forget(value)

    def _consider(self, task: Value) -> None:
        self.followers.consider(task)

    def _closing(self, process: Process) -> None:
        self.driver.report(g.CardClosing(process))

    def _ended(self, process: Process) -> None:
        self.cards.lose(process)
        self.side_lanes.lose(process)

    def _stop(self, task: Value) -> None:
        self._ray_runs.stop(task)
        self.dispatches.stop(task)

    def _shunned_nodes(self) -> list[str]:
        return sorted(self.devices.shunned_nodes() | self.membership.census.with_exclusions)

    def _node(self, node_id: str) -> Node | None:
        described = self.devices.nodes.get(node_id)
        return described and described.node

    def _is_up(self, device_id: str) -> bool:
        status = self.view.device(device_id)
        return status is not None and not status.down

    def _unusable(self, device_id: str, reason: str, for_good: bool) -> None:
        self.devices.mark_unusable(device_id, reason, for_good)

    def _site_of(self, described: Described) -> Site:
        node_id = described.node.ray_node_id
        warm_s = max(_MOST_WARM_S * min(self._options.idle_s[0], 1), _LEAST_WARM_S)
        warm_s = _WARM_ON_HEAD_S if node_id == self._head else warm_s
        return Site(described.node, self._inspectors.name_prefix(node_id), described.excused, warm_s)

    def tick(self, now: float) -> None:
        self.dispatches.expire(now)
        self.lanes.tick(now)
        self._memory.expire(now)
        used = {lane.id[0] for lane in self.lanes.by_id.values() if lane.wanted}
        self.membership.probing.note_use(used, self.news.taken, now)
        paused = self.devices.nodes_with_outsiders() if self.view.queued else set()
        self.membership.watches = self.news.watches({self._head, *self.graph.hosts_in_use(), *paused})

    # The store

    def save_costs(self) -> None:
        if rows := self.estimator.unsaved():
            self.janitor.add(self._store, "what the tasks cost", "record_runs", rows)

    def _record_doubt(self, device_id: str, reason: str) -> None:
        self.janitor.add(self._store, f"that {device_id} seems slow", "act", "doubt", device_id, reason)

    def _store(self, what: str, *call: Any) -> None:
        try:
            if ray.is_initialized() and connection() == self._connection:
                self._registry.ask(*call, timeout_s=30)
        except PassportError as error:
            log.warning("%s was not saved: %s", what, error)

    def close(self) -> None:
        """Give everything back. Steps that may block go to the janitor's thread, which ends last."""
        self.membership.stop()
        self.refs.stop()
        self._autoscaling.withdraw()
        self.dispatches.abandon()
        self._ray_runs.stop_all()
        self._memory.expire(math.inf)
        self.graph.close(self.driver.futures.held())
        self.driver.futures.close()
        for lane in self.lanes.by_id.values():
            self.lanes.discard(lane)
        self.save_costs()
        self.helper.finish()
        for step in (
            self.membership.join,
            self.refs.thread.join,
            self._inspectors.close,
            partial(stop_head, self._registry),
        ):
            self.janitor.add(step)
        self.janitor.finish()
