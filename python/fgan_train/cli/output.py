"""Printing tables, and saying when a plot cannot be drawn."""

import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from ..measures.comparison import LEVEL

SHOWN_COLUMNS = 10


def print_table(header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> None:
    columns = [
        Column(name, justify="left" if isinstance(cell, str) else "right")
        for name, cell in zip(header, rows[0], strict=True)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, str) else f"{cell:.4f}" for cell in row))
    Console(markup=False, emoji=False, width=10_000).print(table)


def print_verdict(comparison: dict[str, Any]) -> None:
    """The verdict on two sets of samples, and the columns that differ most."""
    print(comparison["verdict"])
    print_left_out(comparison["left_out"])
    if columns := [column for column in comparison["columns"] if column["p_value"] <= LEVEL]:
        print()
        keys = ("distance", "p_value", "detail")
        rows = [[repr(column["name"]), *map(column.__getitem__, keys)] for column in columns]
        print_table(["column", "distance", "p", "largest gap"], rows[:SHOWN_COLUMNS])
    if len(columns) > SHOWN_COLUMNS:
        print(f"and {len(columns) - SHOWN_COLUMNS} more, which --json lists")


def print_left_out(left_out: dict[str, str]) -> None:
    for name, reason in left_out.items():
        print(f"Column {name!r} is left out: {reason}.")


def can_plot(name: str) -> bool:
    if importlib.util.find_spec("matplotlib") is None:
        print(f"Not drawing {name}: it needs `pip install matplotlib`.", file=sys.stderr)
        return False
    return True
