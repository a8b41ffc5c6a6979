"""The training loop: logging, checkpoints, signals, and stopping when steps keep failing."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._common.devices import threads_for
from .batches import Data, Position, split_batch, stream_batches
from .gradients import Metrics
from .processes import Ranks
from .run_folder import RunFolder
from .scales import too_large
from .signals import deferred_signals

SKIPPED_STEPS_LIMIT = 20
SHOWN_METRICS = ("loss", "divergence", "real_accuracy", "fake_accuracy")
FAILED = 1000  # A reason to stop that is no signal's number.


class TrainingDiverged(FloatingPointError):
    """Step after step had a loss or gradient that was not finite."""


class Trainable(Protocol):
    steps: int
    position: Position
    seed: int
    ranks: Ranks
    networks: nn.ModuleDict

    def step(self, real: Tensor, labels: Tensor | None) -> Metrics: ...
    def sample(self, count: int, labels: Tensor | None) -> Tensor: ...
    def skipped_in_a_row(self) -> int: ...


def train(
    trainer: Trainable,
    data: Data,
    steps: int,
    batch_size: int,
    folder: RunFolder,
    log_every: int,
    on_step: Callable[[Metrics], object] | None,
    progress: bool,
) -> list[dict[str, float]]:
    if trainer.steps >= steps:
        folder.save()
        return []
    ranks = trainer.ranks
    batches = stream_batches(
        data,
        trainer.position,
        batch_size=batch_size,
        seed=trainer.seed,
        rank=ranks.rank,
        ranks=ranks.count,
    )
    batch, position = next(batches)  # Before the signals: a loader sets a handler of its own.
    real, labels = split_batch(batch)
    generate = partial(trainer.sample, len(real), labels)
    if trainer.steps == 0 and real.is_floating_point() and (problem := too_large(real, generate)):
        raise ValueError(problem)
    folder.save()
    rows: list[dict[str, float]] = []
    unlogged: list[Metrics] = []
    hidden = not progress or ranks.rank > 0
    bar = tqdm(total=steps, initial=trainer.steps, unit="step", disable=hidden, mininterval=0.5)
    with deferred_signals() as signals, threads_for(trainer.networks, real), bar:
        while True:
            real, labels = split_batch(batch)
            unlogged.append(trainer.step(real, labels))
            trainer.position, done, failure = position, trainer.steps >= steps, None
            try:
                if on_step is not None:
                    on_step(unlogged[-1])
                bar.update()
                if not (done or signals):
                    batch, position = next(batches)
                    split_batch(batch)
            except BaseException as error:  # Such as a broken image: the steps so far are sound.
                failure = error
            stop = ranks.largest(signals[0] if signals else FAILED if failure else 0)
            if done or stop or trainer.steps % log_every == 0:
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
                if done or stop or (folder.is_due() and not skipped):
                    folder.save()
            if stop:
                ranks.wait()  # torchrun kills every rank once one has gone.
                if stop == FAILED:
                    raise failure or RuntimeError("another process has stopped with an error")
                signals.append(stop)
                bar.write(f"Stopped at step {trainer.steps}.{folder.last_checkpoint()}", sys.stderr)
            if done or stop:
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
    names = [name for name in names if name != "divergence"]  # It takes no part in the loss.
    return (
        f"{' and '.join(names) or 'the gradient'} did not stay finite; "
        "try a lower learning rate or a stronger penalty"
    )
