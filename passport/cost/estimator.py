"""Estimates a task's time on every device at once.

Compute time is the passport's latency for the task's kernel class, multiplied by three learned factors:

* the correction, for the function on one model of device;
* the offset, for a lasting difference between one device and the rest of its model;
* the pace, for how the function has been running on that device in its last few runs.

The factors are kept as natural logarithms. The time to copy inputs and results is estimated apart.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from passport.cost.benched import Benched
from passport.cost.learning import DEADBAND, Correction, Health, Point
from passport.cost.network import Network
from passport.cost.profile import Profile
from passport.cost.work import Source, Work
from passport.model.classes import CLASSES, size_class

Vector = NDArray[np.float64]

_STORING_BYTES_PER_S = 5e9  # into the object store
_REUSE = 8  # an input that several tasks read moves only once; this many are assumed to share the cost
_MOST_NODES = 4  # limits the search among nodes that hold an input, or that suit a result's reader
_CALL_S = {"cpu": 5e-6, "gpu": 150e-6}  # Python's own time around a kernel, and a GPU's launch and wait
_UNKNOWN_S = {"cpu": 10e-3, "gpu": 2.5e-3}  # a function with no class, until it has run once
_WARM_UP_S = {"cpu": 0.5, "gpu": 10.0}  # what imports and compilation may add to a lane's first run
_TELLING_S = 2e-3  # a shorter task says more about the operating system than about the device
_LAGGING = 5  # slow runs in a row before a device is suspected
_STALE = 0.1  # cached estimates are dropped once the log of a learned factor has moved this far


class Route(NamedTuple):
    """A value that crosses the network, unless the task runs on the node that has it or needs it."""

    hub: str  # the node that has or needs the value. Empty if several nodes have it
    outward: bool  # True for an input, which leaves the hub; False for a result, which goes there
    seconds: Vector  # by device
    hub_s: float  # for how long it keeps the hub's own link busy


class Estimate(NamedTuple):
    """What one task is expected to cost. Each vector has an entry per device."""

    passport_s: Vector  # the class's kernel alone
    compute_s: Vector
    copy_s: Vector  # of its inputs, and of a result that no task waits for
    onward_s: Vector  # time lost by the next task, which reads the result, if it is made on this device
    timed: NDArray[np.bool_]  # the function has run at this size on that model
    output_bytes: float  # the result's expected size, on any device
    routes: list[Route]
    return_s: Vector  # the part of `copy_s` that takes the result to the caller's node, and holds no lane
    upfront_s: Vector  # the first task to read a shared input waits for the whole copy: this much more


class Function:
    """All that is known of one function, at one dtype and thread count."""

    def __init__(self) -> None:
        self.corrections: dict[str, Correction] = {}  # by model
        self.offsets: dict[int, float] = {}  # by device: for unlike devices that share a model's name
        # By device. Not shared between functions: one may be slow because of its data, not its device.
        self.health: dict[int, Health] = {}
        self.offset_vector: Vector = np.zeros(0)  # offset plus pace by device, cached for estimates
        self.moved = 0.0  # how far the correction has changed since `version` last went up
        self.version = 0

    def pace(self, index: int) -> float:
        """The log of how much slower than usual it runs on that device just now."""
        return self.health[index].pace if index in self.health else 0.0


class Estimator:
    def __init__(self, home: str | None = None) -> None:
        """`home` is the caller's node, where results go that no task waits for."""
        self.profiles: list[Profile] = []  # by the devices' index
        self.network = Network()
        self._home = home
        self._version = 0
        self._observed = 0
        self._lagging: dict[tuple[Function, int], None] = {}
        self._functions: dict[tuple[Any, ...], Function] = {}
        self._passport_s = lru_cache(4096)(self._read_passports)
        self._columns: _Columns | None = None
        self._benched = Benched()

    @property
    def version(self) -> int:
        """Goes up when the estimates of all functions change."""
        return self._version + self.network.version

    def recall(
        self, task_runs: Iterable[Mapping[str, Any]], benches: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        """Start from what earlier runs learned, and from benches: rows of the store."""
        for row in task_runs:
            work = Work(
                row["function"], row["code_hash"], row["kernel_class"], row["dtype"], cores=row["threads"]
            )
            point = Point(
                math.log(row["size"]), math.log(row["correction"]), min(row["runs"], 3), row["output_bytes"]
            )
            self._correction(work, row["device_model"]).add(row["size"], point)
        self._benched = Benched(benches)
        for key in self._functions:
            self._replay_benches(key, range(len(self.profiles)))

    def _replay_benches(self, key: tuple[Any, ...], indexes: Iterable[int]) -> None:
        """As if the Fleet had seen those runs. They count as none, so they are not saved again."""
        work, function = Work(*key[:4])._replace(cores=key[4]), self._functions[key]
        for index in indexes if self._benched.knows(work) else ():
            profile = self.profiles[index]
            may_borrow = profile.device_model not in function.corrections
            for row in self._benched.rows(work, profile, may_borrow=may_borrow):
                self.observe(
                    work._replace(size=row["size"]), index, row["latency_s"], 0, False, row["output_bytes"]
                )

    def set_profile(self, index: int, profile: Profile) -> None:
        if is_new := index == len(self.profiles):
            self.profiles.append(profile)
        replaced = self.profiles[index].device_id != profile.device_id
        measured = not replaced and self.profiles[index].is_guessed and not profile.is_guessed
        self.profiles[index] = profile
        for (_, _, kernel_class, _, _), function in self._functions.items():
            function.health.pop(index, None)
            function.offset_vector = np.zeros(0)
            if replaced or (measured and kernel_class):
                function.offsets.pop(index, None)
            if measured and kernel_class:  # the correction was relative to the guess that is now replaced
                function.corrections.pop(profile.device_model, None)
        self._passport_s.cache_clear()
        self._columns = None
        self._version += 1
        for key in self._functions:
            if is_new or replaced or (measured and key[2]):
                self._replay_benches(key, [index])

    def function(self, work: Work) -> Function:
        key = (work.function, work.code_hash, work.kernel_class, work.dtype, work.cores)
        if key not in self._functions:
            self._functions[key] = Function()
            self._replay_benches(key, range(len(self.profiles)))
        return self._functions[key]

    def estimate(self, work: Work) -> Estimate:
        if (columns := self._columns) is None:
            columns = self._columns = _Columns(self.profiles)
            self.network.arrange(columns.nodes)
        function, size = self.function(work), _size(work)
        passport_s = self._passport_s(work.kernel_class, work.dtype, size, work.cores)
        factors, timed, output_bytes = zip(*self._by_model(work, function, size, columns), strict=True)
        kinds = {columns.models.get(model) for model, c in function.corrections.items() if c.by_class}
        if len(function.offset_vector) != len(self.profiles):
            function.offset_vector = np.array(
                [function.offsets.get(i, 0.0) + function.pace(i) for i in range(len(self.profiles))]
            )
        logs = np.array(factors)[columns.model_index] + function.offset_vector
        compute_s = (passport_s + columns.call_s) * np.exp(logs)
        if "gpu" not in kinds:  # however slow it is on a core, that does not slow a GPU's launch
            compute_s = np.where(
                columns.among(["gpu"]), passport_s * np.exp(logs) + columns.call_s, compute_s
            )
        result_bytes, routes = max(output_bytes), []
        copy_s = onward_s = return_s = upfront_s = np.zeros(len(compute_s))
        if work.reader:
            onward_s = self._onward_s(work.reader, result_bytes, columns)
        elif result_bytes:
            if self._home and columns.nodes != [self._home]:
                return_s = self.network.seconds(self._home, result_bytes, False)[columns.node_index]
                routes.append(
                    Route(self._home, False, return_s, self.network.port_s(self._home, result_bytes, False))
                )
            copy_s = result_bytes * columns.download_s_per_byte + return_s
        for source in work.sources:
            upload = (
                columns.upload_s_per_byte * ~columns.among(source.gpus)
                if source.gpus
                else columns.upload_s_per_byte
            )
            if source.nodes and not source.nodes.issuperset(columns.nodes):
                routes.append(route := self._route(source, columns))
                copy_s = copy_s + route.seconds
                if source.reused:
                    upfront_s = upfront_s + (_REUSE - 1) * route.seconds
            if source.on_card:
                has_it = columns.among(source.gpus)
                upload = upload + ~has_it * (has_it @ columns.storing_s_per_byte / max(has_it.sum(), 1))
            copy_s = copy_s + upload * (source.size_bytes / _REUSE if source.reused else source.size_bytes)
        is_timed = np.array(timed)[columns.model_index]
        return Estimate(
            passport_s, compute_s, copy_s, onward_s, is_timed, result_bytes, routes, return_s, upfront_s
        )

    def _route(self, source: Source, columns: "_Columns") -> Route:
        """An input's way over the network. Ray may fetch it from any holder, so their times are averaged."""
        holders, sharers = sorted(source.nodes)[:_MOST_NODES], _REUSE if source.reused else 1
        seconds = self.network.seconds(holders[0], source.size_bytes, True)
        for node in holders[1:]:
            seconds += self.network.seconds(node, source.size_bytes, True)
        seconds = seconds[columns.node_index] / (len(holders) * sharers)
        if len(holders) > 1:
            return Route("", True, seconds * ~columns.among(source.nodes | source.gpus), 0.0)
        if source.gpus:
            seconds *= ~columns.among(source.gpus)
        return Route(
            holders[0], True, seconds, self.network.port_s(holders[0], source.size_bytes, True) / sharers
        )

    def _onward_s(self, reader: Work, size_bytes: float, columns: "_Columns") -> Vector:
        """For each device that might make a result: the time its reader loses, against its best case.

        The reader either runs where the result lies, or has it moved, whichever is quicker.
        """
        able = columns.among(reader.devices)
        if reader.forced:
            able &= columns.among([reader.forced])
        if not size_bytes or not able.any():
            return np.zeros(len(able))
        estimate = self.estimate(reader)
        loss_s = estimate.compute_s + estimate.copy_s - estimate.output_bytes * columns.download_s_per_byte
        loss_s -= estimate.return_s
        loss_s = np.where(able, loss_s - loss_s[able].min(), np.inf)
        from_store_s = np.full(len(columns.nodes), np.inf)
        np.minimum.at(from_store_s, columns.node_index, loss_s + size_bytes * columns.upload_s_per_byte)
        for node in from_store_s.argsort()[:_MOST_NODES].tolist() if len(columns.nodes) > 1 else ():
            moved_s = from_store_s[node] + self.network.seconds(columns.nodes[node], size_bytes, False)
            from_store_s = np.minimum(from_store_s, moved_s)
        return np.minimum(loss_s, size_bytes * columns.storing_s_per_byte + from_store_s[columns.node_index])

    def observe(
        self, work: Work, index: int, seconds: float, runs: int, cold: bool, output_bytes: float
    ) -> None:
        """Learn from `runs` tasks that computed for `seconds` each.

        `cold` marks a lane's first run of such a task, which may include imports and compilation.
        """
        profile, function, size = self.profiles[index], self.function(work), _size(work)
        base_s = self._latency_s(profile, work.kernel_class, work.dtype, size, work.cores)
        base_s += _CALL_S[profile.device_kind]
        correction = self._correction(work, profile.device_model)
        point = correction.by_class.get(size_class(size))
        offset, pace = function.offsets.get(index, 0.0), function.pace(index)
        if point is None or not point.runs:
            if cold:  # count only the excess that warming up cannot explain
                expected_s = float(self.estimate(work).compute_s[index])
                seconds = max(seconds - _WARM_UP_S[profile.device_kind], min(seconds, expected_s))
            point = point or correction.add(size, Point(math.log(size)))
            point.value += math.log(max(seconds, 1e-7) / base_s) - offset - pace - correction(size)
            point.output_bytes, function.moved = output_bytes, math.inf
            if not cold:
                point.runs, function.offsets[index] = 1, offset
        elif not cold:
            residual = math.log(max(seconds, 1e-7) / base_s) - offset - correction(size)
            if index not in function.offsets:
                self._shift(function, index, residual - pace if abs(residual - pace) > DEADBAND else 0.0)
            else:
                if point.runs >= 3 and max(seconds, seconds / math.exp(residual)) >= _TELLING_S:
                    pace = self._note_pace(function, index, residual, work.is_mixed)
                before = point.value
                point.nudge(residual - pace)
                function.moved += point.value - before
                self._shift(function, index, 0.05 * max(-1.0, min(residual - pace, 1.0)))
            point.output_bytes += (output_bytes - point.output_bytes) / 4
        if not cold and not (work.kernel_class and profile.is_guessed):  # a guess is not worth storing
            point.unsaved_runs += runs
            point.unsaved_s += runs * seconds
        if abs(function.moved) > _STALE:
            function.moved = 0.0
            function.version += 1

    def laggards(self) -> dict[int, float]:
        """Devices on which a function keeps running slowly while it is normal elsewhere, and the factor."""
        found = {}
        for function, index in list(self._lagging):
            health = function.health.get(index)
            if health is None or health.slow_runs < _LAGGING:
                del self._lagging[function, index]
                continue
            for other, witness in function.health.items():
                # Lanes that share a CPU also slow each other, so it takes another CPU to tell.
                tells = self.profiles[index].cores == 1 or self.profiles[other].device_kind == "cpu"
                if tells and not witness.slow_runs and witness.last_run > health.slow_since:
                    found[index] = math.exp(health.pace)
        return found

    def unsaved(self) -> list[dict[str, Any]]:
        """Rows for the store's `task_runs`: what was learned since the last call."""
        rows = []
        for (name, code_hash, kernel_class, dtype, cores), function in self._functions.items():
            for model, correction in function.corrections.items():
                for class_, point in correction.by_class.items():
                    if point.unsaved_runs:
                        rows.append(
                            {
                                "function": name,
                                "code_hash": code_hash,
                                "kernel_class": kernel_class,
                                "dtype": dtype,
                                "device_model": model,
                                "threads": cores,
                                "size_class": class_,
                                "runs": point.unsaved_runs,
                                "size": round(math.exp(point.log_size), 3),
                                "mean_s": point.unsaved_s / point.unsaved_runs,
                                "correction": math.exp(point.value),
                                "output_bytes": point.output_bytes,
                            }
                        )
                        point.unsaved_runs, point.unsaved_s = 0, 0.0
        return rows

    def _correction(self, work: Work, model: str) -> Correction:
        corrections = self.function(work).corrections
        if model not in corrections:
            corrections[model] = Correction(0.0 if work.kernel_class else 1.0)
        return corrections[model]

    def _by_model(
        self, work: Work, function: Function, size: float, columns: "_Columns"
    ) -> Iterator[tuple[float, bool, float]]:
        """For each model: the log of the correction, whether it was timed, and the output's bytes."""
        points = {model: c.by_class.get(size_class(size)) for model, c in function.corrections.items()}
        here = {
            model: function.corrections[model](size)
            for model, point in points.items()
            if point and point.runs
        }
        known = here or {model: c(size) for model, c in function.corrections.items() if c.by_class}
        entry = CLASSES.get(work.kernel_class or "")
        largest = max((source.size_bytes for source in work.sources), default=0)
        outputs = [point.output_bytes for point in points.values() if point]
        output_bytes = max(outputs) if outputs else largest if entry and entry.returns_array else 0
        for model, kind in columns.models.items():
            if model in function.corrections and function.corrections[model].by_class:
                yield function.corrections[model](size), model in here, output_bytes
                continue
            alike = [value for other, value in known.items() if columns.models.get(other) == kind]
            factor = min(alike or known.values(), default=0.0)
            # What slows a function on a GPU is often Python, which would cost a CPU no more.
            yield min(factor, 0.0) if entry and kind == "cpu" and not alike else factor, False, output_bytes

    def _shift(self, function: Function, index: int, step: float) -> None:
        function.offsets[index] = offset = function.offsets.get(index, 0.0) + step
        offset += function.pace(index)
        if index < len(function.offset_vector) and abs(offset - function.offset_vector[index]) > _STALE:
            function.offset_vector[index], function.moved = offset, math.inf

    def _note_pace(self, function: Function, index: int, residual: float, is_mixed: bool) -> float:
        health = function.health.get(index) or function.health.setdefault(index, Health())
        self._observed += 1
        health.observe(residual, self._observed)
        if health.slow_runs >= _LAGGING and not is_mixed:
            self._lagging[function, index] = None
        return health.pace

    def _read_passports(self, kernel_class: str | None, dtype: str, size: float, threads: int) -> Vector:
        return np.array(
            [self._latency_s(profile, kernel_class, dtype, size, threads) for profile in self.profiles]
        )

    @staticmethod
    def _latency_s(
        profile: Profile, kernel_class: str | None, dtype: str, size: float, threads: int
    ) -> float:
        if kernel_class is None:
            return _UNKNOWN_S[profile.device_kind]
        return profile.latency(kernel_class, dtype, size, threads).seconds


def _size(work: Work) -> float:
    if work.size is not None:
        return max(work.size, 1)
    return CLASSES[work.kernel_class].reference_size if work.kernel_class in CLASSES else 1


class _Columns:
    """The profiles' fields as vectors with an entry per device, so that NumPy can estimate all at once."""

    def __init__(self, profiles: list[Profile]) -> None:
        self.models = {profile.device_model: profile.device_kind for profile in profiles}
        order = {model: index for index, model in enumerate(self.models)}
        self.model_index = np.array([order[profile.device_model] for profile in profiles])
        self.call_s = np.array([_CALL_S[profile.device_kind] for profile in profiles])
        is_gpu = np.array([profile.device_kind == "gpu" for profile in profiles])
        self.upload_s_per_byte = is_gpu / np.array([profile.to_device_bytes_per_s for profile in profiles])
        self.download_s_per_byte = is_gpu / np.array([profile.to_host_bytes_per_s for profile in profiles])
        self.storing_s_per_byte = self.download_s_per_byte + is_gpu / _STORING_BYTES_PER_S
        nodes, self.node_index = np.unique([p.ray_node_id for p in profiles], return_inverse=True)
        self.nodes: list[str] = nodes.tolist()
        self._places: dict[str, list[int]] = {}
        for index, profile in enumerate(profiles):
            for name in (profile.device_id, profile.ray_node_id, profile.device_kind):
                self._places.setdefault(name, []).append(index)

    def among(self, names: Iterable[str]) -> NDArray[np.bool_]:
        """Which devices are named, by their id, node or kind."""
        mask = np.zeros(len(self.model_index), bool)
        for name in names:
            mask[self._places.get(name, [])] = True
        return mask
