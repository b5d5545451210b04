"""Reads tables of layers: those that come with the benchmarks, or a user's own."""

import csv
from pathlib import Path

from benchmarks.layers import COLUMNS, Layer

DILATED = Path(__file__).with_name("layers.csv")
ORDINARY = Path(__file__).with_name("ordinary.csv")
LONG = Path(__file__).with_name("long.csv")
REQUIRED = ("name", "in_channels", "out_channels", "size", "kernel")


def _header(cells: list[str]) -> list[str]:
    names = ["_".join(cell.lower().replace("-", " ").split()) for cell in cells]
    if missing := [name for name in REQUIRED if name not in names]:
        raise ValueError(f"the first line must name the columns, and {missing[0]!r} is missing")
    for name in filter(None, names):
        # A misspelt column would silently take its default, and time another layer.
        if name not in COLUMNS:
            raise ValueError(f"no column {name!r}: there are {', '.join(COLUMNS)}")
        if names.count(name) > 1:
            raise ValueError(f"the column {name!r} appears twice")
    return names


def _layer(names: list[str], cells: list[str]) -> Layer:
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        raise ValueError(f"there are {len(cells)} values for {len(names)} columns")
    return Layer.from_cells(dict(zip(names, cells, strict=False)))


def read_table(path: Path) -> list[Layer]:
    """A UTF-8 CSV file, its columns in any order. A ValueError names the line at fault."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8: save it as CSV UTF-8") from None
    # Nearly every cell is a number, so the commonest of these is the one between cells.
    delimiter = max(",;\t", key=text.count)
    lines = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
    names: list[str] = []
    layers = []
    try:
        for line in lines:
            cells = [cell.strip() for cell in line]
            if not any(cells) or cells[0].startswith("#"):
                continue
            if names:
                layers.append(_layer(names, cells))
            else:
                names = _header(cells)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {lines.line_num}: {error}") from None
    return layers
