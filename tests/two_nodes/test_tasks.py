"""What tasks may ask for and be given."""

import ctypes
import dataclasses
import os
import subprocess
import sys
import time
import typing
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest
import ray

import passport
from passport.cluster.fleet.future import NOTHING
from passport.cluster.lanes.page_locks import PageLocks
from passport.cluster.runtime.ray_internals import plain_arrays_among
from passport.model.errors import PlacementError
from tests.clusters import eventually
from tests.two_nodes.conftest import needs_x86


def node_name(*ignored):
    return os.environ["PASSPORT_NODE_NAME"]


class TestOneFleet:
    def test_futures_and_refs_are_arguments_and_stay_off_the_caller(self, fleet):
        sizes = []
        total = passport.task("reduction", size=lambda a, b: sizes.append((a.shape, b.shape)) or a.size)
        made = fleet.submit(np.ones, 10**6)
        assert fleet.submit(total(np.dot), made, ray.put(np.full(10**6, 2.0))).result() == 2e6
        assert sizes == [((10**6,), (10**6,))]
        assert made._copy is NOTHING
        assert ray.get(made.ref()).sum() == 10**6

    def test_only_plain_arrays_are_looked_at_in_the_caller(self, fleet):
        array, others = ray.put(np.ones((300, 500))), [ray.put([0.5] * 10**5), ray.put(b"x" * 10**6)]
        assert {ref: like.shape for ref, like in plain_arrays_among([*others, array]).items()} == {
            array: (300, 500)
        }

    def test_the_store_is_page_locked_under_an_input_and_then_below_it(self, fleet):
        locked, refs = [], [ray.put(np.full(2**23, n)) for n in (1, 2)]
        array = max(ray.get(refs), key=lambda each: each.ctypes.data)
        with ThreadPoolExecutor(2) as helpers:
            runtime = SimpleNamespace(hostRegister=lambda address, size, flags: locked.append(address))
            pieces = PageLocks(runtime, 0, helpers).pieces(array.ctypes.data, array.nbytes)
            assert b"".join(ctypes.string_at(*piece[1:]) for piece in pieces) == array.tobytes()
            eventually(lambda: len(locked) >= len(pieces) + 2)
        assert len(set(locked)) == len(locked)

    def test_small_values_that_are_large_together(self, fleet):
        refs = [ray.put(np.full(9000, i)) for i in range(200)]
        assert [x[-1] for x in fleet.map(np.negative, refs)] == [-i for i in range(200)]

    def test_a_ref_that_is_not_ready_holds_up_nothing(self, fleet):
        late = ray.remote(num_cpus=0)(lambda: time.sleep(2) or 5).remote()
        waiting = fleet.submit(str, late)
        assert fleet.submit(abs, -1).result() == 1
        assert waiting.result() == "5"

    def test_a_failed_input_fails_its_dependents(self, fleet):
        assert isinstance(fleet.submit(abs, fleet.submit(divmod, 1, 0)).exception(), ZeroDivisionError)
        failed = ray.remote(num_cpus=0)(lambda: 1 / 0).remote()
        assert isinstance(fleet.submit(abs, failed).exception(), ZeroDivisionError)

    def test_an_argument_is_taken_as_it_is_at_submission(self, fleet):
        for size in (10, 10**6):
            x, futures = np.zeros(size), []
            for value in range(4):
                x[-1] = value
                futures.append(fleet.submit(np.sum, x))
            assert [future.result() for future in futures] == [0, 1, 2, 3]

    def test_a_task_follows_its_large_input(self, fleet, unlike):
        fleet.warm()
        for row in passport.Store(unlike.store).records("FROM devices"):
            made = fleet.submit(passport.task(device=row["device_id"])(np.ones), 10**7)
            assert fleet.submit(node_name, made).result() == row["node"]

    def test_setup_runs_once_for_each_lane(self, fleet):
        @passport.task(setup=lambda device: (device, os.urandom(8)))
        def serve(state, _):
            return os.getpid(), *state

        answers = set(fleet.map(serve, range(200)))
        assert len(answers) == len({pid for pid, _, _ in answers}) and {a[1] for a in answers} == {"cpu"}

    def test_what_cannot_fit_is_an_error_at_once(self, fleet):
        task = passport.task(devices=("cpu", "gpu"))(abs)
        for options, cause in (
            ({"device": "gpu"}, "needs a GPU"),
            ({"device": "nowhere"}, "unknown device"),
            ({"num_cpus": 64}, "1 of the 64 cores"),
            ({"memory": 2**50}, "GiB needed"),
        ):
            with pytest.raises(PlacementError, match=cause):
                fleet.submit(task.options(**options), 1)

    def test_annotations_may_name_what_is_not_imported(self, fleet):
        @dataclasses.dataclass
        class Box:
            content: cupy.ndarray  # noqa: F821

            def size(self, x: cupy.ndarray):  # noqa: F821
                return 1

            @passport.task(size=size)
            def add(self, x: cupy.ndarray):  # noqa: F821
                return Box(self.content + x)

        class Pair(typing.NamedTuple):
            left: cupy.ndarray  # noqa: F821

        def double(pair: cupy.ndarray) -> cupy.ndarray:  # noqa: F821
            return 2 * pair.left

        assert fleet.submit(Box(1).add, fleet.submit(double, Pair(2))).result(60) == Box(5)

    def test_annotations_may_name_a_scripts_type_alias(self, fleet):
        script = {"__name__": "__main__"}
        exec("type Rows[T] = list[T]\ndef first(rows: Rows[int]): return rows[0]", script)
        assert fleet.submit(script["first"], [7]).result(60) == 7

    def test_explain_names_every_device(self, fleet):
        verdicts = fleet.explain(passport.task("dense_linear")(abs), np.ones((2048, 2048), np.float32))
        assert {v.node for v in verdicts} == {"new", "old"} and all(v.compute_s > 0.01 for v in verdicts)

    def test_memory_is_reserved_through_ray(self, fleet):
        free = passport.task(memory=2**28)(lambda: time.sleep(0.5) or ray.available_resources()["memory"])
        assert fleet.submit(free).result() <= ray.cluster_resources()["memory"] - 2**28

    def test_ray_functions_keep_their_resources(self, fleet):
        assert fleet.submit(ray.remote(lambda x: x + 1), 1).result() == 2
        futures = [fleet.submit(ray.remote(resources={"special": 1})(node_name)) for _ in range(3)]
        assert {(future.result(60), future.placement.node) for future in futures} == {("new", "new")}

    def test_a_misjudged_batch_is_shared_out_again(self, fleet):
        def nap(seconds):
            time.sleep(seconds)
            return node_name()

        eventually(lambda: len(set(fleet.map(lambda _: nap(0.02), range(10)))) == 2)  # it holds both cores
        list(fleet.map(nap, [0] * 500))
        assert min(Counter(fleet.map(nap, [0.1] * 12)).values()) in range(3, 7)


def test_exclusion(swept):
    with passport.Fleet(exclude="new") as fleet:
        assert set(fleet.map(node_name, range(50))) == {"old"}
    with pytest.raises(passport.PassportError, match="Did you mean 'new'"):
        passport.Fleet(exclude="neww")


@needs_x86
def test_a_policy_narrows_the_choice_and_a_forced_device_overrides_it(swept):
    gemm = passport.task("dense_linear", size=2048)(lambda: time.sleep(0.02) or node_name())
    with passport.Fleet(policy="fastest") as fleet:
        assert {future.result() for future in [fleet.submit(gemm) for _ in range(20)]} == {"new"}
        assert fleet.submit(gemm.options(device="old/")).result() == "old"


@pytest.mark.slow
def test_costs_are_kept_for_the_next_run(swept):
    @passport.task("dense_linear", size=128)
    def misnamed():
        time.sleep(0.05)

    with passport.Fleet() as fleet:
        wait([fleet.submit(misnamed) for _ in range(12)])
    assert swept.records("FROM task_runs")[0]["mean_s"] >= 0.05
    with passport.Fleet() as fleet:
        (future,), _ = wait([fleet.submit(misnamed)])
    assert future.placement.predicted_s > 0.005  # the class's kernel takes a hundredth of that


@needs_x86
def test_ray_options_spread_by_speed(swept):
    task = ray.remote(node_name)
    nodes = ray.get([task.options(**passport.ray_options("dense_linear", 2048)).remote() for _ in range(40)])
    query = "SELECT node, latency_s FROM latest WHERE kernel_class = 'dense_linear' AND size = 2048"
    latency_s = dict(swept.rows(query)[1])
    assert nodes[0] == "new" and nodes.count("old") < 20
    assert abs(nodes.count("old") - 40 * latency_s["new"] / sum(latency_s.values())) <= 1.5
    with pytest.raises(PlacementError, match="GPU"):
        passport.ray_options("fft", device="gpu")


@pytest.mark.slow
def test_over_a_ray_client(unlike, swept):
    script = f"""
import numpy as np, passport, ray
from tests.sweeps import troubles
ray.init("ray://127.0.0.1:{unlike.client_port}")
with passport.Fleet() as fleet:
    made = fleet.submit(np.ones, 10**6)
    print(fleet.submit(np.dot, made, ray.put(np.ones(10**6))).result(), made.result().sum())
    print(sum(fleet.map(abs, range(100))), repr(fleet.submit(divmod, 1, 0).exception())[:17])
    print(fleet.submit(ray.remote(resources={{"special": 1}})(lambda x: x.size), np.ones(10**6)).result())
print(ray.get(ray.remote(lambda: 1).options(**passport.ray_options("dense_linear")).remote()))
print(not troubles(passport.sweep("quick", classes="fft", nodes="new")))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    expected = "1000000.0 1000000.0 4950 ZeroDivisionError 1000000 1 True"
    assert " ".join(done.stdout.split()) == expected, done.stderr
