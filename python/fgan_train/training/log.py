"""A run's log.csv, which a kill may have cut short and a spreadsheet may have saved again."""

import csv
import io
import math
import re
from pathlib import Path
from typing import Any

from .._common.files import atomic_write, naming_failures

DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d+(?:[eE][-+]?\d+)?)$")


def append_log(path: Path, row: dict[str, float]) -> None:
    """In the order of the file's own columns, to which any new ones are added."""
    with (
        naming_failures(path),
        path.open("a+", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.seek(0)
        header = next(csv.reader(file), [])
        if row.keys() <= set(header):
            csv.DictWriter(file, header).writerow(row)
            return
    _write_log(path, [*read_log(path), row])


def read_log(path: Path, last_step: float = math.inf) -> list[dict[str, str]]:
    """Cells stay text, since a user may have added notes."""
    text = path.read_text("utf-8-sig", errors="surrogateescape")
    names = next((line for line in text.splitlines() if "step" in line), "step,loss")
    delimiter = csv.Sniffer().sniff(names, ",;\t|").delimiter
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    filled = ([cell.strip() for cell in line] for line in lines if "".join(line).strip())
    rows = []
    try:
        header = next(filled, [])
        for cells in filled:
            if "step" not in header:
                raise ValueError("the first line is not a header with a step column, in UTF-8")
            if len(cells) < len(header) and lines.line_num > text.count("\n"):
                break  # Half-written.
            if len(cells) > len(header):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
            cells += [""] * (len(header) - len(cells))  # Some programs drop empty last cells.
            if delimiter != ",":
                cells = [DECIMAL_COMMA.sub(r"\1.\2", cell) for cell in cells]
            if float(cells[header.index("step")]) <= last_step:
                rows.append(dict(zip(header, cells, strict=True)))
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"cannot read line {lines.line_num} of {path}; repair it or move the file ({error})"
        ) from error
    return rows


def rewind_log(path: Path, step: int) -> None:
    """Drop the rows after `step`, which a resumed run writes again, and any half-written row."""
    if path.exists():
        _write_log(path, read_log(path, step))


def _write_log(path: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    if rows:
        writer = csv.DictWriter(text, list(rows[0] | rows[-1]))
        writer.writeheader()
        writer.writerows(rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))
