"""Discovering this machine's name, CPU and memory, as far as this process may use them."""

import hashlib
import math
import os
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from passport.model.records import Device, Health

ROOT = Path("/")
ISA = re.compile(r"s?sse[\d_]*|avx.*|fma|f16c|bmi\d|amx.*|neon|asimd.*|sve.*|sme2?|fphp|bf16|i8mm")
_ARCH = {"amd64": "x86_64", "arm64": "aarch64"}
_UNLIMITED = 2**60


class QuotaUse(NamedTuple):
    """A cgroup's CPU quota, and its counters."""

    cores: float
    used_s: float  # by all of its processes
    throttles: int  # periods in which the quota ran out


def node_name() -> str:
    return os.environ.get("PASSPORT_NODE_NAME", "").strip() or socket.gethostname()


def cpu_id(node: str, model: str) -> str:
    return f"{node}/cpu-{hashlib.sha256(model.encode()).hexdigest()[:6]}"


def describe_cpu(node: str, ray_cpus: float | None = None, root: Path = ROOT) -> Device:
    """`root` is where /proc and /sys are."""
    facts = _darwin() if sys.platform == "darwin" and root == ROOT else _linux(root)
    cores = usable_cores(root)
    machine = platform.machine().lower()
    return Device.model_validate(
        {
            "device_id": cpu_id(node, str(facts["device_model"])),
            "device_kind": "cpu",
            "arch": _ARCH.get(machine, machine),
            "cores": min(cores, max(int(ray_cpus), 1)) if ray_cpus else cores,
            "logical_cores": os.cpu_count(),
            "cpu_quota": cpu_quota(root),
            "memory_bytes": min([psutil.virtual_memory().total, *(limit for limit, _ in _memory(root))]),
        }
        | facts
    )


def usable_cores(root: Path = ROOT) -> int:
    """A quota is rounded down: more threads than it covers would only be throttled."""
    allowed = len(affinity())
    return max(1, min(allowed, math.floor(cpu_quota(root) or allowed)))


def soak_threads(cores: int, gpus: int) -> int:
    """How many threads a CPU's soak may use. Each GPU that is soaked meanwhile needs a core to feed it."""
    return max(cores - gpus, 1)


def cpu_quota(root: Path = ROOT) -> float | None:
    """The tightest limit on the way up the cgroup tree, in cores."""
    return min((use.cores for use in quota_use(root).values()), default=None)


def quota_use(root: Path = ROOT) -> dict[Path, QuotaUse]:
    """By folder, for each cgroup on the way up that has a quota."""
    found, mounts = {}, root / "sys/fs/cgroup"
    for folder in _cgroups(root, "cpu"):
        pair = _read(folder / "cpu.max").split()
        quota, period = pair or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if not (quota.isdigit() and period.isdigit()):
            continue
        counters = dict(re.findall(r"^(\w+) (\d+)$", _read(folder / "cpu.stat"), re.MULTILINE))
        if pair:
            used_s = int(counters.get("usage_usec", 0)) / 1e6
        else:  # version 1 counts time in a controller of its own, which may be mounted apart
            apart = mounts.joinpath("cpuacct", *folder.relative_to(mounts).parts[1:])
            used_s = int(_read(folder / "cpuacct.usage") or _read(apart / "cpuacct.usage") or 0) / 1e9
        found[folder] = QuotaUse(int(quota) / int(period), used_s, int(counters.get("nr_throttled", 0)))
    return found


def free_memory_bytes(root: Path = ROOT) -> int:
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory(root))]))


def cpu_health(root: Path = ROOT) -> Health:
    """The CPU's sensor values, where Linux reports them. In a virtual machine it seldom does."""
    scaling = root / f"sys/devices/system/cpu/cpu{min(affinity())}/cpufreq"
    now, most = (_read(scaling / name) for name in ("scaling_cur_freq", "scaling_max_freq"))
    chips = (
        chip for chip in root.glob("sys/class/hwmon/*") if _read(chip / "name") in ("coretemp", "k10temp")
    )
    degrees = [int(text) / 1000 for chip in chips if (text := _read(chip / "temp1_input")).isdigit()]
    return Health(
        clock_mhz=int(now) // 1000 if now.isdigit() else None,
        max_clock_mhz=int(most) // 1000 if most.isdigit() else None,
        temperature_c=max(degrees, default=None),
    )


def affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def core_kinds(root: Path = ROOT) -> dict[int, object]:
    """For each usable core, a value that is equal for cores that were built alike."""
    atoms, system = _cpu_list(_read(root / "sys/devices/cpu_atom/cpus")), root / "sys/devices/system/cpu"
    return {core: (core in atoms, _read(system / f"cpu{core}/cpu_capacity")) for core in affinity()}


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace").strip()
    except OSError:
        return ""


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2. A container sees only the topmost."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def _memory(root: Path) -> Iterator[tuple[int, int]]:
    """Each cgroup's limit, and what it holds that cannot be evicted."""
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < _UNLIMITED:
            held = re.findall(r"^(?:anon|shmem|total_rss) (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
            yield int(limit), sum(map(int, held))


def _cpu_list(text: str) -> set[int]:
    spans = [[int(end) for end in span.split("-")] for span in text.split(",") if span]
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def _linux(root: Path) -> dict[str, object]:
    info: dict[str, list[str]] = {}
    for line in _read(root / "proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        info.setdefault(key.strip().lower(), []).append(" ".join(value.split()))
    if "model name" in info:
        model = info["model name"][0]
        # Hypervisors hide the model's number, so different generations would look like one model.
        if not re.search(r"\d{3}", model) and "cpu family" in info:
            model += f" (family {info['cpu family'][0]} model {info['model'][0]})"
    else:  # Arm gives only numbers, one pair for each kind of core
        parts = sorted(set(zip(info.get("cpu implementer", []), info.get("cpu part", []), strict=False)))
        model = " + ".join(f"Arm {maker}:{part}" for maker, part in parts) or platform.machine()
    flags = (info.get("flags") or info.get("features") or [""])[0].split()
    system, allowed = root / "sys/devices/system", affinity()
    caches = sorted(
        (_read(index / "level"), int(_read(index / "size").rstrip("K") or 0) * 1024)
        for index in system.glob(f"cpu/cpu{min(allowed)}/cache/index*")
        if _read(index / "type") != "Instruction"
    )
    capacities = [int(_read(system / f"cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in allowed]
    atoms = _cpu_list(_read(root / "sys/devices/cpu_atom/cpus")) & allowed
    numa = [node for node in system.glob("node/node[0-9]*") if _cpu_list(_read(node / "cpulist")) & allowed]
    return {
        "device_model": model,
        "isa": sorted(filter(ISA.fullmatch, flags)),
        "cache_bytes": [size for _, size in caches],
        "efficiency_cores": len(atoms) or sum(capacity < 0.75 * max(capacities) for capacity in capacities),
        "numa_nodes": len(numa) or None,
    }


def _darwin() -> dict[str, object]:
    listing = subprocess.run(
        ["/usr/sbin/sysctl", "hw", "machdep.cpu"], capture_output=True, text=True, check=False
    )
    return parse_sysctl(listing.stdout)


def parse_sysctl(listing: str) -> dict[str, object]:
    values = dict(line.split(": ", 1) for line in listing.splitlines() if ": " in line)
    features = {
        key.rpartition(".")[2].lower() for key, on in values.items() if "optional" in key and on == "1"
    }
    names = {{"neon": "asimd", "avx2_0": "avx2", "avx1_0": "avx"}.get(name, name) for name in features}
    caches = (int(values.get(f"hw.{level}cachesize", 0)) for level in ("l1d", "l2", "l3"))
    return {
        "device_model": values.get("machdep.cpu.brand_string", platform.machine()),
        "isa": sorted(filter(ISA.fullmatch, names)),
        "cache_bytes": [size for size in caches if size],
        "efficiency_cores": int(values.get("hw.perflevel1.logicalcpu", 0)),
    }
