import json
import os
import subprocess
import sys
import time

import pytest
from pyarrow import fs

from passport import Store
from passport.model.scratch import scratch_path
from passport.registry import Registry
from passport.store import bucket
from tests.clusters import eventually, free_port
from tests.passports import column, measured, passport, record, report
from tests.servers import get, need, running

KEY, SECRET = "test-key-id", "test-secret-value"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, weed = tmp_path_factory.mktemp("s3"), need("weed")
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    identity = {
        "name": "t",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        "-s3",
        f"-s3.config={folder}/keys.json",
    ]
    options += [
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=32",
        *(f"-{k}={v}" for k, v in ports.items()),
    ]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with (
        running(weed, "server", *options, log=folder / "log", cwd=folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {
            "ENDPOINT_URL": url,
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
            "REGION": "us-east-1",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        eventually(lambda: get(url), 90)
        fs.S3FileSystem(endpoint_override=url, allow_bucket_creation=True).create_dir("fleet")
        yield


def copies():
    return set(scratch_path().glob("s3/*"))


@pytest.mark.slow
def test_the_copies_of_a_killed_process_go_with_the_next_and_a_live_one_keeps_its_own(server):
    live = Store("s3://fleet/copies")
    record(live, {"a": 1.0})
    before = copies()
    script = (
        "import os, passport; (s := passport.Store('s3://fleet/copies')).sql('FROM fastest'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    (left,) = copies() - before
    Store("s3://fleet/copies").sql("FROM fastest")
    assert not left.exists() and live.folder._copies.exists()


@pytest.mark.slow
def test_every_command_works_on_a_bucket(server, cli, store, monkeypatch, tmp_path):
    monkeypatch.setenv("PASSPORT_STORE", "s3://fleet/a b/é/")
    assert "is empty" in cli("fastest").stderr
    before = copies()
    done = cli("sweep", "--panel", "quick", "--class", "fft")
    assert copies() <= before  # the head's too
    assert "s3://fleet/a b/é" in done.stderr and SECRET not in done.stderr
    (row,) = cli.json("fastest")
    cli("quarantine", row["node"])
    cli("drift", code=3)
    for command in (
        ["release", row["node"]],
        ["show", row["node"]],
        ["explain", "fft"],
        ["report"],
        ["doctor"],
        ["export", "x.json"],
    ):
        cli(*command)
    assert SECRET not in (tmp_path / "x.json").read_text()
    cli("import", "x.json", "--store", "s3://fleet/copy")
    assert Store("s3://fleet/copy").sql("FROM measurements") == Store().sql("FROM measurements")


@pytest.mark.slow
def test_summaries_and_pruning(server, cli, monkeypatch):
    monkeypatch.setattr("passport.store.summary._MOST_FILES", 1)
    store = Store("s3://fleet/pruned")
    for _ in range(4):
        record(store, {"a": 1.0})
    assert len(store.folder.entries("summary")) == 2 and store.folder.entries("incoming") == []
    cli("prune", "--older-than", "1ms", "--store", store.path)
    assert (
        column(store, "SELECT node FROM measurements") == column(store, "SELECT node FROM fastest") == ["a"]
    )


@pytest.mark.slow
def test_only_an_abandoned_sweep_is_published_by_another(server, monkeypatch):
    store = Store("s3://fleet/leases")
    first = Registry(store)
    sweep = first.open("p", whole_cluster=False)
    first.push(passport(sweep, "a", report("a", measured(1.0))))
    record(store, {"b": 1.0})
    assert store.folder.entries("incoming") == [sweep.sweep_id]
    monkeypatch.setattr(bucket, "GIVE_UP_S", 0)
    assert not first._open[sweep.sweep_id].batch.hold.lasts
    monkeypatch.undo()
    monkeypatch.setattr(bucket, "ABANDONED_S", 1)
    time.sleep(2)
    for node in "ac":
        first.push(passport(sweep, node, report(node, measured(1.0))))
    first.close(sweep.sweep_id)
    assert store.folder.entries("incoming") == []
    assert column(store, "SELECT node FROM measurements ORDER BY 1") == ["a", "b", "c"]


def test_faults_are_named_without_the_credentials(server, cli):
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    (line,) = cli("fastest", "--store", "s3://fleet/x", env=wrong, code=1).stderr.splitlines()
    assert "cannot read the store at s3://fleet/x" in line and "wrong-secret" not in line and KEY not in line
    assert "hunter2" not in cli("fastest", "--store", "s3://me:hunter2@fleet/x", code=2).stderr
    assert "no bucket" in cli("fastest", "--store", "s3://flete/x", code=1).stderr
