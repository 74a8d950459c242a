"""The report: one HTML file that needs no network."""

import json
import re
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

_HERE = Path(__file__).parent
# They become one script. Each uses only those before it.
_SCRIPTS = (
    "units",
    "elements",
    "address",
    "fleet",
    "table",
    "charts",
    "status",
    "attention",
    "speeds",
    "sizes",
    "device",
    "links",
    "soaks",
    "benches",
    "live",
    "page",
)


def as_json(data: dict[str, Any]) -> str:
    # No `<` is left, so no name can close the element that holds it.
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def render(data: dict[str, Any]) -> bytes:
    parts = {
        "style": _text("page.css"),
        "data": as_json(data),
        "plotly": get_plotlyjs(),
        "script": "\n".join(_text(f"{name}.js") for name in _SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda name: parts[name[1]], _text("page.html")).encode()


def _text(name: str) -> str:
    return (_HERE / name).read_text("utf-8")
