"""Probing a device in a child process. The caller keeps its threads and memory, and survives a crash."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

from passport.kernels import gpus, host
from passport.kernels.catalogue import unmeasured
from passport.kernels.driver import DriverHangError
from passport.model.panel import Panel
from passport.model.records import Device, DeviceReport, Status

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # they may reach its whole process group
_DYING_S, _STOPPING_S, _LOOK_S = 2, 10, 0.25


def probe(device: Device, panel: Panel) -> DeviceReport:
    is_gpu = device.device_kind == "gpu"
    try:
        # Any process with a context there is assumed to be the job's own. But the GPU must be idle.
        if is_gpu and (user := gpus.outside_use(device.device_id, gpus.processes(device.device_id))):
            return unmeasured(device, panel, "busy", user)
    except DriverHangError as error:
        return unmeasured(device, panel, "timeout", str(error))
    return _in_child(DeviceReport(device=device), panel, 0, panel.deadline_s, threading.Event())


def soak(report: DeviceReport, panel: Panel, threads: int, stop: threading.Event) -> DeviceReport:
    """The report with a soak added. `stop` ends it early."""
    return _in_child(report, panel, threads, panel.deadline_s + panel.soak_s, stop)


def _in_child(
    report: DeviceReport, panel: Panel, soak_threads: int, limit_s: float, stop: threading.Event
) -> DeviceReport:
    device = report.device

    def failure(status: Status, reason: str) -> DeviceReport:
        if soak_threads:
            return report.model_copy(update={"status": status, "reason": f"in its soak: {reason}"})
        return unmeasured(device, panel, status, reason)

    visible = device.device_id * (device.device_kind == "gpu")
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": visible}
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
    )
    request: bytes | None = pickle.dumps((report, panel, soak_threads))
    give_up = time.monotonic() + limit_s
    try:
        while True:
            try:
                answer, errors = child.communicate(request, _LOOK_S)
                break
            except subprocess.TimeoutExpired:
                request = None
                if stop.is_set():
                    child.send_signal(signal.SIGINT)
                    give_up = min(give_up, time.monotonic() + _STOPPING_S)
                if time.monotonic() > give_up:
                    return (
                        report if stop.is_set() else failure("timeout", f"no result within {limit_s:.0f} s")
                    )
    finally:
        child.kill()
        # A process that is stuck inside the driver outlives SIGKILL, and `subprocess.run` would wait for it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_DYING_S)
    if child.returncode:
        if -child.returncode in _ENDINGS and soak_threads:  # before it began
            return report
        said = errors.decode(errors="replace").strip().rpartition("\n")[2]
        return failure("failed", f"the probe crashed ({child.returncode}) {said}"[:400])
    return pickle.loads(answer)


def _main() -> None:
    from passport.kernels.probe import Prober, to_the_end
    from passport.kernels.soak_report import soak_steps

    parent, stop = os.getppid(), threading.Event()
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # libraries print
        report, panel, soak_threads = pickle.load(sys.stdin.buffer)
        try:
            if soak_threads:
                for number in _ENDINGS:
                    if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                        signal.signal(number, lambda *_: stop.set())
                steps = soak_steps(
                    report, panel.soak_s, soak_threads, lambda: stop.is_set() or os.getppid() != parent
                )
                report = to_the_end(steps)
            else:
                report = Prober(
                    report.device, panel, 0.9 * panel.deadline_s, host.usable_cores(), [parent]
                ).run()
        except DriverHangError as error:
            report = unmeasured(report.device, panel, "timeout", str(error))
        pickle.dump(report, answer)
    os._exit(0)  # tearing CUDA and numba down takes half a second


if __name__ == "__main__":
    _main()
