import sys

import pytest
import ray

from passport.cluster.probing.watch import Schedule
from tests.clusters import Cluster, eventually
from tests.passports import column
from tests.servers import running

PANEL = 'budget_s = 0.01\nsiblings = false\n[[probe]]\nclass = "fft"\nsizes = [64]'


def test_nodes_are_staggered_and_keep_within_their_share():
    schedule = Schedule(3600, 0.01)
    assert [schedule.due_at(36010, 10, place, 4) - 36000 for place in range(4)] == [3600, 4500, 5400, 2700]
    assert schedule.due_at(36010, 100, 0, 4) >= 36010 + 100 * 100 and schedule.due_at(0, 0, 3, 4) == 0


@pytest.mark.slow
def test_it_waits_for_idle_devices_and_outlives_nodes_and_its_head(store, tmp_path):
    (tmp_path / "p.toml").write_text(PANEL)
    log = tmp_path / "log"

    def probes(node):
        return len(column(store, "SELECT 1 FROM passports WHERE node = ? AND ok_cells > 0", node))

    with Cluster() as cluster:
        cluster.add("head")
        cluster.connect()
        holder = ray.util.placement_group([{"CPU": 1}])
        assert holder.wait(30)
        options = ["--every=6s", "--max-percent=100", f"--panel={tmp_path}/p.toml", f"--store={store.path}"]
        with running(
            sys.executable, "-m", "passport", "watch", *options, f"--address={cluster.address}", log=log
        ):
            eventually(lambda: "not reached: head/" in log.read_text(), 60)
            cluster.add("late")
            eventually(lambda: probes("late"), 60)
            assert probes("head") == 0
            ray.shutdown()
            for node in cluster.nodes.values():
                node.kill()
            cluster.nodes.clear()
            cluster.add("head")
            eventually(lambda: probes("head"), 150)
            assert column(store, "SELECT state FROM devices WHERE node = 'late'") == ["missing"]
