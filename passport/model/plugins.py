"""Python files that a panel names. Their text travels with the panel, so that nodes need no copy."""

import linecache
import sys
from functools import cache
from types import ModuleType

from passport.model.errors import UsageError, one_line


@cache
def run_plugin(name: str, source: str) -> None:
    module = sys.modules[f"plugin_{name}"] = ModuleType(f"plugin_{name}")
    file = f"<plugin {name} {hash(source):x}>"
    # A kernel's revision is a hash of its source, which `inspect` looks up here.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise UsageError(f"plugin {name}: {one_line(error)}") from error
