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
    homes = [Path(sysconfig.get_path("stdlib")), Path("/usr/lib/python{}.{}".format(*sys.version_info))]
    suites = [home / "test" for home in homes if any(home.glob("test/test_concurrent_futures*"))]
    if not suites:
        pytest.skip("needs CPython's test package, such as Debian's libpython3.X-testsuite")
    (tmp_path / "test").symlink_to(suites[0])
    command = [sys.executable, "-m", "tests.cluster.cpython_cases"]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) >= 20
