"""Probing a device in a process of its own, so that its holder keeps its threads, its memory and its life."""

import contextlib
import os
import pickle
import subprocess
import sys

from passport.kernels import gpus, host
from passport.kernels.catalogue import unmeasured
from passport.kernels.driver import DriverHangError
from passport.model.panel import Panel
from passport.model.records import Device, DeviceReport

_DYING_S = 2


def probe(device: Device, panel: Panel) -> DeviceReport:
    is_gpu = device.device_kind == "gpu"
    try:
        # Whoever has a context there is taken for the holder, but nobody may be computing.
        if is_gpu and (user := gpus.outside_use(device.device_id, gpus.processes(device.device_id))):
            return unmeasured(device, panel, "busy", user)
    except DriverHangError as error:
        return unmeasured(device, panel, "timeout", str(error))
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": device.device_id * is_gpu}
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
    )
    try:
        answer, errors = child.communicate(pickle.dumps((device, panel)), panel.deadline_s)
    except subprocess.TimeoutExpired:
        return unmeasured(device, panel, "timeout", f"no result within {panel.deadline_s:.0f} s")
    finally:
        child.kill()
        # A process that is stuck inside the driver outlives SIGKILL, and `subprocess.run` would wait for it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_DYING_S)
    if child.returncode:
        said = errors.decode(errors="replace").strip().rpartition("\n")[2]
        return unmeasured(device, panel, "failed", f"the probe crashed ({child.returncode}) {said}"[:400])
    return pickle.loads(answer)


def _main() -> None:
    from passport.kernels.probe import Prober

    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # libraries print
        device, panel = pickle.load(sys.stdin.buffer)
        try:
            report = Prober(device, panel, 0.9 * panel.deadline_s, host.usable_cores()).run()
        except DriverHangError as error:
            report = unmeasured(device, panel, "timeout", str(error))
        pickle.dump(report, answer)
    os._exit(0)  # tearing CUDA and numba down takes half a second


if __name__ == "__main__":
    _main()
