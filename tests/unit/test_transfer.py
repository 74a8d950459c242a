import json

import pytest

from passport import PassportError, Store
from passport.registry import transfer
from tests.passports import column, measured, record, report, views

MOVED = ("measurements", "passports", "sweeps", "latest", "devices")


@pytest.fixture
def filled(store):
    wrong = measured("wrong", size=64)._replace(max_rel_error=float("inf"))
    gpu = report(
        "g",
        measured(0.1, threads=0),
        kind="gpu",
        health={"throttle_reasons": ("thermal",)},
        versions={"cupy": "14"},
    )
    record(
        store,
        {"né": [report("c", measured(1.0), measured(2.0, "dense_linear"), isa=("avx",)), gpu], "b": 2.0},
    )
    record(store, {"né": [report("c", measured(1.0), wrong), report("g", kind="gpu")]}, whole=False)
    return store


@pytest.mark.parametrize("name", ["all.json", "all.PARQUET"])
def test_a_round_trip_is_exact_and_twice_is_once(filled, cli, tmp_path, name):
    cli("export", name, "--store", filled.path)
    assert "exists" in cli("export", name, "--store", filled.path, code=2).stderr
    assert "Added 3" in cli("import", name, "--store", "copy").stderr
    assert "Added 0" in cli("import", name, "--store", "copy").stderr
    assert views(Store(tmp_path / "copy"), MOVED) == views(filled, MOVED)


def exported(store, node=None):
    return json.loads(transfer.export(store, True, node, None, None)[0])


def test_a_file_as_windows_saves_it_and_one_that_overlaps(filled, tmp_path):
    copy = Store(tmp_path / "copy")
    for rows, counts in ((exported(filled, "b"), (1, 0)), (exported(filled), (2, 1))):
        text = json.dumps(rows, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        assert transfer.import_(copy, "f", text.encode("utf-8-sig"), True) == counts
    assert views(copy, MOVED) == views(filled, MOVED)


def test_another_clusters_sweep_marks_no_device_missing(filled, tmp_path):
    other = Store(tmp_path / "other")
    record(other, {"elsewhere": 1.0})
    transfer.import_(filled, "f", json.dumps(exported(other)).encode(), True)
    assert "missing" not in column(filled, "SELECT state FROM devices")


@pytest.mark.parametrize(
    "harm, cause",
    [
        (lambda row: row["cells"][0].update(latency_s=-1), "row 3.*greater than 0"),
        (lambda row: row["cells"][0].update(latency=1), "Did you mean 'latency_s'"),
        (lambda row: row["cells"].append(row["cells"][0]), "twice"),
        (lambda row: row["cells"][0].update(size=2**70), "row 3.*too large"),
        (lambda row: row.update(format=2), "format 2"),
        (lambda row: row.update(measured_at="2999-01-01T00:00:00Z"), "future"),
        (lambda row: row.update(sweep_id="../x"), "sweep_id"),
        (lambda row: row.pop("node"), "node"),
    ],
)
def test_one_bad_row_imports_nothing(filled, tmp_path, harm, cause):
    rows = exported(filled)
    harm(rows[2])
    with pytest.raises(PassportError, match=cause):
        transfer.import_(Store(tmp_path / "copy"), "f", json.dumps(rows).encode(), True)
    assert not (tmp_path / "copy").exists()


def test_what_is_no_export_or_too_large_is_refused(cli, tmp_path):
    for name, cause in (("a.json", "not JSON"), ("a.parquet", "not Parquet"), ("a.csv", "must end in")):
        (tmp_path / name).write_text("node,latency")
        assert cause in cli("import", name, code=2).stderr
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(2**32)
    assert "512 MiB" in cli("import", "a.json", code=2).stderr
