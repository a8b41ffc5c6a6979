"""Pictures that need only Pillow: grids of images, and scatter plots."""

import math
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ._common.files import atomic_write

PANEL = 360
COLOURS = ("#1f77b4", "#d95f02")
# By title: the data, and the samples that are drawn over it.
Panels = dict[str, tuple[Tensor | None, Tensor | None]]


def image_grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """Tile (count, channels, height, width) images in [0, 1], showing one channel or three."""
    images = images[:, :3] if images.shape[1] >= 3 else images[:, :1]
    count, channels, height, width = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    tiles = torch.zeros(math.ceil(count / columns) * columns, channels, height, width)
    tiles[:count] = images
    grid = tiles.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return Image.fromarray((grid.squeeze(2).clamp(0, 1) * 255).round().byte().numpy())


def scatter(panels: Panels) -> Image.Image:
    """The first two columns of each panel's rows, side by side on the axes of the first rows.

    A single column is spread out upwards in the order of its rows.
    """
    layers = [
        (index, colour, _two_columns(rows.double().reshape(len(rows), -1)))
        for index, pair in enumerate(panels.values())
        for colour, rows in zip(COLOURS, pair, strict=True)
        if rows is not None
    ]
    first = layers[0][2]
    low, high = first.quantile(first.new_tensor([0.002, 0.998]), dim=0)
    middle, span = (low + high) / 2, 1.3 * (high - low).where(high > low, 1)
    picture = Image.new("RGB", (PANEL * len(panels), PANEL), "white")
    draw = ImageDraw.Draw(picture)
    for index, colour, rows in layers:
        places = (rows - middle) / span
        for x, y in places[(places.abs() < 0.5).all(1)].tolist():
            x, y = PANEL * (index + 0.5 + x), PANEL * (0.5 - y)
            draw.ellipse((x - 1, y - 1, x + 1, y + 1), colour)
    for index, title in enumerate(panels):
        draw.rectangle((PANEL * index, 0, PANEL * (index + 1) - 1, PANEL - 1), outline="grey")
        draw.text((PANEL * index + 8, 6), title, "black")
    return picture


def save_png(picture: Image.Image, path: Path) -> None:
    with atomic_write(path) as file:
        picture.save(file, "PNG")


def _two_columns(rows: Tensor) -> Tensor:
    return torch.column_stack([rows[:, :2], torch.linspace(0, 1, len(rows))])[:, :2]
