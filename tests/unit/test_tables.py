"""Units, headings and layout of tables for people."""

import math
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from passport.cli.options import Format
from passport.cli.output import print_columns, print_rows
from passport.model.columns import Column, heading_of, short_ids, text_of
from passport.model.units import format_rate, format_size, parse_size
from tests.terminal import squeezed


@pytest.mark.parametrize(
    "name, value, heading, text",
    [
        ("latency_s", 0.079, "latency", "79 ms"),
        ("round_trip_s", 0.99996, "round trip", "1 s"),
        ("slack_s", -0.0788, "slack", "-78.8 ms"),
        ("queue_s", 0.0, "queue", "0 s"),
        ("finish_s", math.inf, "finish", "inf s"),
        ("age_s", 20.9 * 86400, "age", "20 days"),
        ("size", 2**26, "size", "2^26"),
        ("size", 10**6, "size", "1,000,000"),
        ("memory_bytes", 80 * 2**30, "memory", "80 GiB"),
        ("bytes_per_s", 1.25e7, "speed", "12.5 MB/s"),
        ("rows_per_s", 13700.2, "rows per second", "13,700"),
        ("runs_per_dollar", 1234567.8, "runs per dollar", "1,234,568"),
        ("ratio", 0.5, "change", "2× faster"),
        ("ratio", 1.001, "change", "same"),
        ("ratio", math.nan, "change", ""),
        ("device_model", "A_s", "model", "A_s"),
        ("runs", False, "runs", "no"),
    ],
)
def test_a_name_tells_heading_and_unit(name, value, heading, text):
    assert (heading_of(name), text_of(name, value)) == (heading, text)


def test_only_known_units_are_rescaled():
    rates = [format_rate(*each) for each in ((51e3, "GFLOP/s"), (0.06, "Gpairs/s"), (5e3, "Pixels/s"))]
    assert rates == ["51 TFLOP/s", "60 Mpairs/s", "5000 Pixels/s"]


@given(st.integers(1, 2**40) | st.integers(0, 62).map(lambda power: 2**power))
def test_a_printed_size_can_be_typed(size):
    assert parse_size(format_size(size)) == size


def test_gpu_ids_are_shortened_only_while_they_differ():
    ids = [f"GPU-{start * 8}-{rest * 4}-aaaa-aaaa-{'a' * 12}" for start, rest in ("11", "12", "21", "21")]
    assert short_ids(ids) == [*ids[:2], "GPU-22222222", "GPU-22222222"]


def test_a_table_drops_empty_columns_and_escapes_controls(capsys):
    print_rows(("node", "doubt", "latency_s"), [("a\x1b[2J", None, 2e-6)], Format.table)
    assert squeezed(capsys.readouterr().out)[::2] == ["node latency", r"a\x1b[2J 2 µs"]


@pytest.mark.parametrize(
    "width, keyed, names", [(60, False, 1), (35, False, 1), (35, True, 2), (25, False, 1)]
)
def test_a_narrow_terminal_loses_nothing(capsys, monkeypatch, width, keyed, names):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    columns = [Column("node", ["n1"]), Column("state", ["quarantined"]), Column("why", ["w1 w2 w3 w4 w5 w6"])]
    print_columns(columns, keys=columns[:1] * keyed)
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= width and out.count("n1") == names
    assert {"quarantined", *["w1", "w2", "w3", "w4", "w5", "w6"]} <= set(out.split())
