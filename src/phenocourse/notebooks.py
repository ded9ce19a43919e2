"""How objects show in a notebook. Users' text stays text."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape


def fact_sheet(title: str, facts: Mapping[str, str]) -> str:
    return html_table(title, (), [fact for fact in facts.items() if fact[1]])


def html_table(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        inside = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inside)}</tr>" if cells else ""

    rows = row("th", header) + "".join(row("td", line) for line in lines)
    # The classes keep a notebook from reading $ as the start of a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
        f"<table>{rows}</table></div>"
    )
