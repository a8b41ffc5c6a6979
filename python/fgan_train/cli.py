"""The `fgan` command."""

import importlib.util
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch.distributed
import typer
from tqdm.auto import tqdm
from typer import Argument, Option

import fgan_ops

from . import mixture as table_3
from . import pictures, runs, storage
from .compare import compare_files
from .demo import MODES, STEPS, run_demo
from .evaluation import evaluate_run
from .log import LOG, read_log
from .settings import Settings

LARGEST_GRID = 10_000

app = typer.Typer(
    help="Train, sample and compare with fused f-GAN losses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Data = Annotated[Path, Argument(help="A folder of idx files or of images, or a .npy file.")]
RunFolder = Annotated[Path, Argument(help="A folder that fgan train wrote.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default a GPU that works.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def main() -> None:
    try:
        app(prog_name="fgan")
    except (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@app.command()
def demo(
    divergence: Annotated[str, Option(help="Any loss of fgan_ops.")] = "gan",
    steps: Annotated[int, Option(min=1)] = STEPS,
    seed: Seed = 0,
    device: Device = None,
    out: Annotated[Path, Option(help="The picture.")] = Path("fgan-demo.png"),
) -> None:
    """Fit a small GAN to a ring of Gaussians, and draw the result."""
    result = run_demo(divergence, steps, seed, device)
    pictures.save_png(pictures.scatter({"data": result.data, "samples": result.samples}), out)
    print(
        f"Found {result.modes_found} of {MODES} modes; {result.share_on_a_mode:.0%} of the "
        f"samples are within 3 standard deviations of one. Wrote {out}"
    )


@app.command()
def info() -> None:
    """Print the torch version, instruction set and GPU architectures in use."""
    for name, value in fgan_ops.build_info().items():
        print(f"{name}: {value}")


@app.command()
def bench(device: Device = None) -> None:
    """Time the fused losses beside eager torch, in half a minute."""
    from . import benchmark

    benchmark.print_quick_table(device)


@app.command()
def mixture(
    divergence: Annotated[str | None, Option(help="By default the paper's five.")] = None,
    steps: Annotated[int, Option(min=3, help="For each fit.")] = table_3.STEPS,
    seed: Seed = 0,
    out: Annotated[Path, Option(help="The plot; none with --json.")] = Path("fgan-mixture.png"),
    as_json: Json = False,
) -> None:
    """The paper's Table 3: fit a Gaussian to a mixture, beside the exact fits."""
    names = [str(fgan_ops.get_divergence(divergence))] if divergence else table_3.TABLE_3
    exact = {name: table_3.exact_fit(name) for name in names}
    pairs = [(row, column) for row in names for column in names if not divergence]
    with tqdm(total=len(names) * steps + len(pairs) * (steps // 3), unit="step") as bar:
        learned = {n: table_3.learn_fit(n, seed, steps=steps, on_step=bar.update) for n in names}
        crossed: dict[str, dict[str, float]] = {}
        for row, column in pairs:
            crossed.setdefault(row, {})[column] = table_3.learn_fit(
                column, seed, steps=steps // 3, frozen=learned[row], on_step=bar.update
            ).objective
    if as_json:
        fits = {n: {**learned[n]._asdict(), "exact": exact[n]._asdict()} for n in names}
        print(json.dumps(fits[names[0]] if divergence else {"fits": fits, "crossed": crossed}))
        return
    _print_table(
        ["divergence", "exact D", "learned F", "exact mu", "learned", "exact sigma", "learned"],
        [[n, *np.stack([exact[n], learned[n]], axis=1).flat] for n in names],
    )
    if crossed:
        print()
        _print_table(["trained \\ tested", *names], [[n, *crossed[n].values()] for n in names])
    if _can_plot(str(out)):
        from .plots import plot_mixture

        plot_mixture(learned, exact, out)
        print(f"Wrote {out}")


@app.command()
def train(
    context: typer.Context,
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    steps: Annotated[int, Option(min=1, help="The total; may be raised on resuming.")] = 10_000,
    resume: Annotated[bool, Option("--resume", help="Continue with the run's settings.")] = False,
    method: Annotated[str | None, Option(help="fgan (default), mmd, energy or vae.")] = None,
    divergence: Annotated[str | None, Option(help="Any loss of fgan_ops; default gan.")] = None,
    update: Annotated[str | None, Option(help="single-step (default) or alternating.")] = None,
    critic_steps: Annotated[int | None, Option(min=1, help="For each generator step.")] = None,
    mode: Annotated[str | None, Option(help="minimax or non_saturating.")] = None,
    critic_loss: Annotated[str | None, Option(help="own, or gan with weights.")] = None,
    penalty: Annotated[str | None, Option(help="r1, r2, r1+r2, roth, wgan_gp or none.")] = None,
    penalty_weight: float | None = None,
    conditional: Annotated[bool | None, Option("--conditional", help="On the labels.")] = None,
    network: Annotated[str | None, Option(help="mlp or dcgan; by default by the data.")] = None,
    width: Annotated[int | None, Option(min=1, help="Of the networks.")] = None,
    latent: Annotated[int | None, Option(min=1, help="Latent dimensions.")] = None,
    size: Annotated[int | None, Option(min=1, help="Side that a folder's images get.")] = None,
    batch_size: Annotated[int | None, Option(min=2, help="For each process.")] = None,
    lr: Annotated[float | None, Option(help="Adam's learning rate.")] = None,
    critic_lr: Annotated[float | None, Option(help="The critic's learning rate.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Default 0.")] = None,
    device: Device = None,
    autocast: Annotated[bool | None, Option(help="bfloat16; default for images if fast.")] = None,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    cuda_graph: Annotated[bool, Option("--cuda-graph", help="Replay steps as graphs.")] = False,
) -> None:
    """Train a sampler. The networks and the defaults suit the data."""
    given = {field.name: context.params[field.name] for field in fields(Settings)}
    trainer = runs.train_run(
        data,
        out,
        steps,
        {name: value for name, value in given.items() if value is not None},
        resume=resume,
        device=device,
        autocast=autocast,
        compile=compile,
        cuda_graph=cuda_graph,
    )
    if trainer.ranks.rank == 0:
        if _can_plot("curves.png") and (out / LOG).exists() and (rows := read_log(out / LOG)):
            from .plots import plot_curves

            plot_curves(rows, out / "curves.png")
        print(f"{out} is at step {trainer.steps}; see {out / 'samples.png'}")


@app.command()
def sample(
    run: RunFolder,
    out: Annotated[Path, Option(help="A .png grid or a .npy array.")],
    count: Annotated[int, Option(min=1)] = 100,
    label: Annotated[str | None, Option(help="One class of a conditional run.")] = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Draw samples from a run's averaged generator."""
    suffix = out.suffix.lower()
    if suffix not in (".png", ".npy"):
        raise ValueError(f"--out must end in .png or .npy, and {out} does not")
    if suffix == ".png" and count > LARGEST_GRID:
        raise ValueError(f"a picture holds at most {LARGEST_GRID} samples; write a .npy file")
    saved, trainer = runs.load_run(run, device)
    samples = saved.draw(trainer, count, seed, label)
    if suffix == ".png":
        pictures.save_png(saved.picture(samples), out)
    else:
        with storage.atomic_write(out) as file:
            np.save(file, (saved.encoding.decode(samples) if saved.from_array else samples).numpy())
    print(f"Wrote {count} samples to {out}")


@app.command()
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
    _print_table(
        [f"{result['samples']} samples", "log-likelihood", "standard error", "bandwidth"],
        [[name, *(score[key] for key in keys)] for name, score in scores.items()],
    )
    origin = "test images" if result["held_out"] else f"points of {data}"
    print(f"Mean over {result['points']} {origin}, in nats.")
    if shares := result.get("class_shares"):
        listed = ", ".join(f"{name}: {share:.1%}" for name, share in shares.items())
        print(f"Samples by the class of their nearest neighbour: {listed}")


@app.command()
def compare(a: Data, b: Data, seed: Seed = 0, device: Device = None, as_json: Json = False) -> None:
    """Divergences, distances and a p-value between two sets of samples."""
    result = compare_files(a, b, seed=seed, device=device)
    if as_json:
        print(json.dumps(result))
        return
    estimates = result["divergences"]
    _print_table(
        ["divergence", "lower bound", "standard error", "scale"],
        [[name, row["value"], row["stderr"], row["scale"]] for name, row in estimates.items()],
    )
    if vague := [name for name, row in estimates.items() if row["barely_overlap"]]:
        print(f"The samples barely overlap, so these may be far larger: {', '.join(vague)}.")
    print(f"\nsquared MMD      {result['mmd']:.4g}")
    print(f"energy distance  {result['energy_distance']:.4g}")
    print(f"p-value          {result['p_value']:.3f} (MMD, by permutation)")
    print(f"P is {result['rows'][0]} samples of {a}, and Q {result['rows'][1]} of {b}.")


def _can_plot(name: str) -> bool:
    if importlib.util.find_spec("matplotlib") is None:
        print(f"Not drawing {name}: it needs `pip install matplotlib`.", file=sys.stderr)
        return False
    return True


def _print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers align right, and text left."""
    rows = list(rows)
    cells = [header, *([c if isinstance(c, str) else f"{c:.4f}" for c in row] for row in rows)]
    formats = [
        ("<" if isinstance(first, str) else ">") + str(max(map(len, column)))
        for first, column in zip(rows[0], zip(*cells, strict=True), strict=True)
    ]
    for row in cells:
        print("  ".join(map(format, row, formats)).rstrip())
