"""The user's own modules, which nodes may lack or may have in another version."""

import dis
import hashlib
import importlib
import os
import shutil
import site
import sys
import sysconfig
import time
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
_KEPT_S = 86400  # for a copy on a node
_NEVER_SENT = {"passport", "__main__"}  # they travel in other ways


class Sources(NamedTuple):
    root: str  # the caller's folder that they are imported from
    files: dict[str, bytes]  # by path within it

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()[:16]

    def provide(self) -> None:
        """On a node. The caller's folder is used if it is there too, since it has the data files as well."""
        home = Path(self.root)
        if not self._lie_in(home):
            _remove_old_copies()
            if not self._lie_in(home := scratch_path() / f"sources-{self.digest}"):
                for name, data in self.files.items():
                    (home / name).parent.mkdir(parents=True, exist_ok=True)
                    write_file(home / name, data)
            home.touch()
        sys.path.insert(0, str(home))
        importlib.invalidate_caches()

    def _lie_in(self, home: Path) -> bool:
        with suppress(OSError):
            return all((home / name).read_bytes() == data for name, data in self.files.items())
        return False


def _remove_old_copies() -> None:
    for folder in scratch_path().glob("sources-*"):
        with suppress(OSError):  # another process was quicker
            if time.time() - folder.stat().st_mtime > _KEPT_S:
                shutil.rmtree(folder)


def sources_of(functions: Iterable[Any]) -> list[Sources]:
    """The modules that are imported, or may be later, and are not installed. In the order of `sys.path`."""
    functions = list(functions)
    names = {name.partition(".")[0] for name in list(sys.modules)}
    for function in functions:
        names.update(_imports(function.__code__) if hasattr(function, "__code__") else ())
    folders = [*map(Path, sys.path), *filter(None, map(_root_of, functions))]
    roots = dict.fromkeys(folder.resolve() for folder in folders)
    return _gather([root for root in roots if root.is_dir() and not _holds_installed(root)], names)


def _root_of(function: Any) -> Path | None:
    """An editable install's folder need not be in `sys.path`."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    if not (file := getattr(module, "__file__", None)):
        return None
    dotted, path = getattr(getattr(module, "__spec__", None), "name", ""), Path(file).absolute()
    return path.parents[dotted.count(".") + (path.stem == "__init__")]


def _holds_installed(root: Path) -> bool:
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return any(root.is_relative_to(Path(folder).resolve()) for folder in folders) or any(
        root.glob("*.dist-info")
    )


def _gather(roots: list[Path], names: set[str]) -> list[Sources]:
    found = [Sources(str(root), {}) for root in roots]
    size_bytes, pending, seen = 0, list(names - _NEVER_SENT), names | _NEVER_SENT
    while pending:
        name = pending.pop()
        for root, sources in zip(roots, found, strict=True):
            for path in _files_of(name, root):
                if (size_bytes := size_bytes + path.stat().st_size) > _MOST_BYTES:
                    raise UsageError(
                        f"the modules in {root} exceed {_MOST_BYTES >> 20} MiB: install them instead"
                    )
                sources.files[path.relative_to(root).as_posix()] = data = path.read_bytes()
                with suppress(SyntaxError, ValueError):  # importing it will say so
                    new = set(_imports(compile(data, path, "exec", dont_inherit=True))) - seen
                    pending += new
                    seen |= new
    return [sources for sources in found if sources.files]


def _files_of(name: str, root: Path) -> list[Path]:
    """Of a module or a whole package, unless the caller has imported another of that name."""
    if not name or not (spec := PathFinder.find_spec(name, [str(root)])):
        return []
    loaded = getattr(sys.modules.get(name), "__spec__", spec)
    if loaded is None or os.path.realpath(loaded.origin or "") != os.path.realpath(spec.origin or ""):
        return []
    if spec.submodule_search_locations is None:
        return [Path(spec.origin or "")]
    return [path for kind in ("*.py", "*.so") for path in (root / name).rglob(kind) if path.is_file()]


def _imports(code: CodeType) -> Iterator[str]:
    yield from (
        op.argval.partition(".")[0] for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME"
    )
    for inner in code.co_consts:
        yield from _imports(inner) if isinstance(inner, CodeType) else ()
