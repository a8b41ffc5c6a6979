"""The training loop: logging, checkpoints, signals, and stopping when steps keep failing."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm.auto import tqdm

from . import storage
from .batches import Data, split_batch, stream_batches
from .graphs import Metrics

if TYPE_CHECKING:
    from .base import BaseTrainer

SKIPPED_STEPS_LIMIT = 20
SHOWN_METRICS = ("loss", "objective", "real_accuracy", "fake_accuracy")


class TrainingDiverged(FloatingPointError):
    """Step after step had a loss or gradient that was not finite."""


class RunFolder:
    """Where a trainer keeps its checkpoint and log. Only the first rank writes."""

    def __init__(
        self,
        trainer: "BaseTrainer",
        out: str | Path | None,
        checkpoint_seconds: float,
        on_checkpoint: Callable[[], None] | None,
    ) -> None:
        self.trainer, self.path = trainer, None if out is None else Path(out)
        self.checkpoint_seconds, self.on_checkpoint = checkpoint_seconds, on_checkpoint
        self.saved_step, self.saved_at = -1, time.monotonic()

    @contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self.path is not None:
                self._open(self.path, resume, stack)
            elif resume:
                raise ValueError("resume needs out, the folder of the run")
            yield

    def _open(self, path: Path, resume: bool, stack: ExitStack) -> None:
        writes = self.trainer.ranks.rank == 0
        if writes:
            path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(path / ".lock", timeout=0))
            except Timeout:
                raise FileExistsError(f"another process is training in {path}") from None
        started = (path / storage.CHECKPOINT).exists()
        if started and not resume:
            raise FileExistsError(f"{path} already holds a run; resume it or use another folder")
        if started:
            self.trainer.load_state_dict(storage.load_checkpoint(path / storage.CHECKPOINT))
            self.saved_step = self.trainer.steps
        elif (path / storage.LOG).exists():
            raise FileExistsError(f"{path} holds a {storage.LOG} but no checkpoint to resume")
        self.trainer.ranks.largest(0)  # Every rank has looked before the first one writes.
        if writes:
            storage.rewind_log(path / storage.LOG, self.trainer.steps)
            self.save()

    def log(self, row: dict[str, float]) -> None:
        if self.path is not None and self.trainer.ranks.rank == 0:
            storage.append_log(self.path / storage.LOG, row)

    def save(self) -> None:
        if self.path is None or self.trainer.ranks.rank or self.saved_step == self.trainer.steps:
            return
        storage.save_checkpoint(self.path / storage.CHECKPOINT, self.trainer.state_dict())
        self.saved_step = self.trainer.steps
        if self.on_checkpoint is not None and self.trainer.steps:
            self.on_checkpoint()
        self.saved_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.checkpoint_seconds

    def last_checkpoint(self) -> str:
        if self.path is None or self.trainer.ranks.rank:
            return ""
        path = self.path / storage.CHECKPOINT
        return f" The last good checkpoint is {path}, at step {self.saved_step}."


def train(
    trainer: "BaseTrainer",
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
    with (
        _deferred_signals() as signals,
        tqdm(
            total=steps, initial=trainer.steps, unit="step", disable=hidden, mininterval=0.5
        ) as bar,
    ):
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
            last = stop or trainer.steps == steps
            if last or trainer.steps % log_every == 0:
                skipped = int(trainer.skipped_in_a_row)
                if skipped >= min(SKIPPED_STEPS_LIMIT, trainer.steps):
                    raise TrainingDiverged(
                        f"stopped at step {trainer.steps}: the last {skipped} steps were skipped "
                        f"because {_cause(real, unlogged[-1])}.{folder.last_checkpoint()}"
                    )
                rows.append(_summarise(trainer, unlogged))
                unlogged.clear()
                folder.log(rows[-1])
                shown = {
                    name: f"{rows[-1][name]:.3g}" for name in SHOWN_METRICS if name in rows[-1]
                }
                bar.set_postfix(shown, refresh=False)
                if last or (folder.is_due() and not skipped):
                    folder.save()
            if stop:
                signals.append(stop)
                bar.write(f"Stopped at step {trainer.steps}.{folder.last_checkpoint()}", sys.stderr)
                ranks.largest(0)  # torchrun kills every rank once one has gone.
                break
    return rows


def _summarise(trainer: "BaseTrainer", steps: list[Metrics]) -> dict[str, float]:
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


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM, listing them, and deliver the first on leaving."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _frame: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if in_main else ())
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
