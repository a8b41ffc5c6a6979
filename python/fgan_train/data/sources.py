"""What the commands read: a folder of idx files, a folder of images, or a .npy file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from .encoding import Encoding, choose_encoding
from .idx import find_idx_images, read_labelled_images
from .image_folders import ImageFolder


@dataclass
class Source(Dataset[Any]):
    """Samples left on disk where they are many, and encoded a batch at a time."""

    stored: np.ndarray | ImageFolder
    encoding: Encoding
    labels: np.ndarray | None = None
    classes: Sequence[str] = ()
    is_array: bool = False
    held_out: "Source | None" = None

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def is_image_folder(self) -> bool:
        return isinstance(self.stored, ImageFolder)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        samples = self.read(rows)
        if self.labels is None:
            return list(samples)
        return list(zip(samples, self.labels[rows].tolist(), strict=True))

    def read(self, rows: Sequence[int]) -> Tensor:
        return self.encoding.encode(self._stored_rows(rows))

    def read_in_own_units(self, rows: Sequence[int]) -> Tensor:
        return self.encoding.arrange(self._stored_rows(rows))

    def _stored_rows(self, rows: Sequence[int]) -> Tensor:
        stored = self.stored[list(rows)]
        if isinstance(stored, Tensor):
            return stored
        return torch.from_numpy(stored.astype(np.result_type(stored.dtype, np.float32).type))

    def choose(self, count: int, seed: int = 0) -> list[int]:
        """Up to `count` rows at random: files are often sorted by class."""
        return np.random.default_rng(seed).permutation(len(self))[:count].tolist()


def open_source(
    path: Path, *, size: int | None = None, image_shape: Sequence[int] | None = None
) -> Source:
    """`size` or `image_shape` says what the files of an image folder are scaled to."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_file():
        source = _open_array(path)
    elif idx_files := find_idx_images(path):
        source, *tests = (_byte_images(*read_labelled_images(file)) for file in idx_files)
        source.held_out = tests[0] if tests else None
    else:
        folder = ImageFolder(path, size, image_shape)
        source = _byte_images(folder, folder.class_of_file)
    if size is not None and source.encoding.shape[1:] != (size, size):
        raise ValueError(f"only a folder of images can be resized, and {path} is not one")
    if len(source) < 2:
        raise ValueError(f"{path} has too few samples: {len(source)}, and at least 2 are needed")
    return source


def _byte_images(images: np.ndarray | ImageFolder, class_of_image: ArrayLike | None) -> Source:
    source = Source(images, Encoding(list(images.shape[1:]), True, False, [0.0], [255.0]))
    if class_of_image is not None:
        classes, source.labels = np.unique(class_of_image, return_inverse=True)
        source.classes = [str(name) for name in classes]
    return source


def _open_array(path: Path) -> Source:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"{path} is neither a folder nor a .npy file of numbers ({error})"
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(f"{path} must hold rows of real numbers, not {array.dtype} {array.shape}")
    return Source(array, choose_encoding(path, array), is_array=True)
