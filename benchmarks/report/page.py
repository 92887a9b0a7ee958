"""Rewrites what a page has between `<!-- key -->` and `<!-- end -->`."""

import re
from pathlib import Path

from benchmarks.machine import ROOT
from benchmarks.report import summary, tables
from benchmarks.report.table import Results

MANUAL, README = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
_SLOT = re.compile(r"<!-- (?!end )([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def texts(results: Results) -> dict[str, str]:
    made = [*tables.tables(results), summary.headline(results)]
    return {table.key: table.markdown() for table in made} | {"machine": tables.provenance(results)}


def fill(page: str, by_key: dict[str, str]) -> str:
    """Slots with other keys stay as they are."""

    def filled(slot: re.Match[str]) -> str:
        key = slot[1]
        return f"<!-- {key} -->\n{by_key[key]}\n\n<!-- end -->" if key in by_key else slot[0]

    return _SLOT.sub(filled, page)


def rewrite(path: Path, by_key: dict[str, str]) -> None:
    path.write_text(fill(path.read_text(), by_key))
    print(f"Rewrote {path}")
