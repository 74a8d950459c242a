"""The report: one HTML file that needs no network."""

import json
import re
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

_HERE = Path(__file__).parent


def render(data: dict[str, Any]) -> bytes:
    parts = {
        "style": (_HERE / "page.css").read_text("utf-8"),
        # No `<` is left, so no name can close the element that holds it.
        "data": json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "plotly": get_plotlyjs(),
        "script": (_HERE / "page.js").read_text("utf-8"),
    }
    return re.sub(
        r"\{\{(\w+)\}\}", lambda name: parts[name[1]], (_HERE / "page.html").read_text("utf-8")
    ).encode()
