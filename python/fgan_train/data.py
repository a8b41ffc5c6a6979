"""What the commands read: a folder of idx files, a folder of images, or a .npy file."""

import gzip
import zlib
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
from .images import ImageFolder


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
    elif idx_files := _idx_image_files(path):
        source = _open_idx_folder(path, idx_files)
    else:
        folder = ImageFolder(path, size, image_shape)
        source = _byte_images(folder, folder.class_of_file)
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
    images, labels = read_idx(path), None
    pattern = path.name.split("images")[0] + "labels*idx1*"
    # Some unpackers make a folder of the same name beside each file.
    if file := min(filter(Path.is_file, path.parent.glob(pattern)), default=None):
        labels = read_idx(file)
        if len(labels) != len(images):
            raise ValueError(f"{file} has {len(labels)} labels for {len(images)} images")
    return _byte_images(images, labels)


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
