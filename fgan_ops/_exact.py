"""A formula's a, b and their slopes, in as many digits as it cancels."""

import math
import operator
from functools import cache
from typing import Any

import mpmath

from ._formula import ARITHMETIC, evaluate, parse, refusal

# Logarithms past this are far outside float64. They are cut off here, and so is a sign.
EXTREME = 900.0
FEWEST_BITS, MOST_BITS = 128, 4096
# In steps at FEWEST_BITS. It bounds the time to a refusal at about a second.
BUDGET = 260_000


class Jet:
    """A value with its first two derivatives by u. Constants stay plain numbers."""

    __slots__ = ("curvature", "slope", "value")

    def __init__(self, value: Any, slope: Any, curvature: Any) -> None:
        self.value, self.slope, self.curvature = value, slope, curvature

    def through(self, value: Any, slope: Any, curvature: Any) -> "Jet":
        """The chain rule, for a function with this value and these derivatives."""
        bent = curvature * self.slope * self.slope + slope * self.curvature
        return Jet(value, slope * self.slope, bent)

    def __neg__(self) -> "Jet":
        return Jet(-self.value, -self.slope, -self.curvature)

    def __add__(self, other: Any) -> "Jet":
        if not isinstance(other, Jet):
            return Jet(self.value + other, self.slope, self.curvature)
        return Jet(
            self.value + other.value, self.slope + other.slope, self.curvature + other.curvature
        )

    def __mul__(self, other: Any) -> "Jet":
        if not isinstance(other, Jet):
            return Jet(self.value * other, self.slope * other, self.curvature * other)
        cross = self.slope * other.slope
        return Jet(
            self.value * other.value,
            self.slope * other.value + self.value * other.slope,
            self.curvature * other.value + self.value * other.curvature + cross + cross,
        )


def _jet_first(combine: Any) -> Any:
    return lambda x, y: combine(x, y) if isinstance(x, Jet) else combine(y, x)


_add, _multiply = _jet_first(operator.add), _jet_first(operator.mul)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Jet) else x


class Exact:
    """Samples one formula, within a budget of work."""

    def __init__(self, formula: str) -> None:
        self.formula, self._steps, self._work = formula, parse(formula), 0.0
        self._mp = mp = mpmath.MPContext()  # its own, so that nobody else's precision changes
        self._number = cache(lambda text: mp.mpf(text, prec=MOST_BITS))
        self._operations = ARITHMETIC | {
            "+": _add,
            "-": lambda x, y: _add(x, -y),
            "*": _multiply,
            "/": lambda x, y: _multiply(x, self._power(y, mp.mpf(-1))),
            "^": self._power,
            "sqrt": lambda x: self._power(x, mp.mpf(0.5)),
            "exp": self._exp,
            "log": self._log,
        }
        # Just beside 1, where a formula such as (u-1)^3 / log(u) has only a limit.
        _, self._at_one = self._jet(2.0**-200, 1024)
        value, curvature = self._at_one.value, self._at_one.curvature
        if mp.mag(curvature) > 1000:
            raise refusal(formula, "has numbers too large to evaluate")
        if abs(value) > 1e-15 * abs(curvature) + 1e-50 * abs(self._at_one.slope):
            raise refusal(formula, f"must have f(1) = 0, but f(1) is {mp.nstr(value, 6)}")
        if curvature < -1e-50:
            raise refusal(formula, "is not strictly convex at u = 1")
        if curvature < 1e-50:
            raise refusal(
                formula,
                "has f''(1) = 0: it is not strictly convex, or too flat for the error bound",
            )

    def _exp(self, x: Any) -> Any:
        if self._mp.mag(_value(x)) > 1000:
            raise OverflowError
        y = self._mp.exp(_value(x))
        return x.through(y, y, y) if isinstance(x, Jet) else y

    def _log(self, x: Any) -> Any:
        if _value(x) <= 0:
            raise ArithmeticError
        if not isinstance(x, Jet):
            return self._mp.ln(x)
        inverse = 1 / x.value
        return x.through(self._mp.ln(x.value), inverse, -inverse * inverse)

    def _power(self, x: Any, p: Any) -> Any:
        if isinstance(p, Jet):
            return self._exp(_multiply(p, self._log(x)))
        if self._mp.mag(p) > 32:
            raise OverflowError
        if _value(x) < 0 and not self._mp.isint(p):
            raise ArithmeticError
        if not isinstance(x, Jet):
            return x**p
        if x.value == 0 and p in (1, 2):
            return x if p == 1 else x * x
        lowest = x.value ** (p - 2)
        lower = lowest * x.value
        return x.through(lower * x.value, p * lower, p * (p - 1) * lowest)

    def _jet(self, v: float, bits: int) -> tuple[Any, Jet]:
        self._work += (len(self._steps) + 8) * (0.7 + 0.3 * (bits / FEWEST_BITS) ** 1.3)
        if self._work > BUDGET:
            raise refusal(self.formula, "is too intricate to be held to the error bound")
        mp = self._mp
        mp.prec = bits
        u = mp.exp(v)
        try:
            f = evaluate(self._steps, Jet(u, mp.one, mp.zero), self._number, self._operations)
        except OverflowError:
            raise refusal(self.formula, f"has numbers too large to evaluate {near(v)}") from None
        except ArithmeticError:
            raise refusal(self.formula, f"has no real, finite value {near(v)}") from None
        return u, f if isinstance(f, Jet) else Jet(f, mp.zero, mp.zero)

    def _functions(self, v: float, bits: int) -> tuple[Any, Any, Any]:
        """a / v, a' and b / v, of f shifted so that f(1) = f'(1) = 0."""
        u, f = self._jet(v, bits)
        a, b = f.slope - self._at_one.slope, u * f.slope - f.value - self._at_one.slope
        return a / v, u * f.curvature, (b + self._at_one.value) / v

    def bits_for(self, v: float, bits: int) -> int:
        """A precision, from `bits` up, at which the functions at v have settled."""
        mp, negligible = self._mp, self._mp.ldexp(1, -1500)
        while bits < MOST_BITS:
            rough, fine = self._functions(v, bits), self._functions(v, bits + 64)
            # A zero may be all that cancellation has left, until that would be negligible.
            if (all(fine) or bits >= 2048) and all(
                abs(x - y) <= mp.ldexp(abs(y), -64) + negligible
                for x, y in zip(rough, fine, strict=True)
            ):
                return bits + 16
            bits += bits // 2
        raise refusal(self.formula, f"cancels too much to be held to the error bound {near(v)}")

    def logarithms(self, v: float, bits: int) -> list[float]:
        """Of a / v, a', b / v and b', within +-EXTREME."""
        logs = []
        for y in self._functions(v, bits):
            mantissa, exponent = self._mp.frexp(y)
            size = max(-3000, min(exponent, 3000)) * math.log(2) if y else -math.inf
            logs.append(size + math.log(abs(mantissa) or 1))
            if y < 0 and logs[-1] > -EXTREME:
                raise refusal(self.formula, f"is not strictly convex {near(v)}")
        return [max(-EXTREME, min(x, EXTREME)) for x in (*logs, logs[1] + v)]

    def at_zero(self, rate: float, bits: int) -> float:
        """The limit f(0), where f(u) - f(0) falls as u^rate."""
        u, f = self._jet(-80, bits)
        if rate <= 0:
            return math.inf
        # f - u f' has the same limit, and its slope by log u is -u^2 f''.
        limit = f.value - u * f.slope + u * u * f.curvature / rate
        return float(limit) if abs(limit) > 1e-9 * abs(u * u * f.curvature) else 0.0


def near(v: float) -> str:
    return f"near u = {math.exp(v):.4g}"
