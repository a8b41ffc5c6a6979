"""The names of a run's files, and writing a file safely against a kill at any moment."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

CHECKPOINT = "checkpoint.pt"
LOG = "log.csv"
RUN_CONFIG = "run.json"


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that is either whole or as it was before."""
    content = io.BytesIO()  # Given the file itself, torch and NumPy hide why a write failed.
    yield content
    partial = path.with_name(f".{path.name}.partial")
    with naming_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.getbuffer())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
