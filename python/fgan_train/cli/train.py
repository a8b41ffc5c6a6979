"""`fgan train`: starting or resuming a run."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Option

import fgan_ops

from .. import pictures
from .._common.devices import require_memory, resolve_device
from .._common.files import LOG, RUN_CONFIG
from .._common.seeding import seeded
from ..data.image_folders import BrokenImages, ImageFolder
from ..data.sources import Source, open_source, table_encoding
from ..training.base_trainer import BaseTrainer
from ..training.log import read_log
from ..training.run_folder import locked
from .options import Data, Device
from .output import can_plot, print_left_out
from .saved_run import Run
from .settings import Settings, option_name, with_settings_as_options

GRID_SAMPLES = 100
SCATTER_SAMPLES = 2000


@with_settings_as_options
def train(
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    steps: Annotated[int, Option(min=1, help="The total; may be raised on resuming.")] = 10_000,
    resume: Annotated[bool, Option("--resume", help="Continue with the run's settings.")] = False,
    device: Device = None,
    autocast: Annotated[bool | None, Option(help="bfloat16; for images, if fast.")] = None,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    cuda_graph: Annotated[bool, Option("--cuda-graph", help="Replay steps as graphs.")] = False,
    **settings: Any,
) -> None:
    """Train a sampler. The networks and the defaults suit the data."""
    chosen = {name: value for name, value in settings.items() if value is not None}
    if "divergence" in chosen:
        chosen["divergence"] = str(fgan_ops.get_divergence(chosen["divergence"]))
    resumed = _holds_run(out, resume)
    run, source = _resumed(data, out, chosen) if resumed else _new(data, chosen)
    place = resolve_device(device)
    needed = run.least_memory(min(run.settings.batch_size, len(source)))
    require_memory("with this --width, --latent, --size and --batch-size, a step", needed, place)
    if autocast is not None:
        run.autocast = autocast
    elif run.autocast is None:
        # bfloat16 has the 8 bits of a pixel, too few for other data.
        run.autocast = run.encoding.is_image and _has_fast_bfloat16(place)
    trainer = run.build(device=place, autocast=run.autocast, compile=compile, cuda_graph=cuda_graph)
    if isinstance(source.stored, ImageFolder):
        source.stored.preload()
    trainer.ranks.wait()  # Every rank has looked at the folder before the first one writes.
    first = trainer.ranks.rank == 0
    with locked(out) if first else nullcontext():
        if first:
            if not resumed and (out / RUN_CONFIG).exists():
                raise FileExistsError(f"another process has started a run in {out}")
            run.write(out)
            print_left_out(source.left_out)
        try:
            trainer.fit(
                source,
                steps,
                batch_size=run.settings.batch_size,
                out=out,
                resume=resume,
                on_checkpoint=lambda: _draw_samples(run, trainer, source, out),
            )
        except BrokenImages:
            assert isinstance(source.stored, ImageFolder)
            source.stored.name_broken_images()  # All of them, now that the run is saved.
            raise
        if first:
            _draw_curves(out)
            print(f"{out} is at step {trainer.steps}; see {out / 'samples.png'}")


def _draw_curves(folder: Path) -> None:
    if can_plot("curves.png") and (folder / LOG).exists() and (rows := read_log(folder / LOG)):
        from .plots import plot_curves

        plot_curves(rows, folder / "curves.png")


def _draw_samples(run: Run, trainer: BaseTrainer, source: Source, folder: Path) -> None:
    if run.encoding.is_image:
        picture = run.picture(run.draw(trainer, GRID_SAMPLES))
    else:
        with seeded("picture"):  # Encoding a table breaks its ties at random.
            real = source.read(source.choose(SCATTER_SAMPLES))
        picture = run.picture(run.draw(trainer, SCATTER_SAMPLES), real)
    for path in (folder / "samples" / f"{trainer.steps:07}.png", folder / "samples.png"):
        pictures.save_png(picture, path)


def _holds_run(folder: Path, resume: bool) -> bool:
    """Refuses a folder in which something could be overwritten."""
    if (folder / RUN_CONFIG).exists():
        if not resume:
            raise FileExistsError(f"{folder} already holds a run; add --resume, or change --out")
        return True
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise FileExistsError(f"{folder} exists, and is neither an empty folder nor a run")
    return False


def _new(data: Path, chosen: dict[str, Any]) -> tuple[Run, Source]:
    source = open_source(data, size=chosen.get("size"))
    if source.is_array and source.encoding.is_table:
        source.encoding = table_encoding(source)
    settings = Settings.for_data(source.encoding, len(source), chosen)
    if settings.conditional and not source.classes:
        raise ValueError("--conditional needs idx label files, or every image in a class's folder")
    classes = list(source.classes) if settings.conditional else []
    return Run(settings, source.encoding, classes, source.is_array), source


def _resumed(data: Path, folder: Path, chosen: dict[str, Any]) -> tuple[Run, Source]:
    run = Run.read(folder)
    for name, value in chosen.items():
        if value != (saved := getattr(run.settings, name)):
            option = option_name(name)
            was = f"without {option}" if saved is None else f"with {option} {saved}, not {value}"
            raise ValueError(
                f"{folder} was started {was}; leave the option out to resume, or change --out"
            )
    source = run.open_data(data)
    if run.classes and run.classes != list(source.classes):
        raise ValueError(f"{data} does not have the run's classes: {', '.join(run.classes)}")
    return run, source


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
