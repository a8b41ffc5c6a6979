"""Folders of images as people keep them."""

import os
import statistics
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from tqdm.auto import tqdm

from .._common.files import CHECKPOINT, LOG, RUN_CONFIG

SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pgm", ".ppm", ".pbm", ".tga", ".jp2", ".heic", ".heif"),
}
# For each EXIF orientation, what sets the picture upright.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
HIDDEN_FOLDERS = (".", "__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")
LARGEST_DEFAULT_SIZE = 64
SIZE_SURVEY = 100
MEMORY_LIMIT = 2**30


class BrokenImages(ValueError):
    """Names each file that could not be decoded."""


class ImageFolder:
    """The images below a folder, as uint8 tensors of one shape, decoded when asked for.

    `shape` is (channels, height, width). By default it is square, with side `size` or else the
    files' usual short side up to 64, and grey only if every file is.
    """

    def __init__(
        self, root: Path, size: int | None = None, shape: Sequence[int] | None = None
    ) -> None:
        self.files = sorted(_find_images(root))
        if not self.files:
            raise ValueError(f"{root} holds neither images nor idx files")
        if shape is None:
            if size is None:
                survey = self.files[:: max(1, len(self.files) // SIZE_SURVEY)]
                sides = [min(image.size) for image in _headers(survey)] or [LARGEST_DEFAULT_SIZE]
                size = min(statistics.median_low(sides), LARGEST_DEFAULT_SIZE)
            shape = (1 if all(map(_is_grey, _headers(self.files))) else 3, size, size)
        self.shape = (len(self.files), *shape)
        self._decoded: Tensor | None = None
        folders = [file.relative_to(root).parts[:-1] for file in self.files]
        self.class_of_file = [parts[0] for parts in folders] if all(folders) else None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        if self._decoded is not None:
            return self._decoded[rows]
        return self._decode([self.files[row] for row in rows], progress=False)

    def preload(self) -> None:
        """Decode everything once if it fits in memory, which also finds broken files early."""
        if np.prod(self.shape) <= MEMORY_LIMIT:
            self._decoded = self._decode(self.files, progress=True)

    def name_broken_images(self) -> None:
        self._decode_each(self.files, lambda _index, _pixels: None, progress=True)

    def _decode(self, files: list[Path], progress: bool) -> Tensor:
        images = np.empty((len(files), *self.shape[1:]), np.uint8)
        self._decode_each(files, images.__setitem__, progress)
        return torch.from_numpy(images)

    def _decode_each(
        self, files: list[Path], keep: Callable[[int, np.ndarray], None], progress: bool
    ) -> None:
        def decode(index: int) -> str | None:
            try:
                keep(index, read_image(files[index], self.shape[1:]))
            except ValueError as error:
                return str(error)
            return None

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = pool.map(decode, range(len(files)))
            bar = tqdm(results, "reading", len(files), leave=False, delay=1, disable=not progress)
            if broken := [message for message in bar if message]:
                raise BrokenImages("\n".join(broken))


def read_image(path: Path, shape: Sequence[int]) -> np.ndarray:
    """Upright, on white, scaled and centre-cropped to `shape` (channels, height, width)."""
    channels, height, width = shape
    with _opened(path) as file:
        file.draft(None, (2 * max(height, width),) * 2)  # JPEG decodes faster at a fraction.
        image = _upright(file)
        if image.mode.startswith("I") or image.mode == "F":
            image = _to_8_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` writes every tag again, and fails on any that is malformed."""
    image.load()  # Loading already turns a TIFF, and drops its tag.
    try:
        return image.transpose(TURNS[image.getexif()[ExifTags.Base.Orientation]])
    except (KeyError, SyntaxError, struct.error):  # No orientation, or no readable EXIF.
        return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to 255 instead of scaling them."""
    stored = np.asarray(image, np.float32)
    pixels = stored * (255 if image.mode == "F" else 1 / 257)
    if not 0 <= pixels.min() <= pixels.max() < 255.5:
        raise ValueError("its values are neither 16-bit nor between 0 and 1")
    pixels[stored == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(pixels.round().astype(np.uint8))


def _find_images(root: Path) -> Iterator[Path]:
    """Passes over hidden files, and over runs kept among the data: their grids are no data."""

    def refuse(error: OSError) -> None:
        raise ValueError(f"cannot read the folder {error.filename} ({error.strerror})") from error

    seen = set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        real_path = os.path.realpath(folder)
        is_run = RUN_CONFIG in names and (CHECKPOINT in names or LOG in names)
        if is_run or real_path in seen:
            folders.clear()
            continue
        seen.add(real_path)
        folders[:] = sorted(name for name in folders if not name.startswith(HIDDEN_FOLDERS))
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in SUFFIXES)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}; repair or remove it ({error})") from error


def _headers(files: list[Path]) -> Iterator[Image.Image]:
    """Broken files are passed over here, to be named together when they are decoded."""
    for path in files:
        with suppress(ValueError), _opened(path) as image:
            yield image


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and image.mode != "P"
