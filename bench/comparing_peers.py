"""The comparisons of samples beside their peers: pip install densratio torch-mist dcor geomloss

python bench/comparing_peers.py ratios|information|distances
"""

import argparse
import importlib
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from scipy.spatial.distance import cdist, pdist
from torch import Tensor

from comparing_accuracy import PAIRS
from fgan_train import energy_distance, log_density_ratio, mmd, mutual_information

Result = TypeVar("Result")
peer = importlib.import_module


def timed(call: Callable[[], Result], clock: Callable[[], float]) -> tuple[Result, float]:
    start = clock()
    return call(), clock() - start


def ratios(count: int = 2000) -> None:
    """Mean absolute error of log p/q on new draws of both laws; densratio's better method."""
    print("| pair | log_density_ratio | densratio |")
    for title, (p, q) in list(PAIRS["fresh"].items())[:-1]:
        x, y = p.sample((count,)), q.sample((count,))
        points = torch.cat([p.sample((count,)), q.sample((count,))])
        truth = p.log_prob(points) - q.log_prob(points)
        points, truth = points[truth.abs() < 10], truth[truth.abs() < 10]
        guesses = [log_density_ratio(x, y)(points)]
        for method in ("uLSIF", "KLIEP"):
            model = peer("densratio").densratio(x.numpy(), y.numpy(), method=method, verbose=False)
            ratio = torch.as_tensor(model.compute_density_ratio(points.numpy())).flatten()
            guesses.append(ratio.log().clamp(-10, 10))  # Its ratios can be zero.
        ours, *theirs = (float((guess - truth).abs().mean()) for guess in guesses)
        print(f"| {title} | {ours:.3f} | {min(theirs):.3f} |", flush=True)


def information(count: int = 10_000, seeds: int = 3) -> None:
    """Median absolute error. torch-mist gets as many steps as fit in our time, or more."""
    estimate_mi = peer("torch_mist").estimate_mi
    print("| columns, true value | estimator | ours | CPU s | torch-mist | CPU s |")
    for width, truth in ((1, 0.5), (5, 2.0), (20, 4.0)):
        rho = math.sqrt(-math.expm1(-2 * truth / width))
        name: Any
        for name, their_name in (("js", "smile"), ("nwj", "nwj"), ("dv", "mine")):
            rows = []
            for seed in range(seeds):
                x = torch.randn(count, width)
                y = rho * x + math.sqrt(1 - rho**2) * torch.randn(count, width)
                call = partial(mutual_information, x, y, estimator=name, seed=seed)
                ours, budget = timed(call, time.process_time)
                theirs = partial(
                    estimate_mi,
                    (x, y),
                    their_name,
                    hidden_dims=[64, 64],
                    verbose=False,
                    logger=False,
                    early_stopping=False,
                )
                if seed == 0:
                    iterations, seconds = 200, 0.0
                    for _ in range(4):
                        value, seconds = timed(
                            partial(theirs, max_iterations=iterations), time.process_time
                        )
                        if seconds >= budget:
                            break
                        iterations = math.ceil(1.2 * iterations * budget / seconds)
                else:
                    value, seconds = timed(
                        partial(theirs, max_iterations=iterations), time.process_time
                    )
                rows.append((abs(ours.value - truth), budget, abs(value - truth), seconds))
            medians = " | ".join(f"{statistics.median(c):.3f}" for c in zip(*rows, strict=True))
            print(f"| {width}, {truth} | `{name}`, `{their_name}` | {medians} |", flush=True)


def scipy_energy(x: Tensor, y: Tensor) -> float:
    within = sum(2 * pdist(side).sum() / len(side) ** 2 for side in (x, y))
    return float(2 * cdist(x, y).mean() - within)


def distances() -> None:
    """The biased statistics, which all the peers have. geomloss halves them."""
    x, y = torch.randn(10_000, 64), 1.1 * torch.randn(10_000, 64) + 0.1
    loss = partial(peer("geomloss").SamplesLoss, backend="tensorized")
    # dcor 0.7 forms all the differences at once, 48 GiB of them here, so it only checks a part.
    part = x[:1000].double(), y[:1000].double()
    theirs = peer("dcor").energy_distance(*(side.numpy() for side in part))
    print(f"1,000 points: ours {energy_distance(*part, unbiased=False):.12f}, dcor {theirs:.12f}")
    groups: dict[str, dict[str, Callable[[], Any]]] = {
        "energy distance": {
            "ours": lambda: energy_distance(x, y, unbiased=False),
            "geomloss": lambda: 2 * loss("energy")(x, y),
            "SciPy": lambda: scipy_energy(x, y),
        },
        "MMD": {
            "ours": lambda: mmd(x, y, bandwidth=12.0, unbiased=False),
            "geomloss": lambda: 2 * loss("gaussian", blur=12.0)(x, y),
        },
    }
    for title, candidates in groups.items():
        for name, call in candidates.items():
            repeats = 2 if name != "SciPy" else 1
            values, seconds = zip(
                *(timed(call, time.perf_counter) for _ in range(repeats)), strict=True
            )
            print(
                f"| {title} | {name} | {float(values[0]):.8f} | {min(seconds):.2f} s |", flush=True
            )


if __name__ == "__main__":
    comparisons: dict[str, Callable[[], None]] = {
        "ratios": ratios,
        "information": information,
        "distances": distances,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(comparisons))
    torch.manual_seed(0)
    comparisons[parser.parse_args().what]()
