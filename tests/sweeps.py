"""Real sweeps run beside other tests, which may disturb every cell. No other trouble is excused."""

import contextlib
import re
import subprocess
import sys

import psutil

_DISTURBED = "every cell was disturbed"
_TROUBLE_LINE = re.compile(r"^(?:not_probed|busy|wrong|failed|timeout|degraded|quarantined): .*", re.M)


def troubles(result):
    return [trouble for trouble in result.troubles if _DISTURBED not in trouble.reason]


def only_disturbed(output):
    """Whether that is the one reason why `passport sweep` did not exit with 0."""
    lines = _TROUBLE_LINE.findall(output)
    return bool(lines) and all(_DISTURBED in line for line in lines)


@contextlib.contextmanager
def rivals():
    """Processes that leave no core free. Linux may share out time by session, so each has its own."""
    script = "import signal; signal.alarm(120); print(flush=True)\nwhile True: pass"
    started = []
    try:
        for core in psutil.Process().cpu_affinity() if sys.platform == "linux" else range(psutil.cpu_count()):
            started.append(
                psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True)
            )
            if sys.platform == "linux":
                started[-1].cpu_affinity([core])
            started[-1].stdout.readline()
        yield
    finally:
        for process in started:
            process.kill()
            process.communicate()
