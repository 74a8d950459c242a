"""`Fleet.trace`: the latest runs of tasks, and a file in Chrome's trace format that shows them."""

import heapq
import json
import math
import struct
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from passport.cluster.fleet.clocks import Offset
from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.side_lanes import SIDE_SUFFIX, is_side_device

MOST_SPANS = 100_000  # about 10 MB
OUTCOMES = ("ok", "raised", "lost", "stopped")
OK, RAISED, LOST, STOPPED = range(len(OUTCOMES))
# A span's own figures: its outcome, its start on its node's clock, and its seconds in all, computing, and
# waiting. NaN is for what was not measured. As bytes they are small, and the garbage collector skips them.
FIGURES = struct.Struct("=B4d")
_NO_OFFSET = Offset(0.0, 0.0)


class Context(NamedTuple):
    """What the spans of one function in one batch have in common."""

    function: str
    place: Placement
    lane: int | None  # None for a task that Ray ran
    offset: Offset = _NO_OFFSET


class Snapshot(NamedTuple):
    contexts: list[Context]
    figures: list[bytes]
    dropped: int
    began: float  # when the Fleet did, on the caller's clock
    began_unix_s: float


class Timeline:
    """A span is an item of `contexts`, and the item at the same place in `figures`."""

    def __init__(self) -> None:
        self.contexts: deque[Context] = deque(maxlen=MOST_SPANS)
        self.figures: deque[bytes] = deque(maxlen=MOST_SPANS)
        self.count = 0  # of all spans, also those that were dropped
        self._began = time.perf_counter(), time.time()

    def add(self, context: Context, figures: list[bytes]) -> None:
        self.contexts += [context] * len(figures)
        self.figures += figures
        self.count += len(figures)

    def snapshot(self) -> Snapshot:
        return Snapshot(list(self.contexts), list(self.figures), self.count - len(self.figures), *self._began)


class _Span(NamedTuple):
    """Its times are whole microseconds since the Fleet began, so that rounding cannot make two overlap."""

    start: int
    end: int
    least: int  # of its length: the part that cannot have overlapped with another task on its lane
    context: Context
    figures: bytes


def to_json(snapshot: Snapshot) -> bytes:
    about = {"dropped_spans": snapshot.dropped, "start_unix_s": snapshot.began_unix_s}
    events = ",\n".join(map(json.dumps, _events(snapshot)))
    return f'{{"traceEvents": [\n{events}\n], "otherData": {json.dumps(about)}}}\n'.encode()


def _events(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    """To a viewer, a node is a process and a lane is a thread."""
    tracks = _tracks(snapshot)
    pids: dict[str, int] = {}
    for tid, (node, name, spans) in enumerate(tracks, len(tracks) + 1):  # a tid must not equal a pid
        if node not in pids:
            pids[node] = len(pids) + 1
            yield {"ph": "M", "name": "process_name", "pid": pids[node], "args": {"name": node}}
        ids = {"pid": pids[node], "tid": tid}
        yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": name}}
        for span in spans:
            times = {"ts": span.start, "dur": span.end - span.start}
            yield {
                "ph": "X",
                "name": span.context.function,
                "cat": "task",
                **ids,
                **times,
                "args": _args(span),
            }
    if snapshot.dropped:
        note = f"{snapshot.dropped:,} older spans were dropped"
        start = min(spans[0].start for _, _, spans in tracks)
        yield {"ph": "i", "s": "g", "name": note, "pid": 1, "tid": len(tracks) + 1, "ts": start}


def _args(span: _Span) -> dict[str, Any]:
    outcome, _, total_s, compute_s, wait_s = FIGURES.unpack(span.figures)
    place = span.context.place
    seconds = {
        "compute_s": compute_s,
        "copy_s": math.nan if span.context.lane is None else total_s - compute_s,
        "wait_s": wait_s,
        "predicted_s": math.nan if place.predicted_s is None else place.predicted_s,
    }
    measured = {name: round(value, 9) for name, value in seconds.items() if math.isfinite(value)}
    return {"outcome": OUTCOMES[outcome], "device_id": place.device_id.removesuffix(SIDE_SUFFIX), **measured}


def _tracks(snapshot: Snapshot) -> list[tuple[str, str, list[_Span]]]:
    """Each with its node and its name."""
    lanes: dict[tuple[str, str, int], list[_Span]] = defaultdict(list)
    shifts: dict[Offset, float] = {}  # each is read once, since the dispatcher may still change it
    for context, figures in zip(snapshot.contexts, snapshot.figures, strict=True):
        _, began, total_s, compute_s, _ = FIGURES.unpack(figures)
        start_s = max(began + shifts.setdefault(context.offset, context.offset.seconds - snapshot.began), 0.0)
        least = 0 if math.isnan(compute_s) else int(compute_s * 1e6)
        span = _Span(int(start_s * 1e6), int((start_s + total_s) * 1e6), least, context, figures)
        lane = -1 if context.lane is None else context.lane
        lanes[context.place.node, context.place.device_id, lane].append(span)
    tracks = []
    for (node, device_id, lane), spans in sorted(lanes.items()):
        device = device_id.removesuffix(SIDE_SUFFIX) or "unknown device"
        # By when they began to compute: on a GPU, a task's inputs are copied while earlier tasks run.
        spans.sort(key=lambda span: span.end - span.least)
        if lane < 0:
            tracks += [(node, f"{device}, Ray task slot {n}", each) for n, each in enumerate(_spread(spans))]
        else:
            name = f"{device}, {'side lane' if is_side_device(device_id) else 'lane'} {lane}"
            tracks.append((node, name, list(_one_after_another(spans))))
    return tracks


def _one_after_another(spans: list[_Span]) -> Iterator[_Span]:
    """A GPU's lane copies a task's inputs and launches its kernels while the task before it still computes.
    Its span then starts where the earlier one ends."""
    free_at = 0
    for span in spans:
        start = max(span.start, free_at)
        free_at = max(span.end, start + span.least)
        yield span._replace(start=start, end=free_at)


def _spread(spans: list[_Span]) -> list[list[_Span]]:
    """Ray's own tasks have no lane. They get as many tracks as ran at once."""
    tracks: list[list[_Span]] = []
    ends: list[tuple[int, int]] = []  # of each track, with its number
    for span in sorted(spans, key=lambda span: span.start):
        if ends and ends[0][0] <= span.start:
            number = heapq.heappop(ends)[1]
        else:
            number = len(tracks)
            tracks.append([])
        tracks[number].append(span)
        heapq.heappush(ends, (span.end, number))
    return tracks
