"""The `fgan` command."""

import sys

import torch.distributed
import typer

from . import compare, demo, evaluate, machine, mixture, sample, train

app = typer.Typer(
    help="Train, sample and compare with fused f-GAN losses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(machine.info)
app.command()(machine.bench)
app.command()(mixture.mixture)
app.command()(train.train)
app.command()(sample.sample)
app.command()(evaluate.evaluate)
app.command()(compare.compare)


def main() -> None:
    try:
        app(prog_name="fgan")
    except (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
