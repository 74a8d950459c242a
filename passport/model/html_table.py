"""A small table in HTML, for `_repr_html_`. A notebook gives it its style."""

from collections.abc import Sequence
from html import escape

MOST_ROWS = 50
_MOST_CHARACTERS = 200  # in a cell


def html_table(
    headers: Sequence[str], rows: Sequence[Sequence[object]], caption: str = "", most_rows: int = MOST_ROWS
) -> str:
    """All text is escaped, and None is an empty cell. A last line counts the rows beyond `most_rows`."""
    # These classes keep Jupyter from reading the text between two dollar signs as a formula.
    lines = ['<table class="tex2jax_ignore mathjax_ignore">']
    if caption:
        lines.append(f'<caption style="caption-side: top; text-align: left">{_text(caption)}</caption>')
    lines += [f"<thead>{_row('th', headers)}</thead>", "<tbody>"]
    lines += [_row("td", row) for row in rows[:most_rows]]
    if len(rows) > most_rows:
        lines.append(f'<tr><td colspan="{len(headers)}">and {len(rows) - most_rows:,} more</td></tr>')
    return "\n".join([*lines, "</tbody></table>"])


def _row(tag: str, cells: Sequence[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _text(value: object) -> str:
    if type(value) is int or isinstance(value, float):
        return f"{value:,.0f}" if type(value) is int or abs(value) >= 100 else f"{value:.3g}"
    text = "" if value is None else str(value)
    return escape(text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…")
