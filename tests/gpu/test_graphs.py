"""Results that stay on the card."""

import gc
import os
import random
import signal
import time
from concurrent.futures import wait

import numpy as np
import pytest
import ray

import passport
from tests.clusters import Cluster, eventually
from tests.panels import TINY

pytestmark = pytest.mark.gpu
N, MB = 2**18, 2**20  # so many float32s are a megabyte


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = passport.Store(tmp_path_factory.mktemp("store"))
    with Cluster() as cluster:
        cluster.add("box", "--object-store-memory=2000000000", cpus=2, gpus=1)
        cluster.connect()
        passport.sweep(TINY, store=store)
        yield store


@pytest.fixture(scope="class")
def fleet(store):
    with passport.Fleet(store=store, idle_s=300) as fleet:
        yield fleet


def on_gpu(function=None, **settings):
    return passport.task(devices="gpu", **settings)(function) if function else lambda f: on_gpu(f, **settings)


full = on_gpu(lambda number, size=N: __import__("cupy").full(size, number, "float32"))
add = on_gpu(lambda x, y: x + y)
used_bytes = on_gpu(lambda: __import__("cupy").get_default_memory_pool().used_bytes())
lane_pid = on_gpu(lambda: os.getpid())


def is_on_card(future):
    wait([future])
    return future.data.ref is None


class TestOneLane:
    def test_a_result_leaves_the_card_only_for_one_who_needs_it(self, fleet):
        for read in (
            lambda future: future.result(0)[-1],
            lambda future: ray.get(future.ref())[-1],
            lambda future: fleet.submit(lambda x: x[-1], future).result(),
            lambda future: fleet.submit(ray.remote(num_cpus=0.5)(lambda x: x[-1]), future).result(),
        ):
            made = fleet.submit(full, 3)
            assert fleet.submit(on_gpu(lambda x: float(x[0])), made).result() == 3
            assert read(made) == 3 and not is_on_card(made)
        unread = fleet.submit(add, made, 1)
        assert fleet.submit(on_gpu(lambda x: float(x[0])), unread).result() == 4 and is_on_card(unread)

    def test_the_last_reader_gets_the_very_array_and_others_a_copy(self, fleet):
        @on_gpu
        def make():
            time.sleep(0.1)  # for the future to be dropped
            x = __import__("cupy").ones(N)
            return {"pair": (x, x.data.ptr), "host": np.arange(3)}

        @on_gpu
        def spoil(made):
            x, address = made["pair"]
            x += made["host"][1]
            return float(x[0]), x.data.ptr == address

        held = fleet.submit(make)
        assert [fleet.submit(spoil, held).result() for _ in range(3)] == [(2, False)] * 3
        last = fleet.submit(spoil, fleet.submit(make))
        assert last.result() == (2, True)
        assert (held.result()["pair"][0] == 1).all() and type(held.result()["pair"][0]) is np.ndarray

    def test_dropped_results_are_freed(self, fleet):
        gc.collect()
        time.sleep(0.3)
        before = fleet.submit(used_bytes).result()
        futures = [fleet.submit(add, fleet.submit(full, n, 8 * N), 1) for n in range(20)]
        wait(futures)
        assert fleet.submit(used_bytes).result() >= before + 160 * MB
        del futures
        eventually(lambda: fleet.submit(used_bytes).result() <= before, 5)

    def test_a_buffer_that_the_task_keeps_is_copied(self, fleet):
        @on_gpu(setup=lambda device: __import__("cupy").empty(N))
        def fill(buffer, number):
            buffer[:] = number
            return [buffer, buffer[:], buffer[: N // 2], (buffer.reshape(512, -1).T,)][number % 4]

        futures = [fleet.submit(fill, number) for number in range(40)]
        wait(futures)
        assert all((np.array(future.result()) == number).all() for number, future in enumerate(futures))

    def test_every_kind_of_body_gets_what_it_would_from_the_host(self, fleet):
        torch = pytest.importorskip("torch")

        def kind(pair):
            return (
                type(pair[0]).__module__.split(".")[0],
                getattr(pair[0], "is_cuda", None),
                float(pair[0][0]),
            )

        makers = on_gpu(lambda x: (x + 1,)), on_gpu(lambda x: (x + 1,), arrays="torch")
        for maker, stored in zip(makers, (np.ndarray, torch.Tensor), strict=True):
            for arrays in ("cupy", "torch", "numpy"):
                reader, made = on_gpu(kind, arrays=arrays), fleet.submit(maker, np.ones(N))
                kept = fleet.submit(reader, made).result()
                assert type(made.result()[0]) is stored
                assert kept == fleet.submit(reader, made.result()).result() and kept[2] == 2

        spoil = on_gpu(lambda x: x.add_(1), arrays="torch")
        held = fleet.submit(spoil, np.zeros(N))
        ends = [fleet.submit(spoil, fleet.submit(spoil, held)) for _ in range(3)]
        assert is_on_card(held) and [float(f.result()[0]) for f in (*ends, held)] == [3, 3, 3, 1]

    def test_a_cpu_takes_over_from_a_body_that_cupy_cannot_run(self, fleet, tmp_path):
        @on_gpu
        def make():
            (tmp_path / str(time.time())).touch()
            time.sleep(0.1)
            return __import__("cupy").ones(N)

        odd = passport.task(devices=("cpu", "gpu"), device="gpu")(lambda x: np.asarray(x).sum())
        assert fleet.submit(odd, fleet.submit(make)).result() == N and len(list(tmp_path.iterdir())) == 1

    @pytest.mark.parametrize("seed", range(4))
    def test_generated_graphs_give_the_serial_answers(self, fleet, seed):
        def in_place(x, y):
            x += y
            x %= 1000
            return x

        def mixed(x, y):
            if float(x[0]) % 37 == 36:
                raise ValueError
            return (x + 2 * y) % 1000

        def number(x, y):
            return x[:1] + y[:1] % 7

        draw, both = random.Random(seed), passport.task(devices=("cpu", "gpu"))
        bodies = [
            *[
                (
                    on_gpu(lambda x, y: in_place(x + 0 * y if x.size < y.size else x, y)),
                    lambda x, y: (x + y) % 1000,
                )
            ]
            * 4,
            *[(both(mixed).options(device=device), mixed) for device in ("gpu", "gpu", None, "cpu")],
            (both(mixed).options(device="gpu", retries=0), mixed),
            (both(number), number),
        ]
        live = [(fleet.submit(full, n), np.full(N, n, "float32")) for n in range(4)]
        for _ in range(250):
            (task, body), (a, x), (b, y) = draw.choice(bodies), *draw.sample(live, 2)
            try:
                right = body(x, y)
            except ValueError:
                assert isinstance(fleet.submit(add, fleet.submit(task, a, b), 1).exception(), ValueError)
                continue
            live.append((fleet.submit(task, a, b), right))
            if len(live) > 6:
                live.pop(draw.randrange(len(live) - 1))
            if draw.random() < 0.05:
                np.testing.assert_array_equal(live[0][0].result(), live[0][1])
        for future, right in live:
            np.testing.assert_array_equal(future.result(), right)

    def test_no_upload_overwrites_what_a_last_reader_still_reads(self, fleet):
        both = passport.task(devices=("cpu", "gpu"), device="gpu")
        host_part = on_gpu(lambda x: (x + 0, np.full(8 * N, 1, "float32")))
        uploaded, first = on_gpu(lambda pair: pair[1]), both(lambda x, other=None: x[:N] + 0)

        @both
        def late(x):
            source = 'extern "C" __global__ void k() { for (int i = 0; i < 10; i++) __nanosleep(500000); }'
            __import__("cupy").RawKernel(source, "k")((1,), (1,), ())
            return x + 1

        for _ in range(10):
            others = [ray.put(np.full(8 * N, 7, "float32")) for _ in range(8)]
            made = fleet.submit(uploaded, fleet.submit(host_part, fleet.submit(full, 0)))
            last = fleet.submit(late, made)
            del made
            for other in others:
                last = fleet.submit(first, last, other)
            assert (last.result(60) == 2).all()

    def test_a_step_that_breaks_the_context_is_the_one_that_fails(self, fleet):
        @passport.task(devices=("cpu", "gpu"), device="gpu")
        def step(x, wild):
            if wild:
                source = 'extern "C" __global__ void k() { __nanosleep(900000); *(int*)8 = 1; }'
                __import__("cupy").RawKernel(source, "k")((1,), (1,), ())
            return x + 1

        for wild_at in (None, None, 20):
            futures = [fleet.submit(full, 0)]
            for number in range(40):
                futures.append(fleet.submit(step, futures[-1], number == wild_at))
            wait(futures, 60)
        assert (
            "illegal" in str(futures[21].exception()).lower()
            and futures[-1].exception() is futures[21].exception()
        )
        assert (futures[20].result(60) == 20).all()

    def test_a_lost_result_is_made_again_unless_its_task_may_run_only_once(self, fleet, tmp_path):
        @on_gpu(retries=0)
        def once(x):
            (tmp_path / str(time.time())).touch()
            return x + 1

        last = fleet.submit(once, fleet.submit(full, 0))
        for _ in range(20):
            last = fleet.submit(add, last, 1)
        assert is_on_card(last)
        os.kill(fleet.submit(lane_pid).result(), signal.SIGKILL)
        assert (last.result(60) == 21).all() and len(list(tmp_path.iterdir())) == 1

    def test_a_timeout_costs_no_other_result(self, fleet):
        made = fleet.submit(on_gpu(lambda: __import__("cupy").full(N, os.getpid())))
        pid = fleet.submit(lane_pid).result()
        assert is_on_card(made)
        assert isinstance(
            fleet.submit(on_gpu(lambda: time.sleep(60), timeout=0.3)).exception(30), TimeoutError
        )
        assert made.result(60)[0] == pid


def test_a_graph_larger_than_the_card_finishes_and_is_read_after_the_end(store):
    with passport.Fleet(
        store=store, runtime_env={"env_vars": {"CUPY_GPU_MEMORY_LIMIT": str(200 * MB)}}
    ) as fleet:
        values = [fleet.submit(add, np.full(10 * N, n, "float32"), 1) for n in range(40)]
        greedy = on_gpu(lambda x: x + __import__("cupy").ones(150 * MB, "uint8")[-1:])
        values = [fleet.submit(greedy if n == 20 else add, x, *[1] * (n != 20)) for n, x in enumerate(values)]
        pairs = [fleet.submit(add, x, y) for x, y in zip(values, values[::-1], strict=True)]
        del values
    assert all((future.result() == 43).all() for future in pairs)


def test_an_idle_gpu_goes_back_to_ray_with_its_results_saved(store):
    with passport.Fleet(store=store, idle_s=0.5) as fleet:
        made = fleet.submit(full, 5)
        assert is_on_card(made)
        eventually(lambda: ray.available_resources().get("GPU"))
        assert not is_on_card(made) and (made.result() == 5).all()


def test_results_that_were_done_are_read_after_ctrl_c(store):
    with pytest.raises(KeyboardInterrupt), passport.Fleet(store=store) as fleet:
        made = fleet.submit(full, 5)
        assert is_on_card(made)
        fleet.submit(on_gpu(lambda: time.sleep(60)))
        time.sleep(0.2)
        raise KeyboardInterrupt
    assert (made.result() == 5).all()
