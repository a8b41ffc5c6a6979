"""The default critic for images: a small convolutional network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._common.image_layout import has_channels_last

SURVEY = 2**18
REACH = 8.0
FULL_SIDE = 32
GRID = 4
WIDTHS = (16, 32, 32)


class Pixels(nn.Module):
    """Maps rows to images, channels first, in units that their values do not depend on."""

    def __init__(self, rows: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        survey = self._arrange(rows[:: max(1, rows.numel() // SURVEY // 4)]).transpose(0, 1)
        ordered = survey.flatten(1).sort(1).values.double()
        low, high = (ordered[:, round(q * (ordered.shape[1] - 1))] for q in (0.01, 0.99))
        spread = torch.where(high > low, high - low, ordered[:, -1] - ordered[:, 0]) / 4
        self.middle = nn.Buffer(((low + high) / 2).view(-1, 1, 1).to(rows))
        self.spread = nn.Buffer(spread.where(spread > 0, 1).view(-1, 1, 1).to(rows))

    def forward(self, rows: Tensor) -> Tensor:
        return ((self._arrange(rows) - self.middle) / self.spread).clamp_(-REACH, REACH).float()

    def _arrange(self, rows: Tensor) -> Tensor:
        if has_channels_last(self.shape):
            return rows.reshape(-1, *self.shape).permute(0, 3, 1, 2)
        return rows.reshape(len(rows), -1, *self.shape[-2:])


class ImageCritic(nn.Module):
    """Reads texture from its features' means, and layout from a coarse grid of them.

    It starts by giving zeros, so on equal laws early stopping returns no difference at all.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        # Large images are stepped through, not shrunk, which would hide blur and grain.
        strides = [max(1, side // FULL_SIDE) for side in shape[1:]]
        first, second, third = WIDTHS
        self.body = nn.Sequential(
            nn.Conv2d(2 * shape[0], first, 3, (strides[0], strides[1]), 1),
            nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(first, second, 3, 2, 1),
            nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(second, third, 3, 2, 1),
            nn.LeakyReLU(0.1, inplace=True),
        )
        self.head = nn.Linear(third * (1 + GRID**2), 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.to(torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        # Fine detail has little of an image's variance, and would be learned last.
        detail = images - functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        features = self.body(torch.cat([images / 2, 4 * detail], dim=1))
        grid = functional.adaptive_avg_pool2d(features, GRID)
        pooled = torch.cat([grid.mean((2, 3)), grid.flatten(1) / GRID**2], dim=1)
        return GRID * self.head(pooled).squeeze(1)
