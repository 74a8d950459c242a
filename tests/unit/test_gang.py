from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from passport.cost import Profile
from passport.cost.curve import Curve
from passport.model.errors import PlacementError
from passport.placement.gang import Gang, choose_nodes

SIZE = 1024


def device(node, seconds=None, kind="gpu", dtypes=None, **facts):
    """`seconds` is at SIZE, or by size. With none, it has no passport."""
    points = {"float32": seconds} | (dtypes or {}) if seconds else {}
    curves = {
        (dtype, 1): Curve(s if isinstance(s, dict) else {SIZE: s}, 3, []) for dtype, s in points.items()
    }
    facts |= {"node": node, "measured_at": float(bool(seconds)), "load_curves": lambda _: curves}
    return Profile(f"{node}/{kind}", kind, **facts)


def choose(count, *devices, faults=None, **wishes):
    by_node = {d.node: [other for other in devices if other.node == d.node] for d in devices}
    gang = Gang(count, "gpu", "dense_linear", "float32", SIZE)._replace(**wishes)
    return choose_nodes(gang, by_node, faults)


ROWS = st.tuples(
    st.sampled_from("abcdef"),
    st.integers(1, 6),
    st.sampled_from(["gpu", "gpu", "gpu", "cpu"]),
    st.sampled_from(["healthy"] * 12 + ["slowed", "suspect", "degraded", "quarantined", "failing"]),
    st.sampled_from([""] * 8 + ["fft", "dense_linear"]),
)


@given(st.lists(ROWS, min_size=6, max_size=14), st.sampled_from(["cpu", "gpu"]), st.booleans())
def test_no_other_set_of_nodes_has_a_faster_slowest_member(rows, wanted, strict):
    def step_s(nodes):
        """None if a worker could land on a device that it should not use."""
        own = [row for row in rows if row[0] in nodes]
        members = [row for row in own if row[2] == wanted]
        bad = {"quarantined", "failing"} | ({"degraded"} if strict else set())
        if any(row[3] in bad for row in own) or any(row[4] == "dense_linear" for row in members):
            return None
        return max(row[1] for row in members) if {row[0] for row in members} == set(nodes) else None

    devices = [device(n, s, kind, state=state, wrong_classes={wrong}) for n, s, kind, state, wrong in rows]
    wishes = {"device_kind": wanted, "shuns_degraded": strict}
    for count in range(1, 5):
        if possible := list(filter(None, map(step_s, combinations("abcdef", count)))):
            chosen = choose(count, *devices, **wishes)
            assert len(set(chosen)) == count and step_s(chosen) == min(possible)
            assert choose(count, *reversed(devices), **wishes) == chosen
        else:
            with pytest.raises(PlacementError):
                choose(count, *devices, **wishes)


def test_one_slow_card_outweighs_its_fast_neighbours():
    assert choose(1, device("a", 1), device("a", 1), device("a", 4), device("b", 3)) == ["b"]


def test_size_and_dtype_change_the_choice():
    a = device("a", {64: 1e-5, SIZE: 2.0}, dtypes={"float64": 3.0})
    b = device("b", {64: 1e-3, SIZE: 1.0}, dtypes={"float64": 30.0})
    assert [choose(1, a, b, **wish) for wish in ({}, {"size": 64}, {"dtype": "float64"})] == [
        ["b"],
        ["a"],
        ["a"],
    ]


def test_a_node_with_no_passport_counts_as_its_like_or_comes_last():
    fast, slow = device("fast", 10), device("slow", 100)
    devices = device("alien"), device("copy", lenders=[fast]), fast, slow
    assert choose(4, *devices) == ["fast", "copy", "slow", "alien"]


def test_ties_go_to_more_devices_and_then_by_name():
    assert choose(3, device("b", 1), device("a", 1), device("c", 1), device("c", 1)) == ["c", "a", "b"]


def test_too_few_nodes_are_explained():
    devices = [device("a", 1), device("b", 1, state="quarantined"), device("c", 1, "cpu"), device("e", 1)]
    with pytest.raises(PlacementError) as error:
        choose(2, *devices, device("d", 1, wrong_classes={"dense_linear"}), faults={"e": "a card is lost"})
    assert str(error.value) == (
        "nodes=2, but 1 of the 5 live nodes can run dense_linear on a GPU (b: b/gpu is quarantined; "
        "c: it has no GPU; d: d/gpu computed dense_linear wrongly; e: a card is lost)"
    )
