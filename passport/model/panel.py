"""Panels: the cells that a sweep measures, and the time it may take."""

import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from passport.model.classes import (
    BUILT_IN_CLASSES,
    CLASSES,
    Problem,
    class_key,
    find_class,
    find_dtype,
    make_problem,
)
from passport.model.errors import UsageError, unknown
from passport.model.files import explaining, read_text, read_toml
from passport.model.kernel import Family
from passport.model.plugins import run_plugin
from passport.model.records import DeviceKind, OwnClass, Positive, Record
from passport.model.settings import setting
from passport.model.units import parse_size

_PANELS = Path(__file__).with_name("panels")
BUILT_IN = {name: _PANELS / f"{name}.toml" for name in ("quick", "standard", "full")}
CHECK = _PANELS / "check.toml"
MAX_AGE_S = 7 * 86400  # of a passport that still stands
MAX_SOAK_S = 86400
MAX_PROBLEMS = 5000
MAX_ELEMENTS = 2**30

Size = Annotated[int, BeforeValidator(parse_size), Field(le=MAX_ELEMENTS)]


class Table(Record):
    """A table of a panel file."""

    @model_validator(mode="before")
    @classmethod
    def _name_stray_keys(cls, data: Any) -> Any:
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key not in valid:
                raise unknown("key", key, valid)
        return data


class Probe(Table):
    kernel_class: Annotated[str, AfterValidator(class_key)] = Field(alias="class")
    op: str | None = None
    dtypes: tuple[Annotated[str, AfterValidator(find_dtype)], ...] = Field(("float32",), min_length=1)
    sizes: tuple[Size, ...] = ()
    shapes: tuple[tuple[Size, Size, Size], ...] = ()
    devices: tuple[DeviceKind, ...] = Field(("cpu", "gpu"), min_length=1)
    families: tuple[Family, ...] = Field(("library", "portable", "tuned"), min_length=1)

    def with_class_named(self) -> Self:
        """`class = "gemv"` stands for that op of its class."""
        if self.kernel_class in CLASSES:
            return self
        name = find_class(self.kernel_class).name
        return self.model_copy(update={"kernel_class": name, "op": self.op or self.kernel_class})

    def problems(self) -> list[Problem]:
        entry = find_class(self.kernel_class)
        op = self.op or entry.ops[0]
        if op not in entry.ops:
            raise unknown(f"{entry.name} op", op, entry.ops)
        if self.shapes and op != "gemm":
            raise UsageError(f"only gemm takes shapes; give {op} sizes")
        sizes: tuple[Any, ...] = (*self.sizes, *self.shapes) or (entry.reference_size,)
        return [make_problem(entry.name, op, dtype, size) for dtype in self.dtypes for size in sizes]


class Panel(Table):
    name: str
    budget_s: Positive = 10  # sampling time per device; each cell gets three samples regardless
    deadline_s: Positive = 300  # for the whole sweep
    reserve_s: Positive = 5  # how long a device may be taken before it counts as busy
    siblings: bool = True  # False: only the preferred kernel for each problem
    threaded: bool = True  # False: only cells of one thread
    memory_test: bool = False  # of each GPU that nobody else uses
    core_test: bool = False
    links: bool = False  # measure the network between the nodes
    soak_s: float = Field(0, ge=0, le=MAX_SOAK_S)  # of load on all devices at once, after the cells
    plugins: dict[str, str] = {}  # name -> source. A file lists paths, relative to itself
    probes: tuple[Probe, ...] = Field(alias="probe", min_length=1)

    def run_plugins(self) -> None:
        for name, source in self.plugins.items():
            run_plugin(name, source)

    @field_validator("probes")
    @classmethod
    def _name_classes(cls, probes: tuple[Probe, ...], info: ValidationInfo) -> tuple[Probe, ...]:
        for name, source in info.data.get("plugins", {}).items():  # they may add classes
            run_plugin(name, source)
        return tuple(probe.with_class_named() for probe in probes)

    @model_validator(mode="after")
    def _check_problems(self) -> Self:
        count = sum(len(p.dtypes) * (len(p.sizes) + len(p.shapes) or 1) for p in self.probes)
        if count > MAX_PROBLEMS:
            raise UsageError(f"{count} problems; the limit is {MAX_PROBLEMS}")
        for probe in self.probes:
            for problem in probe.problems():
                if problem.m and math.prod(sorted(d or 1 for d in problem[4:])[1:]) > MAX_ELEMENTS:
                    raise UsageError(f"{problem} has a matrix of more than 2^30 elements")
        return self

    def own_classes(self) -> tuple[OwnClass, ...]:
        entries = (CLASSES[name] for name in sorted({p.kernel_class for p in self.probes} - BUILT_IN_CLASSES))
        return tuple(
            OwnClass(kernel_class=c.name, op=c.ops[0], reference_size=c.reference_size, exponent=c.exponent)
            for c in entries
        )

    def only(self, classes: Iterable[str]) -> Self:
        wanted = {find_class(name).name for name in classes}
        if absent := wanted - {probe.kernel_class for probe in self.probes}:
            raise UsageError(f"panel {self.name!r} does not measure {', '.join(sorted(absent))}")
        probes = tuple(probe for probe in self.probes if probe.kernel_class in wanted)
        return self.model_copy(
            update={"probes": probes, "memory_test": False, "core_test": False, "links": False}
        )


def load_panel(source: str | os.PathLike[str] | Panel) -> Panel:
    """A built-in panel by name, or a TOML file."""
    if isinstance(source, Panel):
        return source
    path = BUILT_IN.get(str(source).strip().lower()) or Path(source).expanduser()
    if not path.is_file():
        raise UsageError(f"{unknown('panel', str(source), BUILT_IN)}, or the path of a TOML file")
    data = read_toml(path)
    files = data.get("plugins", [])
    if not isinstance(files, list):
        raise UsageError(f'{path}: plugins must be a list of Python files, like ["my_kernels.py"]')
    plugins = {Path(str(file)).stem: read_text(path.parent / str(file)) for file in files}
    with explaining(path):
        return Panel.model_validate({"name": path.stem} | data | {"plugins": plugins})


def choose_panel(
    panel: str | os.PathLike[str] | Panel | None,
    classes: list[str],
    deadline_s: float | None,
    soak_s: float = 0,
) -> Panel:
    chosen = load_panel(setting("panel", panel) or "standard")
    if deadline_s is not None and not deadline_s > 0:
        raise UsageError(f"the deadline must be above 0 s, not {deadline_s}")
    chosen = chosen.only(classes) if classes else chosen
    return with_soak(chosen.model_copy(update={"deadline_s": deadline_s or chosen.deadline_s}), soak_s)


def with_soak(panel: Panel, soak_s: float) -> Panel:
    if not isinstance(soak_s, numbers.Real) or not (soak_s == 0 or 1 <= float(soak_s) <= MAX_SOAK_S):
        raise UsageError(f"a soak takes from 1 to {MAX_SOAK_S} seconds, which is a day, not {soak_s!r}")
    return panel.model_copy(update={"soak_s": soak_s or panel.soak_s})
