"""From the start of Python to a first result, on a machine with no passports, against plain Ray.

python -m benchmarks.first_program [gpu]
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks import harness

BODY = """
def first():
    import {arrays}
    return int({arrays}.arange(10).sum())
"""
PROGRAMS = {
    "plain Ray": """
import ray
ray.init(include_dashboard=False)
print(ray.get(ray.remote(first).options(num_gpus={gpus}).remote()), flush=True)
""",
    "Passport": """
import passport
with passport.Fleet() as fleet:
    print(fleet.submit(passport.task(devices="{device}")(first)).result(), flush=True)
""",
}


def first_result_s(program, home):
    environment = os.environ | {"PASSPORT_STORE": tempfile.mkdtemp(dir=home)}
    began, options = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **options) as process:
        assert b"45\n" in process.stdout
        return time.perf_counter() - began


def main():
    home, on_gpu = harness.start(), "gpu" in sys.argv[1:]
    names = {"arrays": "cupy", "device": "gpu"} if on_gpu else {"arrays": "numpy", "device": "cpu"}
    programs = {name: (BODY + text).format(gpus=int(on_gpu), **names) for name, text in PROGRAMS.items()}
    times = harness.side_by_side({name: lambda p=p: first_result_s(p, home) for name, p in programs.items()})
    harness.at_most("seconds later than plain Ray", times["Passport"] - times["plain Ray"], 2)


if __name__ == "__main__":
    main()
