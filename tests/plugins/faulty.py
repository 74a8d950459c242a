"""A backend that stands in for broken hardware. The file that FAULT_FILE names says how it is broken."""

import itertools
import os
import time
from pathlib import Path

import numpy as np

from passport.kernels.backend import Kernel
from passport.kernels.cpu.backend import HostSession
from passport.model.kernel import KernelSpec


def bind(call):
    fault = Path(os.environ["FAULT_FILE"]).read_text()

    runs = itertools.count()

    def run():
        if fault == "crash":
            os.abort()
        if fault == "stall" and next(runs) < 3:  # slow enough for interim reports, before it hangs
            time.sleep(0.6)
        elif fault in ("hang", "stall"):
            Path(os.environ["FAULT_FILE"]).write_text("hanging")
            time.sleep(3600)
        if fault == "raise":
            raise OSError("device fell off the bus")
        if fault != "idle":
            np.matmul(*call.inputs, out=call.out)
        if fault == "wrong":
            call.out[-1, -1] += 0.01

    return run


class Faulty:
    name, device_kind = "faulty", "cpu"

    def kernels(self):
        return [
            Kernel(KernelSpec(name="k", backend="faulty", device_kind="cpu", op="gemm", revision="1"), bind)
        ]

    def open(self, device):
        return HostSession(device)


def install(folder):
    """Make it an installed package for whoever has `folder` on their path."""
    info = folder / "faulty-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[passport.backends]\nfaulty = tests.plugins.faulty:Faulty\n")
    (folder / "fault").write_text("")
    return folder / "fault"
