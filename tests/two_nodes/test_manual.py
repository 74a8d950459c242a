"""The examples of the README, the docs and examples/, run as they stand."""

import os
import subprocess
import sys

import pytest

from passport.cli.main import main
from tests.clusters import ROOT
from tests.manual import PAGES, blocks, commands


def python(unlike, *arguments):
    environment = os.environ | {"RAY_ADDRESS": unlike.address}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_python_examples(unlike, swept):
    pages = ["\n".join(blocks("python", [page])) for page in PAGES]
    output = python(unlike, "-c", f"for page in {pages!r}: exec(page, {{'__name__': '__main__'}})")
    assert "['A', 'B']" in output and "Change(index=28" in output and "(96, 64)" in output


def test_commands(swept, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for words in commands():
        # The others have tests of their own. A panel's plugins would stay in this process.
        if (
            words[0] not in ("sweep", "watch", "serve", "check", "bench", "compare", "doctor")
            and "--panel" not in words
        ):
            with pytest.raises(SystemExit) as end:
                main([word.replace("worker-1", "new") for word in words])
            assert end.value.code in (0, 3 * (words[0] == "drift")), words


@pytest.mark.slow
def test_the_pipeline_example(unlike, swept):
    assert "The same answer" in python(unlike, ROOT / "examples/pipeline.py", "3", "256")
