"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

LARGEST_SEED = 2**63 - 1
DIVERGENCE_HELP = "A name such as kl, or your own f, as in 'f:(u-1)^2/(u+1)'."

Data = Annotated[Path, Argument(help="A CSV, TSV, Parquet or .npy file, or a folder of images.")]
RunFolder = Annotated[Path, Argument(help="A folder that fgan train wrote.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default a GPU that works.")]
Seed = Annotated[int, Option(min=0, max=LARGEST_SEED, help="The same seed gives the same result.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
