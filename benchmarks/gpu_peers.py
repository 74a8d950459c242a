"""Hand-written Ray code for a task graph on one GPU. Each peer has `submit` and `read`.

A body that only a CPU can run goes to a pool of actors, one for each core. The actors reserve nothing, so
that they stay warm beside the Fleet. Only one side works at a time.
"""

import itertools
import time

import numpy as np
import ray


def _on_card(value):
    import cupy

    return cupy.asarray(value) if isinstance(value, np.ndarray) else value


def _on_host(value):
    return value.get() if hasattr(value, "device") and hasattr(value, "get") else value


class Cpus:
    class Actor:
        def run(self, body, *args):
            return body(*args)

    def __init__(self, cores):
        one_thread = {"env_vars": {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}}
        actor = ray.remote(self.Actor).options(num_cpus=0, runtime_env=one_thread)
        self._actors = itertools.cycle([actor.remote() for _ in range(cores)])

    def submit(self, body, *args):
        return next(self._actors).run.remote(body, *args)


class Stock:
    """It copies in and out on every call."""

    class Actor:
        def run(self, body, *args):
            return _on_host(body(*map(_on_card, args)))

    def __init__(self, cpus, cpu_only):
        self._cpus, self._cpu_only = cpus, cpu_only
        self._actor = ray.remote(self.Actor).options(num_cpus=0).remote()

    def submit(self, body, *args):
        return (self._cpus.submit if body in self._cpu_only else self._actor.run.remote)(body, *args)

    def read(self, results):
        return ray.get(results)


class _Name(int):
    """Of a value that the resident actor keeps."""


class _Handle:
    def __init__(self, name, dropped):
        self.name, self._dropped = name, dropped

    def __del__(self):
        self._dropped.append(self.name)


class Resident(Stock):
    """It keeps values on the card until their handles are dropped. All calls are sent ahead."""

    class Actor:
        def __init__(self):
            self.values = {}

        def upload(self, value):
            return _on_card(value)

        def run(self, name, dropped, body, *args):
            for each in dropped:
                del self.values[each]
            self.values[name] = body(*(self.values[a] if type(a) is _Name else self.upload(a) for a in args))

        def get(self, name):
            return _on_host(self.values[name])

    def __init__(self, cpus, cpu_only):
        super().__init__(cpus, cpu_only)
        self._names, self._dropped = map(_Name, itertools.count()), []

    def submit(self, body, *args):
        if body in self._cpu_only:
            return self._cpus.submit(body, *map(self._ref, args))
        name, dropped = next(self._names), [self._dropped.pop() for _ in range(len(self._dropped))]
        self._actor.run.remote(name, dropped, body, *(a.name if type(a) is _Handle else a for a in args))
        return _Handle(name, self._dropped)

    def _ref(self, value):
        return self._actor.get.remote(value.name) if type(value) is _Handle else value

    def read(self, results):
        return ray.get(list(map(self._ref, results)))


class PageLocked(Resident):
    """The same, but it uploads by Passport's own code, straight from the object store's page-locked pages."""

    class Actor(Resident.Actor):
        def __init__(self):
            import cupy

            from passport.cluster.lanes.transfers import Transfers

            super().__init__()
            self.transfers, self.uploaded = Transfers(cupy, 6), []

        def upload(self, value):
            if isinstance(value, np.ndarray):
                value = self.transfers.upload(value)
                # Held, or the next upload could take its memory while a kernel reads it.
                self.uploaded.append(value)
            return value

        def get(self, name):
            self.uploaded.clear()  # no upload comes before the graph has ended
            return super().get(name)


class DirectTransport(Stock):
    """Ray Direct Transport, Ray's own way to keep tensors on a GPU. It knows only PyTorch's."""

    class Actor:
        def __init__(self):
            ray.get_gpu_ids = lambda: [0]  # the transport asks which GPU it has, and peers reserve none

        @ray.method(tensor_transport="cuda_ipc")
        def run(self, body, *args):
            import torch

            value = body(*map(self._as_cupy, args))
            return torch.from_dlpack(value) if hasattr(value, "__dlpack__") else value

        def get(self, value):
            return _on_host(self._as_cupy(value))

        def _as_cupy(self, value):
            import cupy

            return cupy.from_dlpack(value) if hasattr(value, "is_cuda") else _on_card(value)

    def submit(self, body, *args):
        if body in self._cpu_only:
            args = [self._actor.get.remote(a) if isinstance(a, ray.ObjectRef) else a for a in args]
        return super().submit(body, *args)

    def read(self, results):
        return ray.get([self._actor.get.remote(result) for result in results], timeout=20)


class OneProcess:
    """An actor that runs a whole graph, on inputs that are on the card already."""

    def run(self, build, refs, cpu_only):
        """Seconds, the bytes of the inputs, and the results. What a CPU would make counts as an input."""
        import cupy

        inputs, made = list(map(_on_card, ray.get(refs))), []

        def submit(body, *args):
            if body not in cpu_only:
                return body(*args)
            if (body, args) not in self.made:
                self.made[body, args] = _on_card(body(*args))
            made.append(self.made[body, args])
            return made[-1]

        cupy.cuda.Device().synchronize()
        began = time.perf_counter()
        results = build(submit, inputs)
        cupy.cuda.Device().synchronize()
        seconds = time.perf_counter() - began
        return seconds, sum(getattr(x, "nbytes", 0) for x in inputs + made), list(map(_on_host, results))

    def forget(self):
        self.made = {}
