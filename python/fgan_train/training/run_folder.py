"""The folder in which `fit` keeps its checkpoint and log. Only the first rank writes."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from .._common.files import CHECKPOINT, LOG
from .checkpoints import load_checkpoint, save_checkpoint
from .log import append_log, rewind_log
from .processes import Ranks


class Saveable(Protocol):
    steps: int
    ranks: Ranks

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out of a run. One that holds the lock may take it again."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock", timeout=0, is_singleton=True).acquire()
    except Timeout:
        raise FileExistsError(f"another process is training in {folder}") from None
    with held:
        yield


class RunFolder:
    """With `out` None, nothing is read or written."""

    def __init__(
        self,
        trainer: Saveable,
        out: str | Path | None,
        checkpoint_seconds: float,
        on_checkpoint: Callable[[], object] | None,
    ) -> None:
        self.trainer, self.path = trainer, Path(out or "")
        self.reads = out is not None
        self.writes = self.reads and trainer.ranks.rank == 0
        self.checkpoint_seconds, self.on_checkpoint = checkpoint_seconds, on_checkpoint
        self.saved_step, self.saved_at = -1, time.monotonic()

    @contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self.writes:
                stack.enter_context(locked(self.path))
            if self.reads:
                self._load(resume)
                self.trainer.ranks.wait()  # Every rank has looked before the first one writes.
            if self.writes:
                rewind_log(self.path / LOG, self.trainer.steps)
            yield

    def _load(self, resume: bool) -> None:
        path = self.path
        if (path / CHECKPOINT).exists():
            if not resume:
                raise FileExistsError(f"{path} already holds a run; resume it or use a new folder")
            self.trainer.load_state_dict(load_checkpoint(path / CHECKPOINT))
            self.saved_step = self.trainer.steps
        elif (path / LOG).exists():
            raise FileExistsError(f"{path} holds a {LOG} but no checkpoint to resume")

    def log(self, row: dict[str, float]) -> None:
        if self.writes:
            append_log(self.path / LOG, row)

    def save(self) -> None:
        if not self.writes or self.saved_step == self.trainer.steps:
            return
        save_checkpoint(self.path / CHECKPOINT, self.trainer.state_dict())
        self.saved_step = self.trainer.steps
        if self.on_checkpoint is not None and self.trainer.steps:
            self.on_checkpoint()
        self.saved_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.checkpoint_seconds

    def last_checkpoint(self) -> str:
        if not self.writes:
            return ""
        return f" The last good checkpoint is {self.path / CHECKPOINT}, at step {self.saved_step}."
