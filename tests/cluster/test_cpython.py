import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.clusters import ROOT


@pytest.mark.slow
def test_the_cases_of_cpythons_executor_tests(tmp_path):
    # Many builds of Python leave their tests out. Debian's package of them serves those too.
    homes = [Path(sysconfig.get_path("stdlib")), *sorted(Path("/usr/lib").glob("python3.*"))]
    suites = [home / "test" for home in homes if any(home.glob("test/test_concurrent_futures*"))]
    if not suites:
        pytest.skip("needs CPython's test package, such as Debian's libpython3.X-testsuite")
    # The cases may be another version's, but their helpers must be this one's. Lanes import them too.
    (tmp_path / "test").mkdir()
    (tmp_path / "test/__init__.py").write_text(f"__path__ = {[str(homes[0] / 'test'), str(suites[0])]}")
    command = [sys.executable, "-m", "tests.cluster.cpython_cases"]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) >= 20
