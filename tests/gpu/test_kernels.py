import pytest

from passport.kernels import catalogue, gpus
from passport.kernels.probe import Prober
from tests.panels import every_kernel

pytestmark = pytest.mark.gpu


def test_every_gpu_kernel_is_right_at_awkward_sizes():
    from multiprocessing import get_context

    # In a process of its own: a context left in this one would make the GPU look busy to later tests.
    with get_context("spawn").Pool(1) as pool:
        report = pool.apply(probe)
    assert [m for m in report.measurements if m.status != "ok"] == []
    ran = {(m.cell.problem.op, m.cell.kernel) for m in report.measurements}
    assert ran == {(k.spec.op, k.spec.name) for k in catalogue.backends("gpu")["cuda"].kernels()}
    assert all(m.round_trip_s > m.latency_s for m in report.measurements)
    assert report.bandwidths.to_device_bytes_per_s and report.bandwidths.to_host_bytes_per_s


def probe():
    return Prober(gpus.discover().visible[0], every_kernel(3_000_001), 200, 4).run()
