"""Real servers on loopback, for the length of a test."""

import contextlib
import shutil
import subprocess
import urllib.request

import pytest


def need(program):
    return shutil.which(program) or pytest.skip(f"needs {program} on the PATH")


@contextlib.contextmanager
def running(*command, log, **options):
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def get(url, **options):
    """The status and the body; None while nothing listens."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            urllib.request.Request(url, **options), timeout=30
        ) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None
