"""`fgan evaluate` scores a run: by the Parzen score, and by how it covers the classes."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._common.precision import plain_modes
from ..data.sources import Source
from ..measures.pairwise import nearest
from ..measures.parzen import parzen_score
from .options import Data, Device, Json, RunFolder, Seed
from .output import print_table
from .saved_run import load_run

SAMPLES = 16_384
POINTS = 10_000
MOST_NEIGHBOURS = 60_000
NEIGHBOUR_CHUNK = 8192


def evaluate(
    run: RunFolder, data: Data, seed: Seed = 0, device: Device = None, as_json: Json = False
) -> None:
    """The paper's Parzen score of a run, beside that of real data."""
    result = evaluate_run(run, data, seed=seed, device=device)
    if as_json:
        print(json.dumps(result))
        return
    keys = ("log_likelihood", "stderr", "bandwidth")
    scores = {"model": result, "real data": result["real"]}
    print_table(
        [f"{result['samples']} samples", "log-likelihood", "standard error", "bandwidth"],
        [[name, *(score[key] for key in keys)] for name, score in scores.items()],
    )
    origin = "test images" if result["held_out"] else f"points of {data}"
    print(f"Mean over {result['points']} {origin}, in nats.")
    if shares := result.get("class_shares"):
        listed = ", ".join(f"{name}: {share:.1%}" for name, share in shares.items())
        print(f"Samples by the class of their nearest neighbour: {listed}")


def evaluate_run(
    folder: Path, data: Path, *, seed: int = 0, device: str | None = None
) -> dict[str, Any]:
    """Scores the model, and as many real samples, on the same points.

    The points are the test images of an idx folder, and otherwise up to half of `data`.
    """
    run, trainer = load_run(folder, device)
    source = run.open_data(data)
    if source.held_out is not None:
        point_source, point_rows = source.held_out, source.held_out.choose(POINTS)
        real_rows = source.choose(SAMPLES)
    else:
        rows = source.choose(POINTS + SAMPLES)
        split = min(POINTS, len(rows) // 2)
        point_source, point_rows, real_rows = source, rows[:split], rows[split:]

    # Pixels are scored in [0, 1], and other data in its own units.
    samples = run.draw(trainer, len(real_rows), seed)
    read = Source.read if run.encoding.is_image else Source.read_in_own_units
    samples = samples if run.encoding.is_image else run.encoding.decode(samples)
    points = read(point_source, point_rows).to(trainer.device, samples.dtype)
    result = {
        **_score(samples, points),
        "real": _score(read(source, real_rows), points),
        "samples": len(samples),
        "points": len(points),
        "held_out": source.held_out is not None,
        "step": trainer.steps,
    }
    if len(source.classes) > 1:
        result["class_shares"] = class_shares(samples.to(trainer.device), source)
    return result


@plain_modes()
def class_shares(samples: Tensor, source: Source) -> dict[str, float]:
    """The share of samples whose nearest neighbour in `source` is of each class."""
    flat = samples.flatten(1)
    distances, labels = [], []
    for rows in torch.tensor(source.choose(MOST_NEIGHBOURS)).split(NEIGHBOUR_CHUNK):
        distance, index = nearest(flat, source.read(rows.tolist()).flatten(1).to(flat.device))
        distances.append(distance.cpu())
        labels.append(torch.tensor(source.labels)[rows[index.cpu()]])
    closest = torch.stack(distances).argmin(0, keepdim=True)
    counts = torch.stack(labels).gather(0, closest)[0].bincount(minlength=len(source.classes))
    return {name: n / len(samples) for name, n in zip(source.classes, counts.tolist(), strict=True)}


def _score(samples: Tensor, points: Tensor) -> dict[str, float]:
    values, bandwidth = parzen_score(samples, points)
    return {
        "log_likelihood": float(values.double().mean()),
        "stderr": float(values.double().std()) / math.sqrt(len(values)),
        "bandwidth": bandwidth,
    }
