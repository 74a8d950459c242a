import json
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.clusters import Cluster, isolate
from tests.sweeps import only_disturbed

HOME = isolate()
Cluster.lean = True  # benchmarks keep Ray's defaults
# A shell's background jobs ignore Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    from passport.kernels import gpus

    if not (find_spec("cupy") and gpus.discover().visible):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and CuPy"))


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture
def store(tmp_path):
    from passport import Store

    return Store(tmp_path / "store")


@pytest.fixture
def swept(unlike, store, monkeypatch):
    """A copy of the passports of the package's cluster `unlike`, as the default store."""
    shutil.copytree(unlike.store, store.path)
    monkeypatch.setenv("PASSPORT_STORE", store.path)
    return store


@pytest.fixture
def cli(tmp_path):
    """Runs the real command, and checks its exit code."""

    def run(*arguments, code=0, **options):
        command = [sys.executable, "-m", "passport", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, **options)
        excused = (code, done.returncode) == (0, 3) and only_disturbed(done.stderr)
        assert done.returncode == code or excused, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    run.json = lambda *arguments, **options: json.loads(run(*arguments, "--format", "json", **options).stdout)
    return run
