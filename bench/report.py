"""The tables of docs/benchmarks.md: `python bench/report.py FILE`, from `run.py --json FILE`."""

import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cases import Cell

Row = dict[str, Any]


def meets_target(row: Row) -> bool:
    return row["gain"] >= 2 or row["over_floor"] <= 1.25


def variant(row: Row) -> str:
    """How a cell differs from the plain critic's loss."""
    unusual = [row[key] for key in ("call", "dtype", "layout") if row[key] != getattr(Cell, key)]
    return " ".join(unusual + ["saturated"] * row["saturated"])


def mean_gain(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row["gain"] for row in rows)


def rounded_down(gain: float) -> str:
    return f"{math.floor(gain * 10) / 10:.1f}"


def summary(rows: list[Row]) -> str:
    reduced = [row for row in rows if row["reduced"]]
    return (
        f"Geometric mean gain of {len(reduced)} cells of reduced losses: {mean_gain(reduced):.2f}. "
        f"{sum(not meets_target(row) for row in rows)} of all {len(rows)} cells are under 2x the "
        "best peer and over 1.25x the floor."
    )


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def by_loss(rows: list[Row]) -> str:
    """Microseconds and gain of the plain critic's loss, in bold where it misses the target."""

    def entry(row: Row) -> str:
        time = row["both"]["fused"] * 1e6
        text = f"{time:,.{int(time < 100)}f} ({rounded_down(row['gain'])})"
        return text if meets_target(row) else f"**{text}**"

    plain = [row for row in rows if not variant(row)]
    entries = {(row["loss"], row["size"]): entry(row) for row in plain}
    sizes = sorted({row["size"] for row in plain})
    return table(
        ["", *(f"{size:,}" for size in sizes)],
        (
            [f"`{loss}`", *(entries.get((loss, size), "") for size in sizes)]
            for (loss,) in grouped(plain, "loss")
        ),
    )


def by_variant(rows: list[Row]) -> str:
    """For each size, the mean gain over the losses, and the losses that miss the target."""
    lines = []
    for cells in grouped(filter(variant, rows), "call", "dtype", "layout", "saturated").values():
        sizes = grouped(cells, "size")
        misses = [
            f"{size:,}: {', '.join(names)}"
            for (size,), group in sizes.items()
            if (names := [f"`{row['loss']}`" for row in group if not meets_target(row)])
        ]
        lines.append(
            [
                variant(cells[0]).replace("_", " "),
                " / ".join(f"{size:,}" for (size,) in sizes),
                " / ".join(rounded_down(mean_gain(group)) for group in sizes.values()),
                "; ".join(misses),
            ]
        )
    return table(["", "logits", "mean gain", "misses"], lines)


if __name__ == "__main__":
    cells = json.loads(Path(sys.argv[1]).read_text())["cells"]
    print(summary(cells), by_loss(cells), by_variant(cells), sep="\n\n")
