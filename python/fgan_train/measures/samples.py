"""What the measures take, be it tensors, arrays or data frames, as matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._common.checks import Samples, as_rows, as_two_sets
from .._common.columns import Column, array_columns, as_frame, describe, frame_columns, is_frame
from .frames import Coding, Matched, as_matrix, by_position, match_columns


class TwoSets(NamedTuple):
    """One flattened sample a row, the shape that a sample had, and how any frames were coded."""

    first: Tensor
    second: Tensor
    shape: tuple[int, ...]
    codings: Sequence[Coding] = ()

    def to(self, device: torch.device) -> "TwoSets":
        return self._replace(first=self.first.to(device), second=self.second.to(device))


def two_sets(*, at_least: int, **sets: Any) -> TwoSets:
    """Two frames are matched by their columns' names. Anything else is matched by position."""
    first, second = sets.values()
    if not (is_frame(first) or is_frame(second)):
        return TwoSets(*as_two_sets(at_least=at_least, **sets), tuple(np.shape(first)[1:]) or (1,))
    sides = {name: _columns(name, samples) for name, samples in sets.items()}
    if not all(map(_has_names, sets.values())):
        sides = by_position(sides)
    matched, left_out = match_columns(sides)
    if left_out:
        raise ValueError(f"cannot compare {describe(left_out)}")
    coded = matched_sets(matched)
    device = next((x.device for x in sets.values() if isinstance(x, Tensor)), None)
    rows = {name: side.to(device) for name, side in zip(sets, coded[:2], strict=True)}
    return TwoSets(*as_two_sets(at_least=at_least, **rows), coded.shape, coded.codings)


def matched_sets(matched: Matched) -> TwoSets:
    codings = [Coding.fit(pair) for pair in matched]
    first, second = (as_matrix(codings, side) for side in zip(*matched, strict=True))
    return TwoSets(torch.from_numpy(first), torch.from_numpy(second), first.shape[1:], codings)


def one_set(name: str, samples: Samples, *, at_least: int) -> Tensor:
    if is_frame(samples):
        columns = _columns(name, samples)
        samples = as_matrix([Coding.fit([column]) for column in columns], columns)
    return as_rows(name, samples, at_least=at_least)


def coded_as(codings: Sequence[Coding], samples: Any) -> np.ndarray:
    """New samples in the columns of frames that were coded before. Further columns are ignored."""
    names = [coding.name for coding in codings]
    if not _has_names(samples):
        columns = _columns("samples", samples)
        if len(columns) != len(names):
            raise ValueError(f"samples has width {len(columns)}, and the model {len(names)}")
        return as_matrix(codings, columns)
    frame = as_frame(samples).rename(columns=str)
    if absent := [name for name in names if name not in frame.columns]:
        raise ValueError(f"samples lacks the columns {', '.join(map(repr, absent))}")
    return as_matrix(codings, _columns("samples", frame[names]))


def _columns(name: str, samples: Any) -> list[Column]:
    if not is_frame(samples):
        return array_columns(as_rows(name, samples, at_least=1).numpy(force=True))
    columns, unusable = frame_columns(name, as_frame(samples))
    if unusable:
        raise TypeError(f"cannot use {name}'s {describe(unusable)}")
    if not columns:
        raise ValueError(f"{name} has no columns")
    return columns


def _has_names(samples: Any) -> bool:
    return is_frame(samples) and len(samples.shape) == 2
