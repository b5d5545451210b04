"""What a suite returns, and its text, Markdown and JSON forms."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from dilconv._runtime.table import format_table

Row = dict[str, Any]


@dataclass
class Target:
    name: str
    value: float
    limit: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.limit if self.at_most else self.value >= self.limit


@dataclass
class Result:
    """Rows map a column's name to a string, a number, or None where nothing was measured."""

    title: str
    rows: list[Row] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def column(self, name: str, **where: object) -> list[float]:
        """The measured values of one column, in the rows that match `where`."""
        return [
            row[name]
            for row in self.rows
            if row.get(name) is not None and all(row.get(k) == v for k, v in where.items())
        ]

    def target(
        self,
        name: str,
        summarise: Callable[[list[float]], float],
        values: Iterable[float],
        limit: float,
        *,
        at_most: bool = False,
    ) -> None:
        """Holds `summarise(values)` to a limit. Filters may leave no values, and so no target."""
        if measured := list(values):
            self.targets.append(Target(name, summarise(measured), limit, at_most))

    def render(self, markdown: bool = False) -> str:
        """Markdown is for the manual, so it gives the summary figures without our targets."""
        summary: list[Row] = [{"summary": t.name, "measured": t.value} for t in self.targets]
        for row, target in zip(summary, () if markdown else self.targets, strict=False):
            row["target"] = f"{'<=' if target.at_most else '>='} {target.limit:g}"
            row["verdict"] = "met" if target.met else "MISSED"
        used = {name for row in self.rows for name, value in row.items() if value is not None}
        shown = [{name: row[name] for name in row if name in used} for row in self.rows]
        tables = [format_table(rows, markdown) for rows in (shown, summary) if rows]
        return "\n\n".join([f"### {self.title}", *tables, *self.notes])
