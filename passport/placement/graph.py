"""Tasks and values: which task waits for what, where each value lies, and what is retried, remade or freed.

Events go in and instructions come out. Nothing here recurses, so a chain may be of any length.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import chain
from typing import Any

from passport.model.errors import TaskLostError
from passport.model.units import counted
from passport.placement import graph_messages as g
from passport.placement.lineage import keeps_too_much, weigh
from passport.placement.values import Host, State, Value

FOREIGN, WAITING, ACTIVE, DONE, DROPPED, FAILED = State


class Graph:
    def __init__(self, home: str, spare_bytes: float = 0) -> None:
        """`home` is the node that the caller cannot outlive. Values there are safe.

        `spare_bytes` is room for the tasks and arguments that could make values again.
        """
        self._home = home
        self._spare_bytes = spare_bytes  # what is left of them
        self._serial = 0
        self._open: dict[Value, None] = {}  # the tasks that are WAITING or ACTIVE
        self._saving: dict[Value, None] = {}
        self._hosts: dict[str, Host] = {}
        self._cards: dict[Hashable, Host] = {}
        self._due: deque[Value] = deque()  # tasks whose inputs need a new look
        self._out: list[g.Instruction] = []

    def handle(self, event: g.Event) -> list[g.Instruction]:
        self._HANDLERS[type(event)](self, *event)
        while self._due:
            if (task := self._due.popleft()).state is WAITING:
                self._advance(task)
            elif task.state is ACTIVE and task.missing:  # it was sent ahead, and an input has failed
                self._fail(task, next(value.error for value in task.inputs if value.error is not None))
        out, self._out = self._out, []
        return out

    @property
    def open_tasks(self) -> Collection[Value]:
        return self._open.keys()

    @property
    def is_idle(self) -> bool:
        return not self._open and not self._saving

    def hosts_in_use(self) -> list[str]:
        return [host.node_id for host in (*self._hosts.values(), *self._cards.values()) if host.values]

    @property
    def uses_cards(self) -> bool:
        return any(card.values for card in self._cards.values())

    @staticmethod
    def is_readable(value: Value) -> bool:
        """Whether the value can be read now. Even an active task's input may have been lost since."""
        return value.state is DONE and not (value.host and value.host.lost)

    def close(self, held: Iterable[Value]) -> None:
        """Let go of all that served only to make values again. `held` are those that the caller holds."""
        hosts = *self._hosts.values(), *self._cards.values()
        for value in chain(held, *(host.values for host in hosts)):
            value.job, value.inputs = None, ()
        for host in hosts:
            host.values.clear()
        self._saving.clear()

    # Events

    def _submitted(self, task: Value) -> None:
        task.serial = self._serial = self._serial + 1
        for value in task.inputs:
            if value.facts:
                value.facts.uses += 1
        self._begin(task)

    def _sent(self, tasks: Sequence[Value]) -> None:
        for task in tasks:
            task.state, task.kept_bytes, task.path_bytes = ACTIVE, task.job_bytes, task.job_bytes
            task.may_stay = not task.faults and task.retries > 0
            if task.inputs:
                weigh(task)
                # Decide now whether the result may stay on the GPU only. By the time the graph hears that
                # it was made, its reader may have overwritten it.
                like_bytes = max(value.facts.size_bytes if value.facts else 0 for value in task.inputs)
                if keeps_too_much(task, like_bytes, self._spare_bytes):
                    task.may_stay, task.kept_bytes, task.path_bytes = False, like_bytes, like_bytes

    def _made(
        self, value: Value, data: Any, facts: Any, node_id: str | None, inline_bytes: int, card: Hashable
    ) -> None:
        if value.state is not ACTIVE:
            return
        value.state, value.data, value.facts = DONE, data, facts
        if facts:
            facts.uses += len(value.readers)
        if card:
            assert node_id and value.may_stay
            value.host = self._cards.get(card) or self._cards.setdefault(card, Host(node_id, is_card=True))
            value.host.values[value] = None
            self._charge(value)
        else:
            value.kept_bytes = inline_bytes
        self._end(value)
        for reader in value.readers:
            reader.missing -= reader.missing > 0
            if reader.missing == 0:
                self._due.append(reader)
        if not card:
            self._lodge(value, node_id if facts else None)
        self._free_if_unused(value)
        self._save_if_unsafe(value)

    def _failed(self, task: Value, error: BaseException) -> None:
        if task in self._open:
            self._fail(task, error)

    def _returned(self, task: Value) -> None:
        if task.state is ACTIVE:
            self._advance(task)

    def _faulted(self, task: Value, cause: str) -> None:
        if task.state is ACTIVE:
            task.faults += 1
            if task.faults > task.retries:
                message = f"{task.name} was lost {counted(task.faults, 'time')}, the last because {cause}"
                self._fail(task, TaskLostError(message))
            else:
                self._advance(task)

    def _unreadable(self, value: Value, data: Any) -> None:
        if value.state is DONE and value.data is data:
            self._lose(value)
        if value.state is DROPPED and value.readers:
            self._begin(value)

    def _copied(self, value: Value, node_id: str, gpu: str | None) -> None:
        if facts := value.facts:
            if facts.nodes and node_id not in facts.nodes:
                facts.nodes |= {node_id}
            if gpu and gpu not in facts.gpus:
                facts.gpus |= {gpu}

    def _released(self, value: Value) -> None:
        value.held = False
        self._free_if_unused(value)

    def _wanted(self, value: Value) -> None:
        if value.host and value.host.is_card:
            self._save(value)

    def _saved(self, value: Value, data: Any, copy: Any) -> None:
        if value.data is not data or value.state is not DONE:
            return
        assert value.facts
        self._saving.pop(value, None)
        card = value.host if value.host and value.host.is_card else None
        if copy is not None:
            self._leave_host(value)
            node_id = card.node_id if card else self._home
            value.data, value.facts.nodes, value.facts.on_card = copy, frozenset([node_id]), False
            self._lodge(value, node_id)
            self._out.append(g.Publish(value))
        elif card:
            self._lose(value)
        self._free_if_unused(value)
        if card:
            self._save_if_unsafe(value)

    def _card_closing(self, card: Hashable) -> None:
        for key, host in self._cards.items():
            for value in host.values if card in (key, None) else ():
                self._save(value)

    def _card_lost(self, card: Hashable) -> None:
        if host := self._cards.pop(card, None):
            for value in list(host.values):
                self._lose(value)

    def _node_up(self, node_id: str) -> None:
        self._hosts.setdefault(node_id, Host(node_id)).lost = False

    def _node_draining(self, node_id: str) -> None:
        if host := self._hosts.get(node_id):
            host.draining = True
            for each in (host, *self._cards.values()):
                for value in each.values if each.node_id == node_id else ():
                    self._save(value)

    def _node_lost(self, node_id: str, for_good: bool) -> None:
        """Its values are made again only when someone reads them: a frozen node may yet come back."""
        if host := self._hosts.get(node_id):
            host.lost = True
            for value in [value for value in self._saving if value.host is host]:
                del self._saving[value]
                self._free_if_unused(value)
            if for_good:
                del self._hosts[node_id]

    def _last_chance(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.job and value.host and value.host.lost:
                self._lose(value)

    _HANDLERS: dict[type, Callable[..., None]] = {
        g.Submitted: _submitted,
        g.Sent: _sent,
        g.Made: _made,
        g.Failed: _failed,
        g.Returned: _returned,
        g.Faulted: _faulted,
        g.Unreadable: _unreadable,
        g.Copied: _copied,
        g.Released: _released,
        g.Wanted: _wanted,
        g.Saved: _saved,
        g.CardClosing: _card_closing,
        g.CardLost: _card_lost,
        g.NodeUp: _node_up,
        g.NodeDraining: _node_draining,
        g.NodeLost: _node_lost,
        g.LastChance: _last_chance,
    }

    # Tasks

    def _begin(self, task: Value) -> None:
        task.state, self._open[task] = WAITING, None
        for value in task.inputs:
            value.readers[task] = None
        self._due.append(task)

    def _advance(self, task: Value) -> None:
        missing = 0
        for value in task.inputs:
            if value.state is DONE and value.host and value.host.lost:
                self._outlive_host(value)
            if value.state is FAILED:
                assert value.error is not None
                self._fail(task, value.error)
                return
        for value in task.inputs:
            if value.state is DROPPED:
                self._begin(value)
            elif value.state is FOREIGN:
                value.state = ACTIVE
                self._out.append(g.Find(value))
            missing += value.state is not DONE
        task.state, task.missing = WAITING if missing else ACTIVE, missing
        if not missing:
            self._out.append(g.Ready(task))

    def _end(self, task: Value) -> None:
        self._open.pop(task, None)
        self._out.append(g.Publish(task))
        for value in task.inputs:
            value.readers.pop(task, None)
            self._free_if_unused(value)

    def _fail(self, value: Value, error: BaseException) -> None:
        value.state, value.error, value.data = FAILED, error, None
        self._end(value)
        self._forget_job(value)
        self._due += value.readers

    # Values

    def _lodge(self, value: Value, node_id: str | None) -> None:
        """Record that the value is in that node's object store. A small or foreign value has no node."""
        if node_id and node_id != self._home:
            # A node that is not known has left for good.
            value.host = self._hosts.get(node_id) or Host(node_id, lost=True)
            value.host.values[value] = None
        if value.host and value.faults < value.retries:
            weigh(value)
            self._charge(value)
        else:
            self._forget_job(value)

    def _charge(self, value: Value) -> None:
        value.charged_bytes = value.kept_bytes
        self._spare_bytes -= value.charged_bytes

    def _save_if_unsafe(self, value: Value) -> None:
        if (host := value.host) and value.facts:
            node, spare_bytes = self._hosts.get(host.node_id), self._spare_bytes + value.charged_bytes
            if (node and node.draining) or (
                not host.is_card and keeps_too_much(value, value.facts.size_bytes, spare_bytes)
            ):
                self._save(value)

    def _outlive_host(self, value: Value) -> None:
        assert value.host and value.facts
        others = value.facts.nodes - {value.host.node_id}
        if value.job is None and others:
            self._leave_host(value)  # Ray may still have one of those copies, and a reader will tell
        else:
            self._lose(value)

    def _lose(self, value: Value) -> None:
        """What the caller holds is made again at once, since it may be read after the Fleet has ended."""
        self._free_on_gpus(value)
        self._leave_host(value)
        if value.job is None:
            what = f"the result of {value.name}" if value.name else "an argument"
            self._fail(value, TaskLostError(f"{what} was lost with its node, and cannot be made again"))
        else:
            value.state, value.data, value.faults = DROPPED, None, value.faults + 1
            if value.held:
                self._begin(value)

    def _free_if_unused(self, value: Value) -> None:
        """A value that cannot be made again is kept for as long as a job that read it is kept."""
        if value.held or value.readers or value in self._saving:
            return
        self._free_on_gpus(value)
        if value.host and value.job is None:
            value.host.values.pop(value, None)
        elif value.host:
            self._leave_host(value)
            value.state, value.data = DROPPED, None

    def _free_on_gpus(self, value: Value) -> None:
        """An argument stays cached, as the caller may give it again."""
        if value.name and value.facts and value.facts.gpus:
            self._out.append(g.Free(value.facts.key, value.facts.gpus))
            value.facts.gpus = frozenset()

    def _save(self, value: Value) -> None:
        assert value.host and value.facts
        if value not in self._saving and not value.host.lost:
            self._saving[value] = None
            if not value.host.is_card:
                value.kept_bytes = value.path_bytes = value.facts.size_bytes
            self._out.append(g.Save(value, value.data))

    def _leave_host(self, value: Value) -> None:
        self._saving.pop(value, None)
        if value.host:
            value.host.values.pop(value, None)
            self._spare_bytes += value.charged_bytes
            value.host, value.charged_bytes = None, 0

    @staticmethod
    def _forget_job(value: Value) -> None:
        value.job, value.inputs = None, ()
        if value.facts:
            value.kept_bytes = value.facts.size_bytes

    def check(self) -> None:
        """Asserts what must hold between any two events."""
        assert not self._due and not self._out
        for task in self._open:
            assert task.state in (WAITING, ACTIVE) and task.job is not None and task.faults <= task.retries
            assert all(task in value.readers for value in task.inputs)
            if task.state is WAITING:
                assert 1 <= task.missing <= sum(value.state is not DONE for value in task.inputs)
                assert any(value.state in (WAITING, ACTIVE) for value in task.inputs)
                assert not any(value.state in (FAILED, FOREIGN) for value in task.inputs)
            for value in task.inputs:
                assert all(reader in self._open for reader in value.readers)
                assert value.state is not DROPPED or (value.job is not None and value.data is None)
        for host in (*self._hosts.values(), *self._cards.values()):
            assert host.is_card or host.node_id != self._home or not host.values
            for value in host.values:
                assert value.state is DONE and value.host is host and value.facts
                assert value.facts.on_card == host.is_card and (value.job is not None or not host.is_card)
                assert value.held or value.readers or value in self._saving
        assert all(value.state is DONE and value.host and not value.host.lost for value in self._saving)
