"""The tables and pictures of docs/paper.md, each made by the `fgan` commands that it prints.

python bench/training_paper.py mixture
python bench/training_paper.py mnist MNIST_FOLDER --out runs [--papers-objective]
python bench/training_paper.py photos IMAGE_FOLDER --out runs
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw

from fgan_train.experiments import mixture

TABLE_4 = ("kl", "reverse_kl", "pearson", "neyman", "hellinger", "jeffrey", "js", "gan")
PAPERS_OBJECTIVE = ("--critic-loss=own", "--mode=minimax", "--penalty=none", "--critic-decay=0")
CAPTION = 16


def fgan(*arguments: object) -> tuple[str, float]:
    """The command's output, and its CPU seconds."""
    words = [str(argument) for argument in arguments]
    print("fgan", *words, file=sys.stderr, flush=True)
    before = os.times()
    command = [sys.executable, "-m", "fgan_train", *words]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    after = os.times()
    return output, sum(after[2:4]) - sum(before[2:4])


def train(name: str, data: Path, out: Path, steps: int, count: int, *options: str) -> float:
    """Trains one model and draws `count` samples beside its folder. Returns CPU minutes."""
    choice = "--method" if name == "vae" else "--divergence"
    command = "train", data, "--out", out / name, choice, name, "--steps", steps, *options
    try:
        _, seconds = fgan(*command)
    except subprocess.CalledProcessError:  # It diverged, and its last checkpoint is scored.
        seconds = math.nan
    fgan("sample", out / name, "--count", count, "--out", out / f"{name}.png")
    return seconds / 60


def montage(names: list[str], out: Path, columns: int, path: Path) -> None:
    grids = [Image.open(out / f"{name}.png") for name in names]
    width, height = grids[0].width + 6, grids[0].height + CAPTION
    size = (columns * width, math.ceil(len(grids) / columns) * height)
    picture = Image.new(grids[0].mode, size, "white")
    for index, (name, grid) in enumerate(zip(names, grids, strict=True)):
        left, top = index % columns * width, index // columns * height
        picture.paste(grid, (left, top + CAPTION))
        ImageDraw.Draw(picture).text((left, top + 3), name, "black")
    picture.save(path, optimize=True)


def table_3() -> None:
    print("| divergence | exact D, mu, sigma | worst error of mu, sigma | slowest fit, s |")
    for name in mixture.TABLE_3:
        exact, errors, seconds = mixture.exact_fit(name), [], []
        for seed in range(5):
            start = time.process_time()
            learned = mixture.learn_fit(name, seed)
            seconds.append(time.process_time() - start)
            errors.append([abs(learned.mu - exact.mu), abs(learned.sigma - exact.sigma)])
        worst = map(max, zip(*errors, strict=True))
        cells = (", ".join(f"{value:.4f}" for value in values) for values in (exact, worst))
        print(f"| `{name}` | {' | '.join(cells)} | {max(seconds):.1f} |", flush=True)


def table_4(data: Path, out: Path, steps: int, options: tuple[str, ...]) -> None:
    names = [*TABLE_4] if options else [*TABLE_4, "wasserstein", "vae"]
    print("| model | score | bandwidth | rarest digit | CPU minutes | step |")
    for name in names:
        minutes = train(name, data, out, steps, 36, *options)
        result = json.loads(fgan("evaluate", out / name, data, "--json")[0])
        rarest = min(result["class_shares"].values())
        cells = f"{score_cells(result)} | {rarest:.1%} | {minutes:.1f} | {result['step']}"
        print(f"| `{name}` | {cells} |", flush=True)
    print(f"| {result['samples']:,} real images | {score_cells(result['real'])} | | |")
    montage(names, out, len(names) // 2, out / "mnist.png")


def score_cells(score: dict[str, float]) -> str:
    return f"{score['log_likelihood']:.1f} ± {score['stderr']:.1f} | {score['bandwidth']:.3f}"


def photos(data: Path, out: Path, steps: int) -> None:
    names = ["gan", "kl", "hellinger"]
    for name in names:
        print(f"{name}: {train(name, data, out, steps, 64):.1f} CPU minutes", flush=True)
    montage(names, out, 3, out / "photos.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["mixture", "mnist", "photos"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--steps", type=int, help="by default 10,000 on MNIST and 3,500 on photos")
    parser.add_argument("--papers-objective", action="store_true", help="own critics, no penalty")
    options = parser.parse_args()
    if options.experiment == "mixture":
        table_3()
    elif options.data is None:
        parser.error(f"{options.experiment} needs the data's folder")
    elif options.experiment == "mnist":
        objective = PAPERS_OBJECTIVE if options.papers_objective else ()
        table_4(options.data, options.out, options.steps or 10_000, objective)
    else:
        photos(options.data, options.out, options.steps or 3500)
