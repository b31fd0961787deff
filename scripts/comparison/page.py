"""Results as the marked tables of a Markdown page."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path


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

    def line(self) -> str:
        ratio = f"{self.ours / self.theirs:.2f}" if self.ours and self.theirs else "unmeasured"
        target = "" if self.target is None else f"{self.target:g}"
        if target and self.ours and self.theirs:
            target += ", met" if self.met else ", **missed**"
        cells = [self.work, self.beside, figure(self.ours), figure(self.theirs), ratio, target, self.note]
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


@dataclass
class Table:
    name: str
    # The device and the versions. Without a device, there is none.
    heading: str = ""
    results: list[Result] = field(default_factory=list)

    def text(self) -> str:
        columns = ["| Work | Beside | Ours | Theirs | Ratio | Target | Notes |", "|---" * 7 + "|"]
        heading = [textwrap.fill(self.heading, 120), ""] if self.heading else []
        return "\n".join([*heading, *columns, *(result.line() for result in self.results)])

    def write(self, page: Path) -> None:
        """A table with no device never replaces one that was measured."""
        start, end = f"<!-- {self.name} table: scripts/compare writes it -->", f"<!-- end of the {self.name} table -->"
        text = page.read_text() if page.exists() else ""
        found = re.search(f"{start}\n(.*){end}", text, re.DOTALL)
        section = f"{start}\n\n{self.text()}\n\n{end}"
        if not found:
            page.write_text(f"{text}\n{section}\n")
        elif self.heading or not found[1].strip() or found[1].lstrip().startswith("|"):
            page.write_text(text.replace(found[0], section))


def figure(rate: float | None) -> str:
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
