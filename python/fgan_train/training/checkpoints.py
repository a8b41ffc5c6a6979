"""The format of checkpoint.pt."""

import pickle
from pathlib import Path
from typing import Any

import torch

from .._common.files import atomic_write

FORMAT_VERSION = 1


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **state}, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is damaged, or is not a checkpoint") from error
    require_version(path, state.get("format_version") if isinstance(state, dict) else None)
    return state


def require_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}; this release reads version {FORMAT_VERSION}"
        )
