"""Printing tables, and saying when a plot cannot be drawn."""

import importlib.util
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table


def print_table(header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> None:
    columns = [
        Column(name, justify="left" if isinstance(cell, str) else "right")
        for name, cell in zip(header, rows[0], strict=True)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, str) else f"{cell:.4f}" for cell in row))
    Console(markup=False, emoji=False, width=10_000).print(table)


def can_plot(name: str) -> bool:
    if importlib.util.find_spec("matplotlib") is None:
        print(f"Not drawing {name}: it needs `pip install matplotlib`.", file=sys.stderr)
        return False
    return True
