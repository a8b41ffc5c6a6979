"""f, g_f and f* exactly as they are defined, in mpmath, with as many digits as they cancel."""

import mpmath as mp
from mpmath import exp, log, sqrt

import fgan_ops


def _jeffrey_conjugate(t):
    w = mp.lambertw(exp(1 - t))
    return w + 1 / w + t - 2


def definitions(name):
    """(f, g_f, f*) of an f-divergence."""
    divergence = fgan_ops.get_divergence(name)
    if divergence.name == "weighted_js":
        w = mp.mpf(divergence.parameter)
        return (
            lambda u: w * u * log(u) - (1 - w + w * u) * log(1 - w + w * u),
            lambda v: -w * log(w) - log(1 + exp(-v)),
            lambda t: (1 - w) * log((1 - w) / (1 - w * exp(t / w))),
        )
    if divergence.name == "alpha":
        k = mp.mpf(divergence.parameter)
        if k == 0:
            return lambda u: u - 1 - log(u), lambda v: 1 - exp(-v), lambda t: -log(1 - t)
        if k == 1:
            return lambda u: u * log(u) - u + 1, lambda v: v, lambda t: exp(t) - 1
        return (
            lambda u: (u**k - 1 - k * (u - 1)) / (k * (k - 1)),
            lambda v: v if k > 1 else (exp((k - 1) * v) - 1) / (k - 1),
            lambda t: (max(0, 1 + (k - 1) * t) ** (k / (k - 1)) - 1) / k,
        )
    return {
        "kl": (lambda u: u * log(u), lambda v: v, lambda t: exp(t - 1)),
        "reverse_kl": (lambda u: -log(u), lambda v: -exp(-v), lambda t: -1 - log(-t)),
        "pearson": (lambda u: (u - 1) ** 2, lambda v: v, lambda t: t**2 / 4 + t),
        "neyman": (
            lambda u: (1 - u) ** 2 / u,
            lambda v: 1 - exp(-v),
            lambda t: 2 - 2 * sqrt(1 - t),
        ),
        "hellinger": (lambda u: (sqrt(u) - 1) ** 2, lambda v: 1 - exp(-v), lambda t: t / (1 - t)),
        "jeffrey": (lambda u: (u - 1) * log(u), lambda v: v, _jeffrey_conjugate),
        "js": (
            lambda u: u * log(u) - (u + 1) * log((1 + u) / 2),
            lambda v: log(2) - log(1 + exp(-v)),
            lambda t: -log(2 - exp(t)),
        ),
        "gan": (
            lambda u: u * log(u) - (u + 1) * log(u + 1),
            lambda v: -log(1 + exp(-v)),
            lambda t: -log(1 - exp(t)),
        ),
        "total_variation": (lambda u: abs(u - 1) / 2, lambda v: mp.tanh(v) / 2, lambda t: t),
    }[divergence.name]


def curve(name, role):
    """a = g_f and b = f*(g_f), literally, and d = log u where f'(u) = a."""
    _, g, conjugate = definitions(name)
    divergence = fgan_ops.get_divergence(name)
    p = mp.mpf(divergence.parameter or 0)
    ratio = {
        "kl": lambda t: exp(t - 1),
        "reverse_kl": lambda t: -1 / t,
        "pearson": lambda t: 1 + t / 2,
        "neyman": lambda t: 1 / sqrt(1 - t),
        "hellinger": lambda t: 1 / (1 - t) ** 2,
        "jeffrey": lambda t: 1 / mp.lambertw(exp(1 - t)),
        "js": lambda t: exp(t) / (2 - exp(t)),
        "gan": lambda t: exp(t) / (1 - exp(t)),
        "weighted_js": lambda t: (1 - p) / (exp(-t / p) - p),
        "alpha": lambda t: exp(t) if p == 1 else (1 + (p - 1) * t) ** (1 / (p - 1)),
    }.get(divergence.name)

    def log_ratio(v):
        return log(ratio(g(v)))

    return {"activation": g, "conjugate": lambda v: conjugate(g(v)), "log_ratio": log_ratio}[role]


def derivatives(make_function, v):
    """Orders 0 to 3 by central differences. The function is made at the working precision."""
    exponent = abs(mp.frexp(v)[1])
    # Enough bits that the noise of the differences is below the smallest float64.
    with mp.workprec(1400 + 3 * exponent + int(3 * min(abs(v), 1500))):
        function, v = make_function(), mp.mpf(v)
        h = mp.ldexp(max(1, abs(v) if abs(v) > 1500 else 1), -60 - (exponent if abs(v) < 1 else 0))
        m2, m1, y, p1, p2 = (function(v + i * h) for i in range(-2, 3))
        return [
            y,
            (p1 - m1) / (2 * h),
            (p1 - 2 * y + m1) / h**2,
            (p2 - 2 * p1 + 2 * m1 - m2) / (2 * h**3),
        ]


def error(found, exact, v, order, in_ulp):
    """As accuracy.errors, for one float64."""
    eps, tiny, ceiling = 2.0**-52, 2.0**-1022, mp.ldexp(1, 1024)
    y = exact[order]
    if in_ulp:
        unit = mp.ldexp(eps, mp.frexp(y)[1] - 1)
    else:
        unit = eps * (abs(y) + abs(v * exact[order + 1]) + (abs(exact[1]) if order == 2 else 0))
    if mp.isnan(found):
        return mp.inf
    if found == 0 and abs(y) < tiny:
        return 0
    gap = abs(max(-ceiling, min(ceiling, mp.mpf(found))) - max(-ceiling, min(ceiling, y)))
    return gap / max(unit, mp.mpf(tiny) * eps)
