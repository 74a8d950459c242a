"""A function and its arguments, as they are typed on a command line."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from passport.model.errors import UsageError, one_line, unknown


def load_function(target: str) -> tuple[Any, ModuleType]:
    """`target` is FILE:FUNCTION or MODULE:FUNCTION."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"{target!r} names no function: give FILE:FUNCTION, such as work.py:main")
    path = Path(source).expanduser()
    is_file = path.is_file() or path.suffix == ".py" or len(path.parts) > 1
    if is_file and not path.is_file():
        raise UsageError(f"{source}: no such file")
    try:
        module = _import_file(path.absolute()) if is_file else _import(source, Path.cwd())
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if f.name == "<module>"]
        where = f" at line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
        raise UsageError(f"importing {source} failed{where}: {one_line(error)}") from error
    try:
        return reduce(getattr, name.split("."), module), module
    except AttributeError:
        own = (key for key, value in vars(module).items() if callable(value) and not key.startswith("_"))
        raise UsageError(f"{source}: {unknown('function', name, own)}") from None


def _import(name: str, root: Path) -> ModuleType:
    sys.path.insert(0, str(root))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    names, root = [path.stem], path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        names, root = [root.name, *names], root.parent
    sys.path.insert(0, str(path.parent))
    is_taken = names[0] in {*sys.modules, *sys.stdlib_module_names}
    if path.suffix == ".py" and "." not in "".join(names) and not is_taken:
        return _import(".".join(names), root)
    # It cannot be imported by its name, so its functions travel whole, like those of a main program.
    module = ModuleType(f"{path.stem.replace('.', '_')}_file")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def evaluate(words: Sequence[str], module: ModuleType) -> tuple[list[Any], dict[str, Any]]:
    """Each word is a Python expression, or NAME=EXPRESSION. It sees the module's names, and `np`."""
    names = {"np": importlib.import_module("numpy")} | vars(module)
    args, kwargs = [], {}
    for word in words:
        name, equals, rest = word.partition("=")
        is_named = bool(equals) and name.strip().isidentifier() and not rest.startswith("=")
        try:
            value = eval((rest if is_named else word).strip(), names)
        except Exception as error:
            hint = ". Arguments are Python expressions, so text needs quotes of its own: \"'text'\""
            hint *= isinstance(error, NameError | SyntaxError)
            raise UsageError(f"the argument {word!r}: {one_line(error)}{hint}") from error
        if is_named:
            kwargs[name.strip()] = value
        else:
            args.append(value)
    return args, kwargs
