"""Every comparison of two sets of samples at once, with a verdict."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

import fgan_ops

from .._common.checks import as_two_sets
from .._common.image_layout import image_shape
from .column_differences import column_difference
from .column_views import normal_scores
from .copies import without_copies
from .cross_fitting import FEWEST_SAMPLES
from .density_ratio import fit_sets
from .distances import energy_distance, mmd
from .divergence import estimate_from_ratio, is_measurable
from .frames import Matched
from .image_critic import Pixels
from .samples import TwoSets
from .two_sample import find_evidence

LEVEL = 0.05
CLEAR = 4  # Standard errors. A critic can find what the test's fixed statistics miss.
MOST_PAIRWISE_ROWS = 5000
NAMED_IN_VERDICT = 3


def compare_sets(
    sets: TwoSets, matched: Matched, further: Sequence[fgan_ops.Divergence], seed: int
) -> dict[str, Any]:
    """The rows must be in random order. `matched` holds the columns, if `sets` are tables."""
    as_two_sets(P=sets.first, Q=sets.second, at_least=FEWEST_SAMPLES)
    rows, sets = [len(side) for side in sets[:2]], without_copies(sets)
    fit, evidence = fit_sets(sets, None, seed), find_evidence(sets, seed=seed)
    built_in = filter(is_measurable, map(fgan_ops.get_divergence, fgan_ops.DIVERGENCES))
    estimates = {str(each): estimate_from_ratio(fit, each) for each in (*built_in, *further)}

    columns, p_values = [], iter(evidence.of_columns)
    for pair, coding in zip(matched, sets.codings, strict=True):
        p_value = min(next(p_values) for _ in range(coding.width))
        columns.append(
            {"name": coding.name, **column_difference(*pair)._asdict(), "p_value": p_value}
        )
    columns.sort(key=lambda column: (column["p_value"] > LEVEL, -column["distance"]))

    x, y = (side[:MOST_PAIRWISE_ROWS] for side in sets[:2])
    pooled = torch.cat([x, y])
    unitless = (
        Pixels(pooled, sets.shape)(pooled) if image_shape(sets.shape) else normal_scores(pooled)
    )
    x, y = unitless.flatten(1).split([len(x), len(y)])
    js = estimates["js"]
    differ = evidence.p_value <= LEVEL or js.value > CLEAR * js.stderr
    return {
        "verdict": _verdict(differ, evidence.p_value, js.value, columns),
        "differ": differ,
        "p_value": evidence.p_value,
        "columns": columns,
        "divergences": {name: asdict(estimate) for name, estimate in estimates.items()},
        "mmd": float(mmd(x, y)),
        "energy_distance": float(energy_distance(x, y)),
        "rows": rows,
        "copies": [count - len(side) for count, side in zip(rows, sets[:2], strict=True)],
        "pairwise_rows": [len(x), len(y)],
    }


def _verdict(differ: bool, p_value: float, js: float, columns: list[dict[str, Any]]) -> str:
    if not differ:
        return f"No difference found (p = {p_value:.3f})."
    extent = f", js at least {js:.2g} of a possible 1.39" if js >= 0.001 else ""
    opening = f"The samples differ (p = {p_value:.3f}{extent})"
    if names := [repr(column["name"]) for column in columns if column["p_value"] <= LEVEL]:
        return f"{opening}, most in {', '.join(names[:NAMED_IN_VERDICT])}."
    return opening + (", but in no single column." if len(columns) > 1 else ".")
