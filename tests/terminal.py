"""Commands run in the test's own process, which saves the start of one for each."""

import pytest

from passport.cli.main import main


@pytest.fixture
def run(capsys):
    """Checks the exit code, and gives stdout and stderr."""

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        out, err = capsys.readouterr()
        assert ended.value.code == code, out + err
        return out, err

    return run


def squeezed(text):
    """Its lines, with one space between words."""
    return [" ".join(line.split()) for line in text.splitlines()]
