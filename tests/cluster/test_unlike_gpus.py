"""Ray hands out its GPUs for real here; only the driver is a stand-in."""

import os

import pytest

import passport
from passport.kernels import gpus
from tests.clusters import ROOT, Cluster
from tests.panels import TINY


@pytest.mark.skipif(bool(gpus.discover().visible), reason="the real driver would answer too")
def test_a_task_gets_the_very_gpu_that_was_chosen(store):
    task = passport.task(devices=("cpu", "gpu"), arrays="numpy")(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    with Cluster() as cluster:
        cluster.add("box", gpus=3, env={"PYTHONPATH": str(ROOT / "tests/plugins/nvml")})
        cluster.connect()
        assert {trouble.status for trouble in passport.sweep(TINY, store=store).troubles} == {"not_probed"}
        with passport.Fleet(store=store, exclude="GPU-0") as fleet:
            for device, seen in (("GPU-2", "2"), ("GPU-1", "1"), ("box", "")):
                future = fleet.submit(task.options(device=device))
                assert future.result(60) == seen and future.placement.device_id.startswith(device)
