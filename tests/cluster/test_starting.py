"""The ways to start a sweep that bring their own Ray."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.clusters import RAY, ROOT, Cluster, free_port
from tests.passports import column
from tests.sweeps import only_disturbed

SMALL = ["--panel", "quick", "--class", "fft"]


def test_embedded_ray_keeps_to_loopback(store, tmp_path):
    """With a home in which nothing tells Ray to be quiet."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_USAGE", "RAY_AUTH"))}
    command = [sys.executable, "-m", "passport", "sweep", *SMALL, "--store", store.path, "--format", "json"]
    process = psutil.Popen(command, env=environment | {"HOME": str(tmp_path)}, stdout=subprocess.PIPE)
    addresses, family = set(), set()
    while process.poll() is None:
        try:
            family.update(process.children(recursive=True))
            for member in (process, *process.children(recursive=True)):
                sockets = getattr(member, "net_connections", None) or member.connections  # psutil 5
                addresses |= {end.ip for c in sockets() for end in (c.laddr, c.raddr) if end}
        except psutil.Error:
            pass
        time.sleep(0.2)
    assert [row["kernel_class"] for row in json.load(process.stdout)] == ["fft"]
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert psutil.wait_procs(family, 15)[1] == []


@pytest.mark.slow
@pytest.mark.timeout(420)  # a quick sweep, with its compilation, beside other tests
def test_a_fleet_with_no_passports_works_at_once_and_probes_when_idle(store):
    script = """
import threading, time, passport
from tests.clusters import eventually
probes = lambda: "passport-probe" in [thread.name for thread in threading.enumerate()]
measured = lambda: passport.Store().sql("FROM fastest").num_rows
with passport.Fleet() as fleet:
    print(fleet.submit(pow, 2, 5).result(), probes(), passport.Store().records("FROM sweeps"))
    eventually(probes)
    time.sleep(1)
    print(fleet.submit(pow, 2, 6).result(), measured())  # the probe gave way
    print(eventually(measured, 300))
"""
    environment = os.environ | {"PASSPORT_STORE": store.path}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=ROOT, text=True, capture_output=True
    )
    assert done.stdout.splitlines() == ["32 False []", "64 0", "8"], done.stderr
    assert "PassportDeviceProber" not in done.stderr  # it ended without a word
    assert store.records("FROM drift") == []


@pytest.mark.slow
def test_ray_job_submit_stores_outside_the_working_directory(tmp_path):
    from passport import Store

    port, data = free_port(), tmp_path / "data"
    (tmp_path / "job").mkdir()
    with Cluster() as cluster:
        options = "--include-dashboard=true", f"--dashboard-port={port}"
        cluster.add("head", *options, env={"XDG_DATA_HOME": str(data)})
        job = ["job", "submit", f"--address=http://127.0.0.1:{port}", f"--working-dir={tmp_path / 'job'}"]
        done = subprocess.run([*RAY, *job, "--", "passport", "sweep", *SMALL], capture_output=True, text=True)
    assert done.returncode == 0 or only_disturbed(done.stdout + done.stderr), done.stdout + done.stderr
    assert f"{data}/passport/store" in done.stdout
    assert column(Store(data / "passport/store"), "SELECT node FROM fastest") == ["head"]


@pytest.mark.slow
def test_ray_submit_on_a_cluster_made_by_ray_up(store, tmp_path):
    if os.geteuid() or not all(map(shutil.which, ("/usr/sbin/sshd", "rsync", "unshare"))):
        pytest.skip("needs root, sshd, rsync and unshare, to run sshd in private namespaces")
    home = Path(os.environ["RAY_TMPDIR"], "ssh")
    home.mkdir()
    (home / "token").write_text(os.environ["RAY_AUTH_TOKEN"])
    (home / ".bashrc").write_text(f"export PATH={os.environ['PATH']}\n")
    (home / ".profile").write_text(". ~/.bashrc\n")
    config = yaml.safe_load((ROOT / "configs/cluster.yaml").read_text())
    config["cluster_name"] = f"test-{os.getpid()}"
    config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": []}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(home / "key")}
    config["file_mounts"]["~/.ray/auth_token"] = str(home / "token")
    config["setup_commands"] = []  # they download packages
    config["head_start_ray_commands"][0] += " --include-dashboard=false --object-store-memory=200000000"
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    namespaces = ["unshare", "--net", "--pid", "--mount", "--fork", "--kill-child", "--mount-proc"]
    script = [ROOT / "tests/cluster/ray_up.sh", tmp_path / "cluster.yaml", *SMALL, "--store", store.path]
    done = subprocess.run(
        [*namespaces, "bash", *script],
        cwd=ROOT,
        env=os.environ | {"HOME": str(home), "RAY_TMPDIR": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 or only_disturbed(done.stdout + done.stderr), done.stdout + done.stderr
    assert (home / "passport/pyproject.toml").exists()
    assert column(store, "SELECT kernel_class FROM fastest") == ["fft"]
