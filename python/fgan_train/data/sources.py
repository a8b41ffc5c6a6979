"""What the commands read: a folder of idx files, a folder of images, a table or an array."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from .._common.columns import NAMES_ITS_ROWS, array_columns, describe, frame_columns
from .column_laws import TableEncoding
from .encoding import Encoding, choose_encoding
from .idx import find_idx_images, read_labelled_images
from .image_folders import ImageFolder
from .table_files import is_table, read_table

MOST_VALUES_FOR_LAWS = 2**25


@dataclass
class Source(Dataset[Any]):
    """Samples left on disk where they are many, and encoded a batch at a time."""

    stored: np.ndarray | ImageFolder
    encoding: Encoding
    labels: np.ndarray | None = None
    classes: Sequence[str] = ()
    is_array: bool = False
    held_out: "Source | None" = None
    left_out: dict[str, str] = field(default_factory=dict)  # A table's columns, with the reasons.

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
    if is_table(path):
        source = open_table(path)
    elif path.is_file():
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


def open_table(path: Path, encoding: TableEncoding | None = None) -> Source:
    """A CSV, TSV or Parquet file, in a run's `encoding` or else in its own."""
    if not is_table(path):
        raise ValueError(f"{path} is no CSV, TSV or Parquet table")
    columns, left_out = frame_columns(str(path), read_table(path))
    if encoding is None:
        left_out |= {column.name: NAMES_ITS_ROWS for column in columns if column.names_its_rows}
        if not (columns := [column for column in columns if column.name not in left_out]):
            raise ValueError(f"{path} has no column to learn; {describe(left_out)}")
        encoding = TableEncoding.fit(columns, [len(columns)])
    return Source(encoding.stored(columns), encoding, left_out=left_out)


def table_encoding(source: Source) -> TableEncoding:
    """Of an array. One that may not fit in memory is judged by a part of its rows."""
    shape = source.encoding.stored_shape
    rows = sorted(source.choose(MOST_VALUES_FOR_LAWS // max(8, sum(shape))))
    return TableEncoding.fit(array_columns(np.asarray(source.stored[rows])), shape)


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
            f"{path} is no folder, CSV, TSV or Parquet table, or .npy file of numbers ({error})"
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(f"{path} must hold rows of real numbers, not {array.dtype} {array.shape}")
    return Source(array, choose_encoding(path, array), is_array=True)
