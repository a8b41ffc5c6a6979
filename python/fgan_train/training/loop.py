"""The training loop: logging, checkpoints, signals, and stopping when steps keep failing."""

import sys
from typing import Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .batches import Data, Position, split_batch, stream_batches
from .cuda_graphs import Metrics
from .processes import Ranks
from .run_folder import RunFolder
from .signals import deferred_signals

SKIPPED_STEPS_LIMIT = 20
SHOWN_METRICS = ("loss", "objective", "real_accuracy", "fake_accuracy")


class TrainingDiverged(FloatingPointError):
    """Step after step had a loss or gradient that was not finite."""


class Trainable(Protocol):
    steps: int
    position: Position
    seed: int
    ranks: Ranks

    def step(self, real: Tensor, labels: Tensor | None) -> Metrics: ...
    def skipped_in_a_row(self) -> int: ...


def train(
    trainer: Trainable,
    data: Data,
    steps: int,
    batch_size: int,
    folder: RunFolder,
    log_every: int,
    progress: bool,
) -> list[dict[str, float]]:
    ranks = trainer.ranks
    batches = stream_batches(
        data,
        trainer.position,
        batch_size=batch_size,
        seed=trainer.seed,
        rank=ranks.rank,
        ranks=ranks.count,
    )
    rows: list[dict[str, float]] = []
    unlogged: list[Metrics] = []
    hidden = not progress or ranks.rank > 0
    bar = tqdm(total=steps, initial=trainer.steps, unit="step", disable=hidden, mininterval=0.5)
    with deferred_signals() as signals, bar:
        while trainer.steps < steps:
            try:
                batch, position = next(batches)
            except Exception:
                folder.save()  # Such as a broken image: the steps so far are sound.
                raise
            real, labels = split_batch(batch)
            unlogged.append(trainer.step(real, labels))
            trainer.position = position
            bar.update()
            stop = ranks.largest(max(signals, default=0))
            last = stop or trainer.steps >= steps
            if last or trainer.steps % log_every == 0:
                skipped = trainer.skipped_in_a_row()
                if skipped >= min(SKIPPED_STEPS_LIMIT, trainer.steps):
                    raise TrainingDiverged(
                        f"stopped at step {trainer.steps}: {skipped} updates in a row were skipped "
                        f"because {_cause(real, unlogged[-1])}.{folder.last_checkpoint()}"
                    )
                rows.append(row := _summarise(trainer, unlogged))
                unlogged.clear()
                folder.log(row)
                shown = {name: f"{row[name]:.3g}" for name in SHOWN_METRICS if name in row}
                bar.set_postfix(shown, refresh=False)
                if last or (folder.is_due() and not skipped):
                    folder.save()
            if stop:
                signals.append(stop)
                bar.write(f"Stopped at step {trainer.steps}.{folder.last_checkpoint()}", sys.stderr)
                ranks.wait()  # torchrun kills every rank once one has gone.
                break
    return rows


def _summarise(trainer: Trainable, steps: list[Metrics]) -> dict[str, float]:
    """Means since the last log line, in one read from the device."""
    names = list(steps[0])
    means = [torch.stack([step[name] for step in steps]).float().nanmean() for name in names]
    values = trainer.ranks.mean(torch.stack(means)).tolist()
    return {"step": trainer.steps, **dict(zip(names, values, strict=True))}


def _cause(real: Tensor, metrics: Metrics) -> str:
    if not real.isfinite().all():
        return "the data holds NaN or infinite values"
    names = [name for name, value in metrics.items() if not value.isfinite()]
    return (
        f"{' and '.join(names) or 'the gradient'} did not stay finite; "
        "try a lower learning rate or a stronger penalty"
    )
