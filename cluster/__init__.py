"""Everything that touches Ray."""

import os

# Under `uv run` Ray would upload the working directory. It reads this when it is imported.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
