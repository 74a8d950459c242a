"""Generated programs on a Fleet, against a serial run on deep copies."""

import copy
import os
import random
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest


class Box:
    """Calling it changes it."""

    def __init__(self, content):
        self.content, self.calls = content, 0

    def __call__(self, *values):
        self.calls += 1
        return spoil(self.content, self.calls, *values)


def weigh(value):
    if isinstance(value, Box):
        return weigh(value.content) + value.calls
    if isinstance(value, list | tuple | dict):
        return sum(map(weigh, value.values() if isinstance(value, dict) else value)) + len(value)
    return len(value) if isinstance(value, bytes) else int(np.sum(value)) % 1000


def spoil(*values):
    """Writes to whatever a task may write to."""
    for value in values:
        if isinstance(value, list):
            value.append(1)
        elif isinstance(value, dict):
            value[len(value)] = 1
        elif isinstance(value, Box) and isinstance(value.content, np.ndarray):
            value.content += 1
    return weigh(values)


def make(kind, length, *values):
    number = spoil(*values)
    array = np.full(length, number)
    return [number, bytes(length), array, [array, 1], {"a": array[::2]}, Box(array), list(array[:50])][kind]


def refuse(*values):
    if weigh(values) % 3 == 0:
        raise KeyError(weigh(values))
    return values


def crash_once(path, *values):
    answer = spoil(*values)
    if "PASSPORT_NODE_NAME" in os.environ and not path.exists():
        path.touch()
        os._exit(1)
    return answer


def serially(function, arguments):
    """Each is copied by itself, and a failed input fails the task."""
    outcome = Future()
    try:
        copies = {id(a): copy.deepcopy(a.result() if isinstance(a, Future) else a) for a in arguments}
        outcome.set_result(copy.deepcopy(function)(*(copies[id(a)] for a in arguments)))
    except KeyError as error:
        outcome.set_exception(error)
    return outcome


@pytest.mark.slow
class TestOneFleet:
    @pytest.mark.parametrize("seed", range(4))
    def test_a_fleet_agrees_with_a_serial_run(self, fleet, seed, tmp_path):
        draw, pairs = random.Random(seed), []

        def shape():
            return draw.randrange(7), draw.choice([3, 3, 12_000, 14_000, 150_000])

        values = [make(*shape()) for _ in range(12)]
        functions = [spoil, refuse, Box([]), Box(Box(np.ones(20_000))).__call__, partial(spoil, [], {})]
        functions += [partial(make, *shape()) for _ in range(8)]
        for step in range(400):
            function = partial(crash_once, tmp_path / "crashed") if step == 200 else draw.choice(functions)
            given = [
                draw.choice(pairs[-30:]) if pairs and draw.random() < 0.3 else (draw.choice(values),) * 2
                for _ in range(draw.randint(0, 3))
            ]
            pairs.append(
                (fleet.submit(function, *(g[0] for g in given)), serially(function, [g[1] for g in given]))
            )
            if draw.random() < 0.1:
                spoil(draw.choice(values))
            if draw.random() < 0.02 and (future := pairs.pop()[0]).exception(60) is None:
                dependent = fleet.submit(weigh, future)
                before = weigh(future.result())
                spoil(future.result())
                assert dependent.result(60) == fleet.submit(weigh, future).result(60) == before
        for ours, right in pairs:
            assert type(ours.exception(60)) is type(right.exception())
            if right.exception() is None:
                assert type(ours.result()) is type(right.result())
                assert weigh(ours.result()) == weigh(right.result())
