"""Aligned text tables."""

from collections.abc import Mapping, Sequence


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
    return "-" if value is None else str(value)


def format_table(rows: Sequence[Mapping[str, object]], markdown: bool = False) -> str:
    """One line per row under a line of column names. Numbers align right."""
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        cells = [name, *map(format_cell, values)]
        width = max(3, *map(len, cells))
        numeric = any(isinstance(value, int | float) for value in values)
        cells = [cell.rjust(width) if numeric else cell.ljust(width) for cell in cells]
        cells.insert(1, "-" * (width - 1) + (":" if markdown and numeric else "-"))
        columns.append(cells)
    lines = zip(*columns, strict=True)
    if markdown:
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in lines)
