"""How one column differs between two tables, as a number and in words."""

from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from .._common.columns import Column
from .frames import category_counts

EPOCH = datetime(1970, 1, 1)


class Difference(NamedTuple):
    """The largest gap between the sides' shares of a category, or of the values up to a point."""

    distance: float
    detail: str


def column_difference(p: Column, q: Column) -> Difference:
    counts = len(p.values), len(q.values)
    if "text" in (p.kind, q.kind):
        in_p, in_q = category_counts(p), category_counts(q)
        gaps = [
            _gap(repr(text) if text else "missing", in_p[text] / counts[0], in_q[text] / counts[1])
            for text in in_p | in_q
        ]
        return max(gaps)
    present = [np.sort(side.values[~np.isnan(side.values)]) for side in (p, q)]
    missing = _gap("missing", *(1 - len(v) / n for v, n in zip(present, counts, strict=True)))
    if not all(map(len, present)):
        return missing
    points = np.unique(np.concatenate(present))
    p_below, q_below = (np.searchsorted(v, points, side="right") / len(v) for v in present)
    at = abs(p_below - q_below).argmax()
    point = f"{points[at]:.6g}"
    if p.kind == "times":
        point = str(EPOCH + timedelta(seconds=points[at])).removesuffix(" 00:00:00")
    return max(missing, _gap(f"at most {point}", p_below[at], q_below[at]))


def _gap(what: str, p_share: float, q_share: float) -> Difference:
    return Difference(
        float(abs(p_share - q_share)), f"{what}: {p_share:.1%} of P, {q_share:.1%} of Q"
    )
