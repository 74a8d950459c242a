"""Whether the system could start a program, as far as that shows without running it."""

import codecs
import os
import re
import shutil
import sys

_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SHEBANG = re.compile(r"#![ \t]*([^ \t]+)[ \t]*(.*?)[ \t]*")


def why_unrunnable(program: str) -> str | None:
    """Why the program cannot start, worded to follow its name in a sentence. None if it can."""
    if not (path := shutil.which(program)) or not os.path.isfile(path):
        return _why_not(program)
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
    except OSError:  # a binary runs without being readable
        return None
    if start.startswith(_BOMS):
        return "begins with a byte order mark (BOM): save it as UTF-8 without one"
    if not start.startswith(b"#!"):
        return None if b"\0" in start else "has no #! line at its top, such as #!/bin/sh"
    line = os.fsdecode(start.partition(b"\n")[0])
    if "\r" in line:
        return "has Windows line ends (CRLF): save it with LF"
    if not (shebang := _SHEBANG.fullmatch(line)):
        return "names no interpreter in its #! line"
    for needed in _interpreters(*shebang.groups()):
        if not shutil.which(needed):
            return f"has a #! line that names {needed!r}, which {_why_not(needed)}"
    return None


def _why_not(program: str) -> str:
    return "cannot be executed" if os.path.exists(program) else "was not found"


def _interpreters(first: str, rest: str) -> list[str]:
    found = [first if "/" in first else f"./{first}"]  # the system does not search PATH for it
    if os.path.basename(first) == "env":
        if rest.startswith("-S") or sys.platform != "linux":  # otherwise `env` gets all the rest as one word
            rest = "".join(rest.removeprefix("-S").split()[:1])
        if re.fullmatch(r"[\w./][\w./+-]*( .*)?", rest):  # it begins with no option, variable or quoting
            found.append(rest)
    return found
