"""Fits a formula's a and b once, as the tables that csrc/core/tabulated.h describes and reads.

Exact samples are dear, so they first go into a few long Chebyshev series. Those are then cut into
the many short polynomials that a kernel can look up.
"""

from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from ._exact import EXTREME, FEWEST_BITS, Exact, near
from ._formula import parse, refusal

REACH, DEGREE = 80, 6
SHORTEST = 1 / 256
EDGES = (0, 2, 4, 8, 16, 48, REACH)
NODES = chebyshev.chebpts1(22)
# Past this a logarithm's exponential is 0 or inf in float64, whatever its error.
OUT_OF_RANGE = 760
Array = Any


class Series(NamedTuple):
    """The four logarithms, for distances from zero between `inner` and `outer`."""

    inner: float
    outer: float
    coefficients: Array

    def __call__(self, distance: Array) -> Array:
        x = (2 * distance - self.inner - self.outer) / (self.outer - self.inner)
        return chebyshev.chebval(x, self.coefficients)


class Tables(NamedTuple):
    rows: Array  # [a, b][value, slope][right, left][piece][8]
    ends: Array  # [a, b][value, gain][right, left]
    at_zero: float  # f(0)


def _unbounded(formula: str, v: float) -> ValueError:
    return refusal(
        formula, f"cannot be held to the error bound {near(v)}: it is not smooth, or too steep"
    )


def _fit(exact: Exact, sign: int, inner: float, outer: float, bits: int) -> list[Series]:
    distances = inner + (NODES + 1) / 2 * (outer - inner)
    bits = exact.bits_for(sign * distances[-1], bits)
    logs = np.array([exact.logarithms(sign * distance, bits) for distance in distances])
    beyond = (logs > OUT_OF_RANGE).all(0) | (logs < -OUT_OF_RANGE).all(0)
    logs[:, beyond] = np.sign(logs[0, beyond]) * EXTREME
    coefficients = chebyshev.chebfit(NODES, logs - logs[0], len(NODES) - 1)
    allowed = 4e-13 * (1 + inner)
    if (np.abs(coefficients[-3:]) <= allowed).all():
        coefficients[0] += logs[0]
        return [Series(inner, outer, coefficients)]
    middle = (inner + outer) / 2
    if outer - inner <= SHORTEST:
        raise _unbounded(exact.formula, sign * middle)
    halves = (inner, middle), (middle, outer)
    return [series for half in halves for series in _fit(exact, sign, *half, bits - 16)]


def _rows(series: Series, length: float) -> tuple[Array, float | None]:
    """[logarithm][piece][8], and a distance at which they miss the bounds, if there is one."""
    starts = np.arange(series.inner, series.outer, length)[:, None]
    nodes, checks = (chebyshev.chebpts1(DEGREE + 1) + 1) / 2, np.linspace(0, 1, DEGREE + 2)
    logs = series(starts + nodes * length)
    short = np.round(logs[..., :1] * 1024) / 1024  # exact in float32
    powers = np.linalg.solve(np.vander(nodes, increasing=True), (logs - short)[..., None])[..., 0]
    found = short + powers @ np.vander(checks, DEGREE + 1, increasing=True).T
    error = np.abs(found - series(starts + checks * length)).max(-1)
    # Float32 rounds the polynomial by about its size, so that must be small within float32's range.
    size = np.abs(powers).sum(-1) * (np.abs(logs).min(-1) < 100)
    error *= np.abs(logs).min(-1) < OUT_OF_RANGE
    misses = ((error > 5e-12 * (1 + starts.T)) | (size > 3 * (1 + starts.T))).any(0)
    rows = np.concatenate([short, powers / length ** np.arange(DEGREE + 1)], -1)
    return rows, starts[misses.argmax(), 0] if misses.any() else None


def _tail(last: Series, sign: int) -> tuple[Array, Array]:
    """The endless row of each logarithm, and the ends of a and b."""
    at_end = last(np.array(REACH))
    rates = (at_end - last(np.array(REACH - 1 / 16)))[1::2] * 16
    rates[np.abs(rates) < 1e-9] = 0  # the fit's noise, which would grow without end
    rates = np.where(np.abs(at_end[1::2]) > OUT_OF_RANGE, np.sign(at_end[1::2]), rates)
    rows = np.zeros((4, 1, DEGREE + 2))
    rows[1::2, 0, 0] = np.round(at_end[1::2] * 1024) / 1024
    rows[1::2, 0, 1] = at_end[1::2] - rows[1::2, 0, 0]
    rows[:, 0, 2] = rates.repeat(2)
    with np.errstate(over="ignore"):
        values, slopes = REACH * np.exp(at_end[::2]), np.exp(at_end[1::2])
        return rows, sign * np.stack([values, slopes / np.where(rates == 0, 1, rates)], -1)


@cache
def tabulate(formula: str) -> Tables:
    exact = Exact(formula)
    # A first look everywhere finds most faults before any work goes into a fit.
    bits = {}
    for sign in (1, -1):
        needed = FEWEST_BITS
        for outer in EDGES[1:]:
            bits[sign, outer] = needed = exact.bits_for(sign * outer, needed) - 16
            exact.logarithms(sign * outer, needed + 16)
    sides = {
        sign: [
            series
            for inner, outer in pairwise(EDGES)
            for series in _fit(exact, sign, inner, outer, bits[sign, outer])
        ]
        for sign in (1, -1)
    }

    length = min(1 / 8, *(each.outer - each.inner for side in sides.values() for each in side))
    # The series next to zero are the usual ones to need shorter pieces, and are quick to cut.
    for _, sign, series in sorted(
        (each.inner, side, each) for side in sides for each in sides[side]
    ):
        while (miss := _rows(series, length)[1]) is not None:
            if (length := length / 2) < SHORTEST:
                raise _unbounded(formula, sign * miss)
    tails = {sign: _tail(side[-1], sign) for sign, side in sides.items()}
    rows = [
        np.concatenate([*(_rows(each, length)[0] for each in side), tails[sign][0]], 1)
        for sign, side in sides.items()
    ]
    return Tables(
        np.stack(rows, 1).reshape(2, 2, 2, -1, DEGREE + 2),
        np.stack([ends for _, ends in tails.values()], -1),
        exact.at_zero(-tails[-1][0][3, 0, 2], bits[-1, REACH] + 256),
    )


def checked_formula(text: str) -> str:
    """The formula without its spaces, once it is known to have tables."""
    parse(text)
    formula = "".join(text.split())
    tabulate(formula)
    return formula
