"""`summary` and `trace` for a GPU's lane, whose copies and kernels overlap."""

import time
from concurrent.futures import wait

import numpy as np
import pytest

import passport
from tests.clusters import Cluster
from tests.panels import TINY
from tests.traces import rows_of, spans_of, totals

pytestmark = pytest.mark.gpu


@passport.task(devices=("cpu", "gpu"), device="gpu")
def square(x):
    return x @ x / len(x)


@passport.task(devices="gpu")
def corner(x):
    return float(x[0, 0])


@passport.task(devices="gpu")
def refuse(x):
    raise KeyError


def test_chains_on_a_card_are_counted_and_shown_one_after_another(store, tmp_path):
    with Cluster() as cluster:
        cluster.add("box", cpus=2, gpus=1)
        cluster.connect()
        passport.sweep(TINY, store=store)
        start = time.perf_counter()
        with passport.Fleet(store=store) as fleet:
            ends = []
            for _ in range(6):
                value = np.ones((2048, 2048), "float32")
                for _ in range(20):
                    value = fleet.submit(square, value)
                ends.append(fleet.submit(corner, value))
            assert [end.result(180) for end in ends] == [1] * 6
            wait([fleet.submit(refuse, value)])
            elapsed_s = time.perf_counter() - start
            print(*fleet.summary().to_pylist(), sep="\n")
            assert totals(fleet, ".square") == {"tasks": 120} and totals(fleet, ".corner") == {"tasks": 6}
            assert totals(fleet, ".refuse") == {"tasks": 1, "failed": 1}
            (row,) = rows_of(fleet, ".square")
            assert (row["device_kind"], row["device_id"]) == ("gpu", ends[0].placement.device_id)
            assert 0 < row["compute_s"] < elapsed_s and row["copy_s"] > 0 and row["wait_s"] > 0
            spans = spans_of(fleet, tmp_path)
    assert len(spans) == 127 and {span["track"] for span in spans} == {f"{row['device_id']}, lane 0"}
    assert all(span["dur"] >= 1e6 * span["args"]["compute_s"] - 2 for span in spans)
    last = max(spans, key=lambda span: span["end"])
    assert last["args"]["outcome"] == "raised" and last["end"] < 1e6 * elapsed_s
