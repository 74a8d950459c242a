"""The package as others get it: built from the tracked files, and run away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from passport.model.records import SweepResult
from tests.clusters import ROOT
from tests.sweeps import troubles

PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repository")
    for name in ("passport", "kernels", "cluster"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


def test_the_wheel_holds_every_file_under_one_name(repository, tmp_path):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=repository, text=True).split()
    sources = {f"passport/{name.removeprefix('passport/')}" for name in tracked if "/" in name}
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, repository], check=True)
    names = {n for n in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if ".dist-info/" not in n}
    assert names == sources - {"passport/kernels", "passport/cluster"}


@pytest.mark.slow
def test_it_sweeps_when_installed_from_a_git_url(repository, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, f"git+file://{repository}"], check=True)
    script = (
        "import passport, passport.kernels.host as host; print(host.__file__);"
        "print(passport.sweep('quick', classes='fft', store='s').model_dump_json(exclude={'passports'}))"
    )
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    file, result = output.splitlines()
    assert file == str(site / "passport/kernels/host.py")
    assert troubles(SweepResult.model_validate_json(result)) == []
