"""Error of `mutual_information` beside nearest neighbours, on laws of known information.

python bench/comparing_information.py [--laws development|fresh] [--rows 2000 10000] [--seeds 1]

The estimator was designed on the development laws. The fresh ones were run only afterwards.
"""

import argparse
import math
import time
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree
from scipy.special import digamma, gammaln, ndtr

from fgan_train import mutual_information

Pairs = tuple[np.ndarray, np.ndarray, float]  # x, y, and their information in nats
Law = Callable[[np.random.Generator, int], Pairs]
Warp = Callable[[np.ndarray], np.ndarray]


def ksg(x: np.ndarray, y: np.ndarray, k: int = 5) -> float:
    """Kraskov, Stoegbauer and Grassberger's first estimator, on standardised columns."""
    x, y = ((side - side.mean(0)) / side.std(0) for side in (x, y))
    joint = np.hstack([x, y])
    radii = np.nextafter(KDTree(joint).query(joint, [k + 1], p=np.inf)[0][:, 0], 0)
    counts = [KDTree(s).query_ball_point(s, radii, p=np.inf, return_length=True) for s in (x, y)]
    return max(0.0, digamma(k) + digamma(len(x)) - sum(digamma(count).mean() for count in counts))


def gaussian(width: int, pairs: int, rho: float) -> Law:
    """The first `pairs` columns of x and y are correlated."""

    def draw(random: np.random.Generator, rows: int) -> Pairs:
        x, y = random.normal(size=(2, rows, width))
        y[:, :pairs] = rho * x[:, :pairs] + math.sqrt(1 - rho**2) * y[:, :pairs]
        return x, y, -pairs * math.log1p(-(rho**2)) / 2

    return draw


def student(base: Law, dof: float) -> Law:
    """Both sides of a Gaussian law share one random scale."""

    def entropy(width: int) -> float:
        half = (dof + width) / 2
        return gammaln(dof / 2) - gammaln(half) + half * (digamma(half) - digamma(dof / 2))

    def draw(random: np.random.Generator, rows: int) -> Pairs:
        x, y, information = base(random, rows)
        scale = np.sqrt(dof / random.chisquare(dof, (rows, 1)))
        return x * scale, y * scale, information + 2 * entropy(x.shape[1]) - entropy(2 * x.shape[1])

    return draw


def warped(base: Law, warp: Warp, of_y: Warp | None = None) -> Law:
    """A one-to-one map of each side keeps the information."""

    def draw(random: np.random.Generator, rows: int) -> Pairs:
        x, y, information = base(random, rows)
        return warp(x), (of_y or warp)(y), information

    return draw


def spiral(speed: float, plane: tuple[int, int]) -> Warp:
    def turn(x: np.ndarray) -> np.ndarray:
        turned = (x[:, plane[0]] + 1j * x[:, plane[1]]) * np.exp(1j * speed * (x**2).sum(1))
        x = x.copy()
        x[:, plane[0]], x[:, plane[1]] = turned.real, turned.imag
        return x

    return turn


def swiss_roll(x: np.ndarray) -> np.ndarray:
    angle = 1.5 * math.pi * (1 + 2 * ndtr(x))
    return np.hstack([angle * np.cos(angle), angle * np.sin(angle)])


def embedding(width: int) -> Warp:
    """Into `width` columns, by a fixed random layer."""

    def embed(x: np.ndarray) -> np.ndarray:
        weights = np.random.default_rng(width).normal(size=(x.shape[1] + 1, width))
        return np.tanh((x @ weights[1:] + weights[0]) / math.sqrt(x.shape[1]))

    return embed


def wiggly(x: np.ndarray) -> np.ndarray:
    return x + 0.4 * np.sin(x) + 0.2 * np.sin(1.7 * x + 1) + 0.03 * np.sin(3.3 * x - 2.5)


LAWS: dict[str, dict[str, Law]] = {
    "development": {
        "Student t(1), 2 + 2": student(gaussian(2, 0, 0), 1),
        "Student t(2), 3 + 3, correlated": student(gaussian(3, 2, 0.8), 2),
        "Student t(3), 5 + 5": student(gaussian(5, 0, 0), 3),
        "spiral, 3 + 3": warped(gaussian(3, 2, 0.8), spiral(1 / 3, (0, 1)), spiral(1 / 3, (1, 2))),
        "spiral, 5 + 5": warped(gaussian(5, 2, 0.8), spiral(1 / 5, (0, 1))),
        "cubes, 5 + 5": warped(gaussian(5, 2, 0.8), lambda x: x**3),
        "Swiss roll, 2 + 2": warped(gaussian(1, 1, 0.75), swiss_roll),
        "embedding of 3 + 3 in 16 + 16": warped(gaussian(3, 2, 0.8), embedding(16)),
        "independent Student t(1), 3 + 3": warped(gaussian(3, 0, 0), lambda x: np.tan(x)),
    },
    "fresh": {
        "Student t(1), 1 + 1": student(gaussian(1, 0, 0), 1),
        "Student t(2), 4 + 4": student(gaussian(4, 0, 0), 2),
        "Student t(1.5), 2 + 2, correlated": student(gaussian(2, 2, 0.6), 1.5),
        "spiral, 2 + 2": warped(gaussian(2, 1, 0.9), spiral(1 / 2, (0, 1))),
        "spiral, 4 + 4": warped(gaussian(4, 3, 0.7), spiral(1 / 4, (2, 3))),
        "exponentials, 4 + 4": warped(gaussian(4, 3, 0.75), lambda x: np.exp(2 * x)),
        "wiggles, 8 + 8": warped(gaussian(8, 4, 0.7), wiggly),
        "Swiss rolls, 4 + 4": warped(gaussian(2, 2, 0.8), swiss_roll),
        "embedding of 4 + 4 in 32 + 32": warped(gaussian(4, 3, 0.7), embedding(32)),
        "independent log-normals, 6 + 6": warped(gaussian(6, 0, 0), np.exp),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laws", choices=list(LAWS), default="fresh")
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 10_000])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    print(f"| law, columns | exact | ours, then KSG, for rows in {options.rows} | CPU s |")
    errors = []
    for title, law in LAWS[options.laws].items():
        found, seconds = np.zeros((options.seeds, len(options.rows), 2)), 0.0
        for seed, place in np.ndindex(found.shape[:2]):
            x, y, exact = law(np.random.default_rng(seed), options.rows[place])
            start = time.process_time()
            found[seed, place, 0] = mutual_information(x, y, seed=seed).value
            seconds = max(seconds, time.process_time() - start)
            found[seed, place, 1] = ksg(x, y)
        errors.append(abs(found - exact).mean(0).ravel())
        cells = " | ".join(f"{value:.3f}" for value in found.mean(0).ravel())
        print(f"| {title} | {exact:.3f} | {cells} | {seconds:.1f} |", flush=True)
    print(f"| mean absolute error | | {' | '.join(f'{e:.3f}' for e in np.mean(errors, 0))} | |")


if __name__ == "__main__":
    main()
