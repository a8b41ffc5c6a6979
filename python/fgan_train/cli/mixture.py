"""`fgan mixture`."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
from tqdm.auto import tqdm
from typer import Option

import fgan_ops

from ..experiments import mixture as table_3
from .options import Json, Seed
from .output import can_plot, print_table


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
    print_table(
        ["divergence", "exact D", "learned F", "exact mu", "learned", "exact sigma", "learned"],
        [[n, *np.stack([exact[n], learned[n]], axis=1).flat] for n in names],
    )
    if crossed:
        print()
        print_table(["trained \\ tested", *names], [[n, *crossed[n].values()] for n in names])
    if can_plot(str(out)):
        from .plots import plot_mixture

        plot_mixture(learned, exact, out)
        print(f"Wrote {out}")
