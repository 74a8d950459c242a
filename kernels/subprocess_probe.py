"""Probing a device in a process of its own, so that its holder keeps its threads, its memory and its life."""

import os
import pickle
import subprocess
import sys

from passport.kernels import gpus, host
from passport.kernels.catalogue import unmeasured
from passport.model.panel import Panel
from passport.model.records import Device, DeviceReport


def probe(device: Device, panel: Panel) -> DeviceReport:
    is_gpu = device.device_kind == "gpu"
    # Whoever has a context there is taken for the holder, but nobody may be computing.
    if is_gpu and (user := gpus.outside_use(device.device_id, gpus.processes(device.device_id))):
        return unmeasured(device, panel, "busy", user)
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": device.device_id * is_gpu}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((device, panel)),
            capture_output=True,
            timeout=panel.deadline_s,
            env=os.environ | environment,
        )
    except subprocess.TimeoutExpired:
        return unmeasured(device, panel, "timeout", f"no result within {panel.deadline_s:.0f} s")
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return unmeasured(device, panel, "failed", f"the probe crashed ({done.returncode}) {said}"[:400])
    return pickle.loads(done.stdout)


def _main() -> None:
    from passport.kernels.probe import Prober

    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # libraries print
        device, panel = pickle.load(sys.stdin.buffer)
        pickle.dump(Prober(device, panel, 0.9 * panel.deadline_s, host.usable_cores()).run(), answer)
    os._exit(0)  # tearing CUDA and numba down takes half a second


if __name__ == "__main__":
    _main()
