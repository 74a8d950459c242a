"""Tasks and values: which task waits for what, where each value lies, and what is retried, remade or freed.

Events go in and instructions come out. Nothing here recurses, so a chain may be of any length.
"""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from passport.model.errors import TaskLostError
from passport.placement import graph_messages as g
from passport.placement.values import Host, State, Value

FOREIGN, WAITING, ACTIVE, DONE, DROPPED, FAILED = State
# A value is saved once the means to make it again weigh this many times more than itself.
_MOST_KEPT, _LEAST_SAVED_BYTES = 4, 2**20


class Graph:
    def __init__(self, home: str) -> None:
        """`home` is the node that the caller cannot outlive. Values there are safe."""
        self._home = home
        self._open: dict[Value, None] = {}  # the tasks that are WAITING or ACTIVE
        self._saving: dict[Value, None] = {}
        self._hosts: dict[str, Host] = {}
        self._due: deque[Value] = deque()  # tasks whose inputs need a new look
        self._out: list[g.Instruction] = []

    def handle(self, event: g.Event) -> list[g.Instruction]:
        self._HANDLERS[type(event)](self, *event)
        while self._due:
            if (task := self._due.popleft()).state is WAITING:
                self._advance(task)
        out, self._out = self._out, []
        return out

    @property
    def open_tasks(self) -> Collection[Value]:
        return self._open.keys()

    @property
    def is_idle(self) -> bool:
        return not self._open and not self._saving

    def hosts_in_use(self) -> list[str]:
        return [node_id for node_id, host in self._hosts.items() if host.values]

    @staticmethod
    def is_readable(value: Value) -> bool:
        """An input of an active task may cease to be."""
        return value.state is DONE and not (value.host and value.host.lost)

    def close(self) -> None:
        """Let go of all that served only to make values again."""
        for host in self._hosts.values():
            for value in host.values:
                value.job, value.inputs = None, ()
            host.values.clear()
        self._saving.clear()

    # Events

    def _submitted(self, task: Value) -> None:
        for value in task.inputs:
            if value.facts:
                value.facts.uses += 1
        self._begin(task)

    def _made(self, value: Value, data: Any, facts: Any, node_id: str | None, inline_bytes: int) -> None:
        if value.state is not ACTIVE:
            return
        value.state, value.data, value.facts, value.kept_bytes = DONE, data, facts, inline_bytes
        if facts:
            facts.uses += len(value.readers)
        if facts and node_id and node_id != self._home:
            # A node that is not known has left for good.
            value.host = self._hosts.get(node_id) or Host(node_id, lost=True)
            value.host.values[value] = None
        self._end(value)
        for reader in value.readers:
            reader.missing -= 1
            if reader.missing == 0:
                self._due.append(reader)
        if value.host and value.faults < value.retries:
            shares = (each.kept_bytes / max(each.facts.uses if each.facts else 1, 1) for each in value.inputs)
            value.kept_bytes = value.job_bytes + sum(shares)
        else:
            self._forget_job(value)
        if value.host:
            self._free_if_unused(value)
            most_bytes = max(_MOST_KEPT * facts.size_bytes, _LEAST_SAVED_BYTES)
            if value.host and (value.host.draining or value.kept_bytes > most_bytes):
                self._save(value)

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
                message = f"{task.name} was lost {task.faults} time(s), the last because {cause}"
                self._fail(task, TaskLostError(message))
            else:
                self._advance(task)

    def _unreadable(self, value: Value, data: Any) -> None:
        if value.state is DONE and value.data is data:
            self._lose(value)
        if value.state is DROPPED:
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

    def _saved(self, value: Value, data: Any, copy: Any) -> None:
        if value.data is not data or value.state is not DONE:
            return
        self._saving.pop(value, None)
        if copy is not None and value.facts:
            self._leave_host(value)
            self._forget_job(value)
            value.data, value.facts.nodes = copy, frozenset([self._home])
            self._out.append(g.Publish(value))
        self._free_if_unused(value)

    def _node_up(self, node_id: str) -> None:
        self._hosts.setdefault(node_id, Host(node_id)).lost = False

    def _node_draining(self, node_id: str) -> None:
        if host := self._hosts.get(node_id):
            host.draining = True
            for value in host.values:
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

    _HANDLERS: dict[type, Callable[..., None]] = {
        g.Submitted: _submitted,
        g.Made: _made,
        g.Failed: _failed,
        g.Returned: _returned,
        g.Faulted: _faulted,
        g.Unreadable: _unreadable,
        g.Copied: _copied,
        g.Released: _released,
        g.Saved: _saved,
        g.NodeUp: _node_up,
        g.NodeDraining: _node_draining,
        g.NodeLost: _node_lost,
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

    def _outlive_host(self, value: Value) -> None:
        assert value.host and value.facts
        others = value.facts.nodes - {value.host.node_id}
        if value.job is None and others:
            self._leave_host(value)  # Ray may still have one of those copies, and a reader will tell
        else:
            self._lose(value)

    def _lose(self, value: Value) -> None:
        self._leave_host(value)
        if value.job is None:
            what = f"the result of {value.name}" if value.name else "an argument"
            self._fail(value, TaskLostError(f"{what} was lost with its node, and cannot be made again"))
        else:
            value.state, value.data, value.faults = DROPPED, None, value.faults + 1

    def _free_if_unused(self, value: Value) -> None:
        """One that cannot be made again lives on for as long as a job that read it is kept."""
        if value.host and not value.held and not value.readers:
            if value.job is None:
                value.host.values.pop(value, None)
            elif value not in self._saving:
                self._leave_host(value)
                value.state, value.data = DROPPED, None

    def _save(self, value: Value) -> None:
        assert value.host and value.facts
        if value not in self._saving and not value.host.lost:
            self._saving[value], value.kept_bytes = None, value.facts.size_bytes
            self._out.append(g.Save(value, value.data))

    def _leave_host(self, value: Value) -> None:
        self._saving.pop(value, None)
        if value.host:
            value.host.values.pop(value, None)
            value.host = None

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
        for node_id, host in self._hosts.items():
            assert node_id != self._home or not host.values
            for value in host.values:
                assert value.state is DONE and value.host is host and value.facts
                assert value.held or value.readers or value in self._saving
        assert all(value.state is DONE and value.host and not value.host.lost for value in self._saving)
