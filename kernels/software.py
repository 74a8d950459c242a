"""Whether this machine's software can run the probes."""

import platform
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import NamedTuple

from passport.kernels import gpus, host
from passport.kernels.driver import DriverHangError

_NEEDED = ("numpy", "scipy", "numba", "threadpoolctl")
_LISTED = (*_NEEDED, "ray", "pydantic", "pyarrow", "duckdb")


class Setup(NamedTuple):
    node: str
    versions: dict[str, str]
    problems: list[tuple[str, str]]  # and how to fix each


def inspect() -> Setup:
    installed = {d.name.lower().replace("_", "-"): d.version for d in distributions() if d.name}
    versions = {"python": platform.python_version()} | {
        name: installed[name] for name in _LISTED if name in installed
    }
    problems = [
        (f"{name} is not installed", f"pip install {name}") for name in _NEEDED if not find_spec(name)
    ]
    found, faults, _ = gpus.discover()
    if found:
        builds = sorted(name for name in installed if name == "cupy" or name.startswith("cupy-cuda"))
        versions |= {name: installed[name] for name in builds} | {"driver": found[0].driver_version or ""}
        try:
            problems += cupy_problems(builds, gpus.cuda_version())
        except DriverHangError as error:
            faults.append(str(error))
    problems += [(fault, "reload the NVIDIA driver, or reboot; `nvidia-smi` must work") for fault in faults]
    return Setup(host.node_name(), versions, problems)


def cupy_problems(builds: list[str], driver_cuda: int | None) -> list[tuple[str, str]]:
    """`driver_cuda` is the newest major version of CUDA that the driver runs."""
    if driver_cuda and driver_cuda < 12:
        return [(f"the driver runs only CUDA {driver_cuda}", "upgrade it to 525 or newer")]
    install = f"pip install 'hardware-passport[cuda{min(driver_cuda or 13, 13)}]'"
    if not builds:
        return [("it has a GPU, but no CuPy", install)]
    if len(builds) > 1:
        return [(f"{' and '.join(builds)} conflict", f"pip uninstall {' '.join(builds)}; {install}")]
    major = builds[0].removeprefix("cupy-cuda")[:2]
    if driver_cuda and major.isdigit() and int(major) > driver_cuda:
        return [
            (
                f"{builds[0]} needs CUDA {major}, but the driver runs {driver_cuda}",
                f"pip uninstall {builds[0]}; {install}",
            )
        ]
    return []
