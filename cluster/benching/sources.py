"""The user's own modules, which nodes may lack or may have in another version."""

import dis
import hashlib
import importlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from passport.model.errors import UsageError
from passport.model.files import write_file
from passport.model.scratch import scratch_path

_MOST_BYTES = 2**25


class Sources(NamedTuple):
    root: str  # the caller's folder that they are imported from
    files: dict[str, bytes]  # by path within it

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()[:16]

    def provide(self) -> None:
        """On a node. The caller's folder is used if it is there too, since it has the data files as well."""
        home = Path(self.root)
        if not self._lie_in(home) and not self._lie_in(home := scratch_path() / f"sources-{self.digest}"):
            for name, data in self.files.items():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                write_file(home / name, data)
        sys.path.insert(0, str(home))
        importlib.invalidate_caches()

    def _lie_in(self, home: Path) -> bool:
        with suppress(OSError):
            return all((home / name).read_bytes() == data for name, data in self.files.items())
        return False


def sources_of(functions: Iterable[Any]) -> list[Sources]:
    """The modules beside these functions and beside the program that are imported, or may be later."""
    functions = list(functions)
    names = {name.partition(".")[0] for name in list(sys.modules)} - {"passport", "__main__"}
    for function in functions:
        names.update(_imports(function.__code__) if hasattr(function, "__code__") else ())
    modules = {"__main__", *(getattr(function, "__module__", None) or "" for function in functions)}
    roots = sorted({root for name in modules if (root := _root_of(name)) and not _is_installed(root)})
    return [own for root in roots if (own := _gather(root, names)).files]


def _root_of(name: str) -> Path | None:
    if not (file := getattr(module := sys.modules.get(name), "__file__", None)):
        return Path.cwd() if name == "__main__" else None  # a notebook
    dotted = getattr(getattr(module, "__spec__", None), "name", name)
    path = Path(file).absolute()
    return path.parents[dotted.count(".") + (path.stem == "__init__")]


def _is_installed(root: Path) -> bool:
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return any(root.is_relative_to(folder) for folder in folders)


def _gather(root: Path, names: set[str]) -> Sources:
    files, size_bytes, pending, seen = {}, 0, list(names), names | {"passport"}
    while pending:
        for path in _files_of(pending.pop(), root):
            if (size_bytes := size_bytes + path.stat().st_size) > _MOST_BYTES:
                raise UsageError(
                    f"the modules in {root} exceed {_MOST_BYTES >> 20} MiB: install them instead"
                )
            files[path.relative_to(root).as_posix()] = data = path.read_bytes()
            with suppress(SyntaxError, ValueError):  # importing it will say so
                new = set(_imports(compile(data, path, "exec", dont_inherit=True))) - seen
                pending += new
                seen |= new
    return Sources(str(root), files)


def _files_of(name: str, root: Path) -> list[Path]:
    """Of a module or a whole package, unless the caller has imported another of that name."""
    if not name or not (spec := PathFinder.find_spec(name, [str(root)])):
        return []
    loaded = getattr(sys.modules.get(name), "__spec__", spec)
    if loaded is None or loaded.origin != spec.origin:
        return []
    if spec.submodule_search_locations is None:
        return [Path(spec.origin or "")]
    return [path for path in (root / name).rglob("*.py") if path.is_file()]


def _imports(code: CodeType) -> Iterator[str]:
    yield from (
        op.argval.partition(".")[0] for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME"
    )
    for inner in code.co_consts:
        yield from _imports(inner) if isinstance(inner, CodeType) else ()
