"""Finds and replaces the generated tables of the docs.

Each follows a comment that names its source: `<!-- benchmarks/crf_cpu.py: Dense CRF -->` is the
table that this script prints under the heading "Dense CRF".
"""

import re
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_TABLE = r"((?:\|.*\n)+)"
_MARKED = re.compile(rf"^<!-- (\S+\.py): (.+) -->\n{_TABLE}", re.M)
_PRINTED = re.compile(rf"^### (.+)\n\n{_TABLE}", re.M)

Row = dict[str, str]


def pages(root: Path = ROOT) -> list[Path]:
    return [root / "README.md", *sorted((root / "docs").rglob("*.md"))]


def code(text: str) -> str:
    """A page's Python, as one program."""
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def marked(root: Path = ROOT) -> dict[tuple[str, str], str]:
    """Each table by its script and its title."""
    found = (_MARKED.findall(page.read_text("utf-8")) for page in pages(root))
    return {(script, title): table for matches in found for script, title, table in matches}


def printed(output: str) -> dict[str, str]:
    return dict(_PRINTED.findall(output))


def replace(script: str, tables: Mapping[str, str], root: Path = ROOT) -> None:
    """Changes nothing unless `tables` has every title that the docs take from `script`."""
    missing = [title for source, title in marked(root) if source == script and title not in tables]
    if missing:
        raise LookupError(f"{script} printed no table called {' or '.join(map(repr, missing))}")

    def fresh(match: re.Match[str]) -> str:
        return (
            f"<!-- {script}: {match[2]} -->\n{tables[match[2]]}" if match[1] == script else match[0]
        )

    for page in pages(root):
        page.write_text(_MARKED.sub(fresh, page.read_text("utf-8")), "utf-8")


def rows(table: str) -> list[Row]:
    """Cells by column name; the first column is called "name"."""
    header, _, *body = (
        [cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    return [dict(zip(["name", *header[1:]], cells, strict=True)) for cells in body]
