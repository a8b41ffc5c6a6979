"""Each column of a table as normal scores, and back to values that the column could hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._common.columns import FEW_VALUES, Column, Kind
from .encoding import Encoding

if TYPE_CHECKING:
    import pandas

KNOTS = 256
MOST_DISCRETE_VALUES = 1024
WIDEST_GAPS = 32
REACH = 1e-5  # The share of a law beyond the furthest score.
GULF = 1e3  # Times the usual gap between knots. No value is made up across one, as to a fill value.
# Tied rows keep away from the ends of their range of scores, so that a near miss is still a hit.
MARGIN, LEAST_KEPT = 0.1, 0.2
TIME_STEPS = (86_400, 3600, 60)
NUMBER_STEPS = tuple(10.0**-decimals for decimals in range(7))


@dataclass
class ColumnLaw:
    """A column's quantile function: straight lines between the knots (`levels`, `values`).

    A value that rows share has two knots, and takes the levels between them. Levels below the
    first stand for a missing value. `step` is what all values are multiples of, or 0.
    """

    name: str
    kind: Kind
    dtype: str
    categories: list[str]
    levels: list[float]
    values: list[float]
    step: float = 0.0

    @classmethod
    def fit(cls, column: Column) -> "ColumnLaw":
        present = np.sort(column.values[~np.isnan(column.values)])
        if not np.isfinite(present).all():
            row = np.isinf(column.values).argmax()
            raise ValueError(f"column {column.name!r} is infinite in sample {row + 1}")
        count, step = len(present), 0.0
        distinct, counts = np.unique(present, return_counts=True)
        most = max(FEW_VALUES, min(MOST_DISCRETE_VALUES, count / 4))
        if column.kind == "text" or len(distinct) <= most:
            ranks = np.r_[0, counts.cumsum()].repeat(2)[1:-1]
            values = distinct.repeat(2)
        else:
            places = _knot_places(present, counts)
            ranks, values = _without_gulfs(places * count / (count - 1), present[places])
            step = _step(distinct, TIME_STEPS * (column.kind == "times") + NUMBER_STEPS)
        levels = (ranks + len(column.values) - count) / len(column.values)
        own = column.name, column.kind, column.dtype, column.categories
        return cls(*own, levels.tolist() or [1.0] * 2, values.tolist() or [0.0] * 2, step)

    def at(self, levels: np.ndarray) -> np.ndarray:
        values = np.interp(levels, self.levels, self.values, left=np.nan)
        if self.step >= 1:
            return (values / self.step).round() * self.step
        return values.round(round(-np.log10(self.step))) if self.step else values

    def coded(self, column: Column) -> np.ndarray:
        """Another table's column, with text in this law's order."""
        if column.kind != self.kind and not column.is_empty:
            raise ValueError(f"column {self.name!r} holds {column.kind}, and the run's {self.kind}")
        places = {text: place for place, text in enumerate(self.categories)}
        if new := [text for text in column.categories if text not in places]:
            raise ValueError(f"column {self.name!r} holds {new[0]!r}, and the run's does not")
        if self.levels[0] == 0 and np.isnan(column.values).any():
            raise ValueError(f"column {self.name!r} has missing values, and the run's has none")
        return column.recoded(places, unknown=np.nan) if self.kind == "text" else column.values

    def typed(self, values: np.ndarray) -> "pandas.Series":
        import pandas

        series = pandas.Series(values, name=self.name)
        if self.kind == "text":
            series = series.map(dict(enumerate(self.categories)))
        elif self.kind == "times":
            series = pandas.to_datetime(series, unit="s", utc=True).dt.round("us")
            if self.dtype == "date":
                return series.dt.date
            zone = getattr(pandas.api.types.pandas_dtype(self.dtype), "tz", None)
            return series.dt.tz_convert(zone)
        elif self.dtype.startswith("timedelta"):
            return pandas.to_timedelta(series, unit="s")
        return series.astype(self.dtype)


@dataclass
class TableEncoding(Encoding):
    """Normal scores, with ties broken at random, so that every column is close to a bell."""

    columns: list[ColumnLaw] = field(default_factory=list)

    @classmethod
    def fit(cls, columns: Sequence[Column], stored_shape: list[int]) -> "TableEncoding":
        return cls(stored_shape, False, False, [], [], list(map(ColumnLaw.fit, columns)))

    @classmethod
    def from_json(cls, columns: list[dict[str, Any]], **others: Any) -> "TableEncoding":
        return cls(**others, columns=[ColumnLaw(**law) for law in columns])

    def encode(self, stored: Tensor) -> Tensor:
        levels, values = self._knots
        columns = self._rows(stored).T.contiguous()
        first, after = (torch.searchsorted(values, columns, right=right) for right in (False, True))
        tied, last = after > first, values.shape[1] - 1
        # Between knots, `first` is the upper one and `after - 1` the lower.
        ends = first.clamp_max(last), (after - 1).clamp(0, last)
        start, end = (values.gather(1, each) for each in ends)
        random = torch.rand_like(columns)
        share = random.where(tied, ((columns - start) / (end - start)).nan_to_num(0, 0, 0))
        missing, low, high = columns.isnan(), *(levels.gather(1, each) for each in ends)
        low, high = low.masked_fill(missing, 0), high.where(~missing, levels[:, :1])
        level = low.lerp(high, share.where(~missing, random))
        low, high, scores = torch.special.ndtri(
            torch.stack([low, high, level]).clamp(REACH, 1 - REACH)
        )
        kept = (1 - 2 * MARGIN / (high - low)).clamp_min(LEAST_KEPT).where(tied | missing, 1)
        return ((low + high) / 2).lerp(scores, kept).T.float().contiguous()

    def decode(self, encoded: Tensor) -> Tensor:
        levels = torch.special.ndtr(encoded.double()).clamp(REACH, 1 - REACH).T.numpy()
        columns = [law.at(each) for law, each in zip(self.columns, levels, strict=True)]
        return torch.from_numpy(np.column_stack(columns)).reshape(-1, *self.stored_shape)

    def stored(self, columns: Sequence[Column]) -> np.ndarray:
        """The matrix that `encode` takes rows of. Further columns are ignored."""
        found = {column.name: column for column in columns}
        if absent := [repr(law.name) for law in self.columns if law.name not in found]:
            raise ValueError(f"the data lacks the run's columns {', '.join(absent)}")
        return np.column_stack([law.coded(found[law.name]) for law in self.columns])

    def frame(self, decoded: np.ndarray) -> "pandas.DataFrame":
        import pandas

        columns = zip(self.columns, decoded.reshape(len(decoded), -1).T, strict=True)
        return pandas.concat([law.typed(values) for law, values in columns], axis=1)

    @cached_property
    def _knots(self) -> tuple[Tensor, Tensor]:
        """All columns' levels and values, each padded with its last."""
        size = max(len(law.levels) for law in self.columns)
        knots = [np.array([law.levels, law.values]) for law in self.columns]
        padded = [np.pad(pair, [(0, 0), (0, size - pair.shape[1])], "edge") for pair in knots]
        levels, values = torch.from_numpy(np.stack(padded, axis=1))
        return levels, values


def calibrated(scores: Tensor, reference: Tensor) -> Tensor:
    """A generator's `scores` by their ranks among its `reference` ones, as normal scores again.

    A GAN makes too few of a rare value. This keeps each column's order, and restores its law.
    """
    normal = torch.special.ndtri((torch.arange(len(reference)) + 0.5) / len(reference)).numpy()
    columns = zip(scores.T.numpy(), np.sort(reference.T.numpy()), strict=True)
    return torch.from_numpy(np.column_stack([np.interp(*pair, normal) for pair in columns]))


def _knot_places(ordered: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Crowded towards the ends, and on both sides of frequent values and of the widest gaps."""
    spread = np.sin(np.linspace(0, np.pi / 2, KNOTS)) ** 2 * (len(ordered) - 1)
    after, frequent = counts.cumsum(), counts > max(1, len(ordered) / MOST_DISCRETE_VALUES)
    gaps = np.diff(ordered).argsort()[-WIDEST_GAPS:]
    ends = (after - counts)[frequent], after[frequent] - 1, gaps, gaps + 1
    return np.unique(np.concatenate([spread.round().astype(np.intp), *ends]))


def _without_gulfs(ranks: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a jump, in place of a line, across each gap that dwarfs the others."""
    gaps = np.diff(values)
    if not gaps.any():
        return ranks, values
    before = np.flatnonzero(gaps > GULF * np.median(gaps[gaps > 0]))
    middles = ((ranks[before] + ranks[before + 1]) / 2).repeat(2)
    sides = np.column_stack([values[before], values[before + 1]]).ravel()
    places = (before + 1).repeat(2)
    return np.insert(ranks, places, middles), np.insert(values, places, sides)


def _step(distinct: np.ndarray, steps: Sequence[float]) -> float:
    for step in steps:
        multiples = distinct / step
        if (abs(multiples - multiples.round()) <= 4e-16 * abs(multiples)).all():
            return step
    return 0.0
