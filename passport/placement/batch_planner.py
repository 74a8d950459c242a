"""Which rows of a `map_batches` go to which device next, so that all devices end together."""

import math
from bisect import insort
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from passport.placement.batch_sizes import BatchSizer

_CALL_S = 1e-3  # the caller's own time for a batch, which all lanes share
_DEPTH = 2  # batches for each lane: one computes, and one is on its way
_SHRUNK_IN_FIXED = 8  # near the end, a batch is not halved below this many times its fixed cost
# How overdue a batch must be before an idle device gets it too: if that device has been timed, and if not.
_PATIENCE_S, _PATIENCE_UNTIMED_S = 0.25, 5.0
_STEADY_S, _WORTH_S = 1.0, 2.0


@dataclass(eq=False)
class Span:
    start: int
    stop: int
    node: str | None = None  # the node that has fetched the block of these rows
    runs: int = 0  # under way
    moves: int = 0
    is_done: bool = False

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(eq=False)
class Device:
    id: str | None  # None: the Fleet chooses
    node: str = ""
    lanes: int = 0  # none while it cannot be used
    sizer: BatchSizer = field(default_factory=BatchSizer)
    batches: dict["Batch", None] = field(default_factory=dict)
    idle_at: float = math.inf  # when it last had a lane with no batch, or was not timed yet

    def busy_s(self, now: float) -> float:
        """Work left on all its lanes together. A batch that is t seconds overdue is given t more."""
        return sum(max(min(b.due_at - now, b.predicted_s), now - b.due_at) for b in self.batches)

    def wait_s(self, now: float) -> float:
        return self.busy_s(now) / self.lanes if len(self.batches) >= self.lanes > 0 else 0.0


@dataclass(eq=False, frozen=True)
class Batch:
    span: Span
    device: Device
    predicted_s: float
    due_at: float


class BatchPlanner:
    def __init__(self, may_move: Callable[[Batch], bool]) -> None:
        """`may_move` says whether a second device may get an overdue batch."""
        self._may_move = may_move
        self._devices: dict[str, Device] = {}
        self._anywhere = Device(None)
        self._usable: list[Device] = []
        self._free: list[Span] = []  # in order
        self.known_rows = self.free_rows = 0

    def set_devices(self, devices: Mapping[str, tuple[str, int]]) -> None:
        """`devices` gives each device's node and number of lanes.

        If it is empty, a batch goes to the Fleet unplaced. The Fleet waits for a device, or says why not.
        """
        for id_ in devices.keys() | self._devices.keys():
            device = self._devices.setdefault(id_, Device(id_))
            device.node, device.lanes = devices.get(id_, (device.node, 0))
        self._anywhere.lanes = int(not devices)
        self._usable = [self._devices[id_] for id_ in devices] or [self._anywhere]

    def add_rows(self, count: int, *, is_block: bool = False) -> None:
        """A node that needs a row of a block must fetch all of it."""
        if not is_block and self._free and self._free[-1].stop == self.known_rows:
            self._free[-1].stop += count
        elif count:
            self._free.append(Span(self.known_rows, self.known_rows + count))
        self.known_rows += count
        self.free_rows += count

    def rows_ahead(self) -> int:
        """How many rows to read in advance: enough to fill the lanes, and to see the end coming."""
        return (_DEPTH + 1) * sum(device.lanes * device.sizer.size() for device in self._usable)

    def behind(self, now: float, is_end_known: bool) -> set[str]:
        """The devices that have been busy without a pause, if enough work is left to repay more lanes."""
        rate = sum(device.lanes * device.sizer.rate for device in self._usable)
        if is_end_known and self.free_rows < _WORTH_S * rate:
            return set()
        return {d.id for d in self._usable if d.id and d.sizer.is_timed and now > d.idle_at + _STEADY_S}

    def lacks_block(self) -> bool:
        """Whether a node would have to fetch a block that another node works on."""
        return len(self._free) < len({device.node for device in self._usable})

    def plan(self, now: float, is_end_known: bool) -> Iterator[Batch]:
        devices = sorted(self._usable, key=lambda device: -device.sizer.rate)
        timed = [device for device in devices if device.sizer.is_timed]
        rate = sum(device.lanes / device.sizer.row_s for device in timed)
        # Waiting, and the fixed cost of one more batch, count as the rows that could be done meanwhile.
        rows = self.free_rows + sum(
            (d.busy_s(now) + d.lanes * d.sizer.fixed_s) / d.sizer.row_s for d in timed
        )
        rows = rows if is_end_known else math.inf
        for depth in range(1, _DEPTH + 1):
            for device in devices if depth == 1 else timed:
                while self._free and len(device.batches) < depth * device.lanes:
                    size = self._size(device, timed, rows, rate, now) if device.sizer.is_timed else 1
                    # A lane's first run may have been spent on imports, so it gets one more row to try.
                    is_trial = not size and depth == 1 and device.sizer.runs <= device.lanes
                    if not size and not is_trial:
                        break
                    yield self._start(self._take(size or 1, device.node), device, now, is_trial)
        for device in devices:
            if len(device.batches) < device.lanes or not device.sizer.is_timed:
                device.idle_at = now
        if not self._free:
            yield from self._move_overdue(devices, now)

    def _size(self, device: Device, timed: list[Device], rows: float, rate: float, now: float) -> int:
        sizer, wait_s = device.sizer, device.wait_s(now)
        fair = sizer.rows_in(rows / rate - wait_s)
        if fair < 1:
            end_s, others = wait_s + sizer.seconds(1), rate - device.lanes / sizer.row_s
            soonest_s = min(other.wait_s(now) + other.sizer.seconds(1) for other in timed)
            if end_s > soonest_s and end_s * others > rows:
                return 0
        if len(timed) > 1 or device.lanes > 1:  # half, as the estimates may be off
            fair = min(fair, max(fair / 2, sizer.rows_in(_SHRUNK_IN_FIXED * sizer.fixed_s)))
        return math.ceil(min(sizer.size(), max(fair, 1, sizer.fixed_s / sizer.row_s)))

    def _take(self, size: int, node: str) -> Span:
        free = self._free
        index = min(range(len(free)), key=lambda i: 0 if free[i].node == node else 2 if free[i].node else 1)
        taken = Span(free[index].start, free[index].start)
        while taken.rows < size and index < len(free) and free[index].start == taken.stop:
            span = free[index]
            taken.stop = span.start = min(span.stop, taken.start + size)
            span.node = node
            if not span.rows:
                del free[index]
        self.free_rows -= taken.rows
        return taken

    def _start(self, span: Span, device: Device, now: float, is_trial: bool = False) -> Batch:
        predicted_s = 0.0 if is_trial else device.sizer.seconds(span.rows)  # a trial is overdue at once
        batch = Batch(span, device, predicted_s, now + device.wait_s(now) + predicted_s)
        device.batches[batch] = None
        span.runs += 1
        return batch

    def _move_overdue(self, devices: list[Device], now: float) -> Iterator[Batch]:
        """A lane may be slow to open, or Ray may have given its core to another job."""
        overdue = [b for device in devices for b in device.batches if now - b.due_at > b.predicted_s]
        for idle in devices if overdue else ():
            patience_s = _PATIENCE_S if idle.sizer.is_timed else _PATIENCE_UNTIMED_S
            for batch in overdue:
                span, late_s = batch.span, now - batch.due_at
                if (
                    len(idle.batches) < idle.lanes
                    and batch.device is not idle
                    and span.runs == 1
                    and not span.is_done
                    and span.rows <= idle.sizer.most_rows
                    and late_s > max(idle.sizer.seconds(span.rows), patience_s * 2**span.moves)
                    and self._may_move(batch)
                ):
                    span.moves += 1
                    yield self._start(span, idle, now)

    def finished(self, batch: Batch, seconds: float, size_bytes: float) -> None:
        call_s = _CALL_S * sum(device.lanes for device in self._usable)
        batch.device.sizer.observe(batch.span.rows, max(seconds, _CALL_S), size_bytes, call_s)
        batch.span.is_done = True
        self.returned(batch)

    def returned(self, batch: Batch) -> None:
        """Take back a batch. Its rows are free again, unless they are done or under way elsewhere."""
        span = batch.span
        del batch.device.batches[batch]
        span.runs -= 1
        if not span.runs and not span.is_done:
            insort(self._free, Span(span.start, span.stop), key=lambda free: free.start)
            self.free_rows += span.rows

    def out_of_memory(self, batch: Batch, now: float) -> Batch | None:
        """A single row comes back as a batch for the Fleet to place: it tries the other devices."""
        batch.device.sizer.ran_out_of_memory(batch.span.rows)
        again = self._start(batch.span, self._anywhere, now) if batch.span.rows == 1 else None
        self.returned(batch)
        return again
