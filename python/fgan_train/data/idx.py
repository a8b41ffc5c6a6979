"""Folders of idx files, as MNIST comes."""

import gzip
import zlib
from pathlib import Path

import numpy as np


def find_idx_images(folder: Path) -> list[Path]:
    """The file of training images, then that of test images if there is one. May be empty."""
    found = [*folder.glob("[!.]*idx3[-.]ubyte*"), *folder.glob("*/raw/[!.]*idx3[-.]ubyte*")]
    files = sorted(filter(Path.is_file, found))
    tests = [file for file in files if "t10k" in file.name or "test" in file.name]
    trains = [file for file in files if file not in tests]
    if len({str(file).removesuffix(".gz").replace(".", "-") for file in trains or tests}) > 1:
        raise ValueError(f"{folder} holds several sets of idx images; keep one set to a folder")
    return trains[:1] + tests[:1]


def read_labelled_images(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    images, labels = read_idx(path), None
    pattern = path.name.split("images")[0] + "labels*idx1*"
    # Some unpackers make a folder of the same name beside each file.
    if file := min(filter(Path.is_file, path.parent.glob(pattern)), default=None):
        labels = read_idx(file)
        if len(labels) != len(images):
            raise ValueError(f"{file} has {len(labels)} labels for {len(images)} images")
    return images, labels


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
