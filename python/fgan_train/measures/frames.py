"""Data frames as matrices: columns matched by name, text as indicators, gaps marked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._common.columns import MISSING, Column, Kind

COMMON_CATEGORIES = 32  # As many indicators again are shared by all the rarer ones.
LARGEST = 1e150  # Infinities become it. Its square is still finite.

Matched = list[tuple[Column, Column]]


def match_columns(sides: dict[str, list[Column]]) -> tuple[Matched, dict[str, str]]:
    """Pairs of columns of one name, and for each other name the reason why it has no pair."""
    names, found = list(sides), [{c.name: c for c in columns} for columns in sides.values()]
    matched, left_out = [], {}
    for label in found[0] | found[1]:
        if label not in found[0] or label not in found[1]:
            left_out[label] = f"it is only in {names[label in found[1]]}"
            continue
        first, second = found[0][label], found[1][label]
        if first.kind == second.kind or first.is_empty or second.is_empty:
            matched.append((first, second))
        else:
            left_out[label] = f"it holds {first.kind} in {names[0]} and {second.kind} in {names[1]}"
    return matched, left_out


def by_position(sides: dict[str, list[Column]]) -> dict[str, list[Column]]:
    """Where a side has no names of its own, it takes the other's."""
    first, second = sides.values()
    if len(first) != len(second):
        raise ValueError(
            f"{' and '.join(sides)} differ in width: {len(first)} and {len(second)} columns"
        )
    named = second if first[0].name == "0" else first
    return {
        name: [replace(column, name=like.name) for column, like in zip(side, named, strict=True)]
        for name, side in sides.items()
    }


@dataclass
class Coding:
    """How one column becomes `width` columns of a matrix. It is fitted to the pooled sides."""

    name: str
    kind: Kind
    width: int
    places: dict[str, int]
    filler: float = 0.0

    @classmethod
    def fit(cls, sides: Sequence[Column]) -> "Coding":
        name, kind = sides[0].name, min(sides, key=lambda side: side.is_empty).kind
        if kind == "text":
            # The first indicator is for a missing value, and the second for any unique one.
            counts = sum(map(category_counts, sides), Counter[str]())
            ranked = sorted((-count, text) for text, count in counts.items() if text and count > 1)
            places = {text: 0 for c in sides for text in c.categories if text.lower() in MISSING}
            for rank, (_, text) in enumerate(ranked):
                places[text] = 2 + min(rank, COMMON_CATEGORIES + rank % COMMON_CATEGORIES)
            return cls(name, kind, 2 + min(len(ranked), 2 * COMMON_CATEGORIES), places)
        values = np.concatenate([side.values for side in sides]).clip(-LARGEST, LARGEST)
        present = values[~np.isnan(values)]
        filler = float(np.median(present)) if len(present) else 0.0
        return cls(name, kind, 1 + (len(present) < len(values)), {}, filler)

    def __call__(self, column: Column) -> np.ndarray:
        if column.kind != self.kind and not column.is_empty:
            raise TypeError(f"column {self.name!r} holds {column.kind}, not {self.kind}")
        if self.kind == "text":
            places = np.nan_to_num(column.recoded(self.places, unknown=1))
            return places[:, None] == np.arange(self.width)
        missing = np.isnan(column.values)
        filled = np.where(missing, self.filler, column.values.clip(-LARGEST, LARGEST))
        return np.column_stack([filled, missing][: self.width])


def category_counts(column: Column) -> Counter[str]:
    """Missing values count as "", also where they are spelled out, as in R's files."""
    places = np.nan_to_num(column.values, nan=len(column.categories)).astype(np.intp)
    counts = Counter[str]()
    for text, count in zip([*column.categories, ""], np.bincount(places).tolist(), strict=False):
        counts["" if text.lower() in MISSING else text] += count
    return counts


def as_matrix(codings: Sequence[Coding], columns: Sequence[Column]) -> np.ndarray:
    blocks = [coding(column) for coding, column in zip(codings, columns, strict=True)]
    return np.concatenate(blocks, axis=1, dtype=np.float64)
