import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.clusters import ROOT


@pytest.mark.slow
def test_the_cases_of_cpythons_executor_tests():
    # Many builds of Python leave their tests out. Debian's package of them serves those too.
    homes = [Path(sysconfig.get_path("stdlib")), *sorted(Path("/usr/lib").glob("python3.*"))]
    suites = [home / "test" for home in homes if any(home.glob("test/test_concurrent_futures*"))]
    if not suites:
        pytest.skip("needs CPython's test package, such as Debian's libpython3.X-testsuite")
    command = [sys.executable, "-m", "tests.cluster.cpython_cases", suites[0]]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) >= 20
