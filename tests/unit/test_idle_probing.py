from types import SimpleNamespace

from passport.cluster.fleet.idle_probing import IdleProbing
from passport.model.nodes import Node


def test_a_probe_waits_for_quiet_and_gives_way_to_the_fleets_tasks():
    stops = []
    admission = SimpleNamespace(is_probing=False, begin=lambda nodes, devices, stop: stops.append(stop))
    probing = IdleProbing(admission)
    probing.add(Node(name="a", ray_node_id="a", devices=()), ["cpu", "gpu"])

    def at(now, lanes=(), taken=()):
        probing.note_use(lanes, taken, now)
        probing.probe_idle(["a"], now)
        return len(stops)

    assert [at(0), at(2, lanes=["gpu"]), at(4), at(4.5, taken=["cpu"]), at(7), at(8)] == [0, 0, 0, 0, 0, 1]
    admission.is_probing = True
    assert at(9, taken=["cpu"]) == 1 and not stops[0].is_set()  # by the probe itself
    assert at(10, lanes=["cpu"]) == 1 and stops[0].is_set()
    admission.is_probing = False
    assert [at(15), at(17), at(60)] == [1, 2, 2]
