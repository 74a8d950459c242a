"""A task gives what it would if its callable and arguments were deep-copied at submission and run alone."""

import asyncio
import dataclasses
import gc
import itertools
import os
import threading
import time
import weakref
from concurrent.futures import wait
from functools import partial

import numpy as np
import pytest
import ray

import passport
from tests.clusters import eventually

SIZES = pytest.mark.parametrize("size", [10, 10**5], ids=["small", "large"])


def script(source):
    """The globals of a main program, whose functions and classes no lane can import."""
    names = {"__name__": "__main__"}
    exec(source, names)
    return names


def on_one_lane(fleet, function):
    device_id = min(verdict.device_id for verdict in fleet.explain(abs, 1))
    return passport.task(device=device_id)(function)


def grow(items, _=None):
    items.append(0)
    return len(items)


class Model:
    def __init__(self, size=1):
        self.weights = np.zeros(size)

    def fit(self, _=None):
        self.weights += 1
        return self.weights[-1]

    @passport.task(size=len)
    def scaled(self, items):
        return self.weights.size * len(items)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedError(Exception):
    code: int


class FalsyError(Exception):
    def __len__(self):
        return 0


class Unloadable:
    """It can be unpickled only where it was made."""

    def __init__(self, size):
        self.padding = bytes(size)

    def __setstate__(self, state):
        raise OSError("not here")


def throw(kind, *arguments, **named):
    raise kind(*arguments, **named)


class TestCallables:
    def test_a_reused_buffer_gives_each_task_its_own_result(self, fleet):
        @passport.task(setup=lambda device: np.empty(20_000))
        def fill(buffer, number):
            buffer[:] = number
            return buffer if number % 2 else {"rows": buffer[1:]}

        for number, result in enumerate(fleet.map(fill, range(2000))):
            assert ((result if number % 2 else result["rows"]) == number).all()

    def test_a_callable_keeps_nothing_from_earlier_tasks(self, fleet):
        def counter():
            count = 0

            def step(_):
                nonlocal count
                count += 1
                return count

            return step

        def marking(_):
            marking.calls = getattr(marking, "calls", 0) + 1
            return marking.calls

        defaults = script("def f(_, seen=[]): seen.append(0); return len(seen)")["f"]
        models = [Model(size).fit for size in (1, 10**5, 10**6)]
        for function in (partial(grow, []), counter(), marking, defaults, *models):
            assert [fleet.submit(function, 0).result() for _ in range(6)] == [1] * 6
            assert list(fleet.map(function, range(40))) == [1] * 40

    def test_each_change_between_submissions_arrives(self, fleet):
        names = script("""
class Rate:
    value = 0
def attribute(): return attribute.value
def keyword(value=0, *, named=0): return value + named
def by_class(): return Rate.value
def by_instance(rate): return rate.value
def by_global(): return helper()
def helper(): return VALUE * TABLE["one"]
TABLE = {"one": 1}
def by_item(): return TABLE["item"]
def reloaded(): return 0
""")
        bound, futures = partial(names["keyword"], named=0), []
        for value in (1, 2, 1, 3, 2):
            names["attribute"].value = bound.keywords["named"] = names["Rate"].value = names["VALUE"] = value
            names["TABLE"]["item"] = value
            names["keyword"].__defaults__ = (value,)
            names["reloaded"].__code__ = script(f"def reloaded(): return {value}")["reloaded"].__code__
            calls = [names[name] for name in ("attribute", "keyword", "by_class", "by_global", "reloaded")]
            group = [*map(fleet.submit, calls), fleet.submit(bound, 0), fleet.submit(names["by_item"])]
            futures.append((value, [*group, fleet.submit(names["by_instance"], names["Rate"]())]))
        for value, group in futures:
            assert [future.result() for future in group] == [value] * 8

    def test_globals_last_in_a_lane_until_the_caller_changes_them(self, fleet):
        names = script("CALLS = 0\ndef count(seen):\n global CALLS; CALLS += 1; return CALLS, grow(seen)")
        names["grow"] = grow

        def run():
            return fleet.submit(on_one_lane(fleet, partial(names["count"], []))).result()

        assert [run(), run()] == [(1, 1), (2, 1)]
        for value in (10, 0):
            names["CALLS"] = value
            assert run() == (value + 1, 1)

    @SIZES
    def test_a_result_leaves_the_callers_class_alone(self, fleet, size):
        names = script("class Box:\n level = 1\n def __init__(self, n): self.data = bytes(n)")
        future = fleet.submit(names["Box"], size * 2)
        names["Box"].level = 2
        assert type(future.result()) is names["Box"] and names["Box"].level == 2

    def test_a_sentinel_stays_itself(self, fleet):
        names = script("""
MISSING, CONFIG = object(), {}
def f(given, x=MISSING, *, config=CONFIG): return given is x is MISSING and config is CONFIG
""")
        assert fleet.submit(partial(names["f"], names["MISSING"])).result()

    def test_a_class_gains_and_keeps_no_attribute(self, fleet):
        class Counter:
            remote, gone = "a mere field", 1

            def __call__(self, _):
                Counter.calls = getattr(Counter, "calls", 0) + 1
                return Counter.calls, hasattr(self, "gone")

        assert set(fleet.map(Counter(), range(20))) == {(1, True)}
        del Counter.gone
        assert set(fleet.map(Counter(), range(20))) == {(1, False)}

    def test_a_method_binds_self(self, fleet):
        model = Model(3)
        assert model.scaled("ab") == fleet.submit(model.scaled.options(retries=1), "ab").result() == 6

    def test_generators_and_coroutines_are_refused_with_a_reason(self, fleet):
        names = script("def g(): yield\nasync def c(): pass\nasync def a(): yield")
        for name, why in (("g", "Return a list"), ("c", "no event loop"), ("a", "asynchronous generator")):
            with pytest.raises(passport.PassportError, match=why):
                fleet.submit(names[name])


class TestValues:
    @SIZES
    def test_results_are_writable_and_writes_reach_no_task(self, fleet, size):
        future = fleet.submit(np.ones, size)
        future.result()[0] = 5
        assert fleet.submit(np.sum, future).result() == ray.get(future.ref()).sum() == size
        fleet.submit(lambda x: {"view": x[1:]}, np.ones(size)).result()["view"][0] = 5

    @SIZES
    def test_a_data_frame_is_writable_on_both_sides(self, fleet, size):
        pandas = pytest.importorskip("pandas")

        def change(frame):
            frame.loc[0, "a"] += 1
            return frame

        frame = pandas.DataFrame({"a": np.zeros(size)})
        for given in (frame, ray.put(frame), fleet.submit(pandas.DataFrame.copy, frame)):
            for result in fleet.map(change, [given] * 5):
                assert change(result).loc[0, "a"] == 2

    @SIZES
    def test_arrays_are_read_only_bare_or_in_plain_containers(self, fleet, size):
        def flags(bare, nested):
            return bare.flags.writeable, nested["a"][0].flags.writeable, nested["model"].fit()

        nested = {"a": [np.ones(size)], "model": Model(size)}
        for bare in (np.ones(size), np.ones((size, 2)).T, np.zeros(size, "M8[s]"), np.full(size, None)):
            assert fleet.submit(flags, bare, nested).result() == (False, False, 1)

    @SIZES
    def test_one_object_given_twice_is_one_object(self, fleet, size):
        items = [0.5] * size
        assert fleet.submit(lambda a, b: a is b, items, b=items).result()

    @SIZES
    def test_types_and_shared_parts_survive(self, fleet, size):
        def change(grid, data, ragged):
            grid[0][0] = data[0] = ragged[0][0] = 1
            return sum(row[0] for row in grid)

        def make():
            return np.array([np.zeros(size), np.zeros(1)], object)

        assert fleet.submit(change, [[0.0] * size] * 3, bytearray(2 * size), make()).result() == 3
        made = [
            fleet.submit(lambda: [[0.0] * size] * 3),
            fleet.submit(bytearray, 2 * size),
            fleet.submit(make),
        ]
        assert fleet.submit(change, *made).result() == change(*(future.result() for future in made)) == 3
        assert fleet.submit(passport.task(size=lambda x: x[0] - 1)(len), fleet.submit(np.ones, size)).result()

    def test_a_large_result_need_not_be_like_an_array(self, fleet):
        names = script("""
import enum
Color = enum.Enum("Color", "RED")
class Layer:
    shape = (None, 3)
    def __init__(self): self.data = bytes(10**6)
    def __len__(self): raise RuntimeError
def keyed(): return {Color.RED: bytes(10**6)}
""")
        assert fleet.submit(names["keyed"]).result() == {names["Color"].RED: bytes(10**6)}
        made = fleet.submit(names["Layer"])
        for layer in (made, made.result()):
            assert fleet.submit(getattr, layer, "shape").result() == (None, 3)

    def test_a_result_that_turns_out_large(self, fleet):
        list(fleet.map(bytes, [1] * 300))
        assert [len(x) for x in fleet.map(bytes, [1, 10**6] * 20)] == [1, 10**6] * 20

    def test_any_exception_arrives_as_itself(self, fleet):
        for kind in (FrozenError, SlottedError):
            assert fleet.submit(throw, kind, code=3).exception() == kind(3)

        def grouped():
            raise ExceptionGroup("both", [FrozenError(code=1), ValueError(2)])

        def locked():
            error = FileNotFoundError(2, "gone", "a.txt")
            error.lock = threading.Lock()
            raise error

        assert repr(fleet.submit(grouped).exception().exceptions) == "(FrozenError(code=1), ValueError(2))"
        assert str(fleet.submit(locked).exception()) == "[Errno 2] gone: 'a.txt'"
        falsy = fleet.submit(throw, FalsyError)
        for future in (falsy, fleet.submit(str, falsy)):
            with pytest.raises(FalsyError):
                future.result()

    @SIZES
    def test_asyncio_hears_of_a_result_that_cannot_be_fetched(self, fleet, size):
        async def main():
            return await asyncio.wait_for(asyncio.wrap_future(fleet.submit(Unloadable, size * 2)), 30)

        with pytest.raises(Exception, match="not here"):
            asyncio.run(main())

    def test_a_blocked_callback_does_not_hold_up_asyncio(self, fleet):
        async def main():
            return await asyncio.wait_for(asyncio.wrap_future(fleet.submit(time.sleep, 0.5)), 10)

        go = threading.Event()
        fleet.submit(time.sleep, 0.1).add_done_callback(lambda future: go.wait(30))
        asyncio.run(main())
        go.set()

    def test_one_long_task_holds_up_no_tiny_one(self, fleet, tmp_path):
        def step(number):
            with (tmp_path / "ran").open("a") as log:
                log.write(f"{number}\n")
            while number == 150 and not (tmp_path / "go").exists():
                time.sleep(0.05)
            return np.full(20_000, number) if number == 149 else number

        list(fleet.map(step, range(1000, 1500)))
        futures = [fleet.submit(step, number) for number in range(300)]
        late = wait(futures[:150] + futures[151:], 20).not_done
        (tmp_path / "go").touch()
        assert not late and [np.max(future.result()) for future in futures] == list(range(300))
        assert len((tmp_path / "ran").read_text().split()) == 800

    def test_a_size_function_holds_up_no_other_task(self, fleet, tmp_path):
        def size(_):
            (tmp_path / "sizing").touch()
            return eventually((tmp_path / "go").exists)

        sized = fleet.submit(passport.task(size=size)(abs), fleet.submit(abs, -1))
        eventually((tmp_path / "sizing").exists)
        assert fleet.submit(abs, -2).result(10) == 2
        (tmp_path / "go").touch()
        assert sized.result() == 1


class TestMemory:
    def test_a_ref_inside_an_argument_or_a_callable_is_not_pinned(self, fleet):
        for call in (lambda ref: (len, [ref]), lambda ref: (partial(len, [ref]),)):
            ref = ray.put(np.ones(10**5))
            assert fleet.submit(*call(ref)).result() == 1
            ref_id = ref.hex()
            del ref
            eventually(lambda: gc.collect() >= 0 and ref_id not in map(ray.ObjectRef.hex, self.known()))  # noqa: B023

    @staticmethod
    def known():
        return ray._private.worker.global_worker.core_worker.get_all_reference_counts()

    def test_a_partials_array_is_not_kept(self, fleet):
        array = np.ones(10**6)
        alive = weakref.ref(array)
        assert fleet.submit(partial(np.sum, array)).result() == 10**6
        del array
        assert alive() is None

    def test_setup_states_of_dropped_tasks_are_dropped(self, fleet):
        def resident_bytes(state):
            return __import__("psutil").Process().memory_info().rss

        device_id = on_one_lane(fleet, abs).device
        sizes = []
        for n in range(16):
            task = passport.task(setup=partial(lambda n, device: np.full(2**23, n), n), device=device_id)
            sizes.append(fleet.submit(task(resident_bytes)).result())
        assert sizes[-1] - sizes[0] < 5 * 2**26

    def test_runs_with_memory_share_reservations(self, fleet):
        before = len(ray.util.placement_group_table())
        assert list(fleet.map(passport.task(memory=2**20)(abs), range(100))) == list(range(100))
        assert len(ray.util.placement_group_table()) - before < 20


def touch(folder, number):
    (folder / str(number)).touch()
    return number


@pytest.mark.slow
def test_maps_and_refs_at_the_end_of_a_fleet(swept, tmp_path):
    with passport.Fleet() as fleet:
        fleet.map(partial(touch, tmp_path), (n for n in range(300)))
        eventually(lambda: sum(name.isdigit() for name in os.listdir(tmp_path)) == 300)
        fleet.map(partial(touch, tmp_path), (n for n in range(300, 3000)))
        unread, long = fleet.map(abs, (n for n in range(300))), fleet.map(abs, [1] * 100_001)
        endless = fleet.map(abs, itertools.count())
        assert (next(long), next(endless)) == (1, 0)
        made = fleet.submit(lambda: [ray.put(np.ones(10**5)), ray.remote(num_cpus=0)(lambda: 7).remote()])
        mine = ray.put(1)
        assert fleet.submit(list, [mine]).result() == [mine]
    assert sum(name.isdigit() for name in os.listdir(tmp_path)) == 3000
    assert list(unread) == list(range(300)) and sum(long) == 100_000
    with pytest.raises(RuntimeError, match="after shutdown"):
        list(endless)
    time.sleep(1)  # for the lanes to be gone
    assert [np.sum(value) for value in ray.get(made.result())] == [10**5, 7]
