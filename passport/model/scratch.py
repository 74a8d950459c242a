"""Where caches go. Standard library only: this travels to nodes ahead of the package."""

import os
import tempfile
from pathlib import Path


def scratch_path() -> Path:
    """This user's folder for what can be made again. Not in the home, which may be read-only or shared."""
    path = Path(tempfile.gettempdir()) / f"passport-{os.getuid()}"
    path.mkdir(mode=0o700, exist_ok=True)
    # Code is loaded from here, so nobody else may have had a hand in it.
    if path.lstat().st_uid != os.getuid() or path.lstat().st_mode & 0o022:
        raise PermissionError(f"{path} is not this user's alone: remove it, or set TMPDIR")
    return path
