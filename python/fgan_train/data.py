"""What the commands read: a folder of idx files, a folder of images, or a .npy file."""

import gzip
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .images import ImageFolder

CHUNK_VALUES = 2**22


@dataclass
class Encoding:
    """How stored samples map to the networks': images to (channels, height, width) in [0, 1],
    anything else to standardised columns. A stored value is `offset + scale * encoded`."""

    stored_shape: list[int]
    is_image: bool
    channels_last: bool
    offset: list[float]
    scale: list[float]

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.stored_shape
        if not self.is_image:
            return (math.prod(stored),)
        if len(stored) == 2:
            return (1, *stored)
        return (stored[2], *stored[:2]) if self.channels_last else tuple(stored)

    def encode(self, stored: Tensor) -> Tensor:
        # Columns far from zero need float64 until they are centred.
        rows = stored.reshape(len(stored), -1).to(torch.float32 if self.is_image else torch.float64)
        offset, scale = rows.new_tensor(self.offset), rows.new_tensor(self.scale)
        rows = ((rows - offset) / scale.where(scale > 0, 1)).float()
        if self.channels_last:
            return rows.view(-1, *self.stored_shape).permute(0, 3, 1, 2)
        return rows.reshape(-1, *self.shape)

    def decode(self, encoded: Tensor) -> Tensor:
        encoded = encoded.permute(0, 2, 3, 1) if self.channels_last else encoded
        rows = encoded.reshape(len(encoded), -1).to(
            torch.float32 if self.is_image else torch.float64
        )
        rows = rows.new_tensor(self.offset) + rows.new_tensor(self.scale) * rows
        return rows.reshape(-1, *self.stored_shape)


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

    def read_stored(self, rows: Sequence[int]) -> Tensor:
        stored = self.stored[list(rows)]
        if isinstance(stored, Tensor):
            return stored
        return torch.from_numpy(stored.astype(np.result_type(stored.dtype, np.float32).type))

    def read(self, rows: Sequence[int]) -> Tensor:
        return self.encoding.encode(self.read_stored(rows))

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
    elif idx_files := _idx_image_files(path):
        source = _open_idx_folder(path, idx_files)
    else:
        source = _open_images(ImageFolder(path, size, image_shape))
    if size is not None and source.encoding.shape[1:] != (size, size):
        raise ValueError(f"only a folder of images can be resized, and {path} is not one")
    if len(source) < 2:
        raise ValueError(f"{path} has too few samples: {len(source)}, and at least 2 are needed")
    return source


def read_idx(path: Path) -> np.ndarray:
    """An idx file of bytes, such as MNIST's, gzipped or not."""
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        if content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an idx file of bytes does")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (ValueError, IndexError, EOFError, OSError, zlib.error) as error:
        raise ValueError(f"cannot read the idx file {path}: {error}") from error


def _idx_image_files(folder: Path) -> list[Path]:
    found = [*folder.glob("[!.]*idx3[-.]ubyte*"), *folder.glob("*/raw/[!.]*idx3[-.]ubyte*")]
    return sorted(file for file in found if file.is_file())


def _open_idx_folder(folder: Path, files: list[Path]) -> Source:
    tests = [file for file in files if "t10k" in file.name or "test" in file.name]
    trains = [file for file in files if file not in tests] or tests
    if len({str(file).removesuffix(".gz").replace(".", "-") for file in trains}) > 1:
        raise ValueError(f"{folder} holds several sets of idx images; keep one set to a folder")
    source = _open_idx(trains[0])
    source.held_out = _open_idx(tests[0]) if tests and trains is not tests else None
    return source


def _open_idx(path: Path) -> Source:
    images = read_idx(path)
    source = Source(images, Encoding(list(images.shape[1:]), True, False, [0.0], [255.0]))
    label_files = sorted(path.parent.glob(path.name.split("images")[0] + "labels*idx1*"))
    if label_files:
        labels = read_idx(label_files[0])
        if len(labels) != len(images):
            raise ValueError(f"{label_files[0]} has {len(labels)} labels for {len(images)} images")
        _set_labels(source, labels)
    return source


def _open_images(folder: ImageFolder) -> Source:
    source = Source(folder, Encoding(list(folder.shape[1:]), True, False, [0.0], [255.0]))
    if folder.class_of_file is not None:
        _set_labels(source, folder.class_of_file)
    return source


def _set_labels(source: Source, names: Any) -> None:
    classes, source.labels = np.unique(names, return_inverse=True)
    source.classes = [str(name) for name in classes]


def _open_array(path: Path) -> Source:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"{path} is neither a folder nor a .npy file of numbers ({error})"
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(f"{path} must hold rows of real numbers, not {array.dtype} {array.shape}")
    return Source(array, _survey(path, array), is_array=True)


def _survey(path: Path, array: np.ndarray) -> Encoding:
    """Choose an array's encoding in one pass, in chunks, as it may be larger than memory."""
    shape, width = list(array.shape[1:]), math.prod(array.shape[1:])
    first = array[:1].reshape(width).astype(np.float64)
    total, squares, low, high = np.zeros(width), np.zeros(width), math.inf, -math.inf
    chunk = max(1, CHUNK_VALUES // width)
    for start in range(0, len(array), chunk):
        rows = array[start : start + chunk].reshape(-1, width).astype(np.float64)
        if not (finite := np.isfinite(rows).all(1)).all():
            raise ValueError(f"{path} has NaN or infinite values in row {start + finite.argmin()}")
        low, high = min(low, rows.min()), max(high, rows.max())
        rows -= first
        total += rows.sum(0)
        squares += np.square(rows).sum(0)

    channels_last = len(shape) == 3 and shape[0] not in (1, 3) and shape[2] <= 4
    pixels = shape[:2] if channels_last else shape[-2:]
    if len(shape) in (2, 3) and min(pixels) >= 8:
        usual = [(0, 255)] if array.dtype == np.uint8 and high > 1 else [(0, 1), (-1, 1)]
        low, high = next(((a, b) for a, b in usual if a <= low and high <= b), (low, high))
        return Encoding(shape, True, channels_last, [float(low)], [float(high - low)])
    mean = total / len(array)
    deviation = np.sqrt(np.maximum(squares / len(array) - mean**2, 0))
    return Encoding(shape, False, False, (first + mean).tolist(), deviation.tolist())
