"""How near the probes come to each device's limit, beside stock libraries in the same run.

python -m benchmarks.kernels [cpu] [gpu]
"""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from benchmarks import harness

STREAMS = {"elementwise": 0.9, "reduction": 0.9, "stencil": 0.9, "scan": 0.75}
CPU_STREAMS = {"elementwise": 0.8, "reduction": 0.8, "stencil": 0.8, "scan": 0.6}
SIZES = {
    "cpu": dict.fromkeys(STREAMS, 2**26) | {"all_pairs": 2**13, "dense_linear": 2048, "fft": 2**22},
    "gpu": dict.fromkeys(STREAMS, 2**28) | {"all_pairs": 2**16, "dense_linear": 4096, "fft": 2**24},
}


def stock_pairs(points):
    bands = (points[i : i + 2048, None] - points[None, i:] for i in range(0, len(points), 2048))
    return sum((1 / np.sqrt((band * band).sum(axis=2) + 1e-9)).sum() for band in bands)


def expressions(xp, x, size):
    """What a user would write, by class. `xp` is NumPy, CuPy or PyTorch."""
    points = x[: 3 * size].reshape(-1, 3)
    return {
        "elementwise": lambda: 1.5 * x + 0.25,
        "stencil": lambda: x[:-2] - 2 * x[1:-1] + x[2:],
        "scan": lambda: xp.cumsum(x, 0),
        "all_pairs": lambda: (
            (1 / xp.cdist(points, points)).sum() if hasattr(xp, "cdist") else stock_pairs(points)
        ),
    }


def libraries(xp, x, sizes, threads):
    n, kind = sizes["dense_linear"], "cupy.cuda.cufft" if xp is not np else "scipy.fft"
    a, b, out = x[: n * n].reshape(n, n), x[n * n : 2 * n * n].reshape(n, n), xp.empty((n, n), "float32")
    signal, library = x[: 2 * sizes["fft"]].view("complex64"), import_module(kind)
    if threads:
        fft = partial(library.fft, signal, workers=threads)
    else:  # cuFFT itself: CuPy's own function makes a copy besides
        fft = partial(library.Plan1d(len(signal), library.CUFFT_C2C, 1).fft, signal, signal.copy(), -1)
    return {"dense_linear": partial(xp.matmul, a, b, out=out), "fft": fft}


def measure(device):
    from passport.kernels import catalogue
    from passport.kernels.host import usable_cores
    from passport.kernels.probe import Prober
    from passport.kernels.timing import median_time
    from passport.model.panel import Panel

    kind, sizes = device.device_kind, SIZES[device.device_kind]
    probes = [{"class": name, "sizes": [size]} for name, size in sizes.items()]
    panel = Panel.model_validate({"name": "bench", "budget_s": 4, "siblings": False, "probe": probes})
    report = Prober(device, panel, 600, usable_cores()).run()
    session = next(iter(catalogue.backends(kind).values())).open(device)
    xp = import_module("cupy" if kind == "gpu" else "numpy")
    torch = import_module("torch") if find_spec("torch") else None
    x = xp.random.default_rng(0).random(sizes["scan"], dtype="float32") * 2 - 1
    out = xp.empty_like(x)

    def seconds(run, turns=3):
        return median_time(partial(session.time, run), turns)

    for threads in sorted({m.cell.threads for m in report.measurements}):
        print(f"\n{device.device_model}" + f", {threads} thread(s)" * bool(threads))
        cells = {m.cell.problem.kernel_class: m for m in report.measurements if m.cell.threads == threads}
        assert all(m.status == "ok" for m in cells.values()), report.reason
        session.use_threads(threads)
        copies = report.bandwidths
        copy = copies.copy_one_thread_bytes_per_s if threads == 1 else copies.copy_bytes_per_s
        if kind == "gpu":  # at the kernels' own size
            copy = 2 * x.nbytes / seconds(partial(out.data.copy_from_device_async, x.data, x.nbytes))
        print(f"copy: {copy / 1e9:.0f} GB/s")
        for name, share in (STREAMS if kind == "gpu" else CPU_STREAMS).items():
            harness.at_least(f"{name} / copy", cells[name].throughput * 1e9 / copy, share)
        for name, run in expressions(xp, x, sizes["all_pairs"]).items():
            harness.at_least(f"{name} over {xp.__name__}", seconds(run, 1) / cells[name].latency_s, 2)
        if torch:
            torch.set_num_threads(threads or 1)
            for name, run in expressions(torch, torch.from_dlpack(x), sizes["all_pairs"]).items():
                harness.at_least(f"{name} over torch", seconds(run) / cells[name].latency_s, 1)
        else:
            print("PyTorch is not installed, and was not measured")
        for name, run in libraries(xp, x, sizes, threads).items():
            harness.at_most(f"{name} probe / bare loop", cells[name].latency_s / seconds(run, 9), 1.03)
        rate = cells["all_pairs"].throughput / 1000
        if kind == "gpu":
            harness.at_least("all-pairs, T distances/s (target for an H100 or H200)", rate, 3.3)
        else:
            print(f"all-pairs: {rate * 1000:.2f} G distances/s")


if __name__ == "__main__":
    harness.start()
    from passport.kernels import gpus, host

    for device in (*gpus.discover().visible[:1], host.describe_cpu("here")):
        if device.device_kind in (sys.argv[1:] or ("cpu", "gpu")):
            measure(device)
