"""Results as the marked tables of a Markdown page."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

COLUMNS = ["Work", "Beside", "Ours", "Theirs", "Ratio"]


@dataclass
class Result:
    work: str
    beside: str
    target: float | None
    ours: float | None = None
    theirs: float | None = None
    met: bool = False
    # The peer's best settings, or why there is no figure.
    note: str = ""

    def cells(self) -> list[str]:
        ratio = f"{self.ours / self.theirs:.2f}" if self.ours and self.theirs else "unmeasured"
        return [self.work, self.beside, figure(self.ours), figure(self.theirs), ratio]

    def details(self) -> list[str]:
        target = "" if self.target is None else f"{self.target:g}"
        if target and self.ours and self.theirs:
            target += ", met" if self.met else ", **missed**"
        return [*self.cells(), target, self.note]


@dataclass
class Table:
    name: str
    # The device and the versions. Without a device, there is none.
    heading: str = ""
    results: list[Result] = field(default_factory=list)

    def report(self) -> str:
        """Every row, with its target and the peer's settings."""
        return self.text([*COLUMNS, "Target", "Notes"], [result.details() for result in self.results])

    def write(self, page: Path) -> None:
        """Replaces the page's table of this name with the rows that were measured, if there are any."""
        start, end = f"<!-- {self.name} table: scripts/compare writes it -->", f"<!-- end of the {self.name} table -->"
        if rows := [result.cells() for result in self.results if result.ours and result.theirs]:
            section = f"{start}\n\n{self.text(COLUMNS, rows)}\n{end}"
            page.write_text(re.sub(f"{start}.*{end}", lambda _: section, page.read_text(), flags=re.DOTALL))

    def text(self, columns: list[str], rows: list[list[str]]) -> str:
        lines = [line(columns), "|---" * len(columns) + "|", *map(line, rows)]
        return "\n".join([textwrap.fill(self.heading, 120), "", *lines, ""])


def line(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def figure(rate: float | None) -> str:
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
