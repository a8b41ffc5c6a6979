"""The paper's networks, and one for tables. Given `classes`, each is conditional on a label."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

LABEL_FEATURES = 32
SMALLEST_DCGAN_IMAGE = 8
# The modules of torch.nn whose layers take each sample alone, unless told to work along it.
PER_SAMPLE_FAMILIES = {
    f"torch.nn.modules.{name}"
    for name in (
        *("activation", "conv", "dropout", "flatten", "instancenorm", "linear"),
        *("normalization", "padding", "pixelshuffle", "pooling", "upsampling"),
    )
}


def treats_samples_alone(layer: nn.Module) -> bool:
    """Whether no sample's output can depend on another's. An unknown layer might mix them."""
    if hasattr(layer, "independent_samples"):
        return bool(layer.independent_samples)
    kind = type_before_parametrizations(layer)
    if kind is nn.Sequential:
        return all(map(treats_samples_alone, layer.children()))
    if kind is nn.MultiheadAttention:
        return False
    axis = getattr(layer, "dim", getattr(layer, "start_dim", 1))
    return kind.__module__ in PER_SAMPLE_FAMILIES and axis in (1, 2, 3)


class Generator(nn.Module):
    """Maps latents, and labels if `classes` > 0, through `body` to samples of `shape`."""

    def __init__(self, body: nn.Module, shape: Sequence[int], classes: int, image: bool) -> None:
        super().__init__()
        self.body, self.shape, self.image = body, tuple(shape), image
        self.embedding = nn.Embedding(classes, LABEL_FEATURES) if classes else None

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.embedding is not None and labels is not None:
            latents = torch.cat([latents, self.embedding(_as_indices(labels))], dim=1)
        elif self.embedding is not None or labels is not None:
            raise ValueError("give both classes to the generator and conditional=True, or neither")
        output = self.body(latents).to(latents.dtype)
        if output.dim() == 4:  # Convolutions round the size up.
            output = output[..., : self.shape[-2], : self.shape[-1]]
        output = output.reshape(len(latents), *self.shape)
        return output.sigmoid() if self.image else output


class Critic(nn.Module):
    """Gives `outputs` numbers a sample. With `classes`, each label has its own last layer."""

    def __init__(self, body: nn.Module, features: int, classes: int, outputs: int) -> None:
        super().__init__()
        self.body, self.classes = body, classes
        self.head = nn.Linear(features, max(classes, 1) * outputs)

    @cached_property
    def independent_samples(self) -> bool:
        return treats_samples_alone(self.body)

    def forward(self, samples: Tensor, labels: Tensor | None = None) -> Tensor:
        output = self.head(self.body(samples))
        if labels is None or not self.classes:
            return output
        by_class = output.unflatten(1, (self.classes, -1))
        return by_class.take_along_dim(_as_indices(labels).view(-1, 1, 1), dim=1).squeeze(1)


class Gaussian(nn.Module):
    """The generator mu + sigma z of the paper's mixture experiment."""

    def __init__(self, mu: float = 0.0, sigma: float = 1.0) -> None:
        super().__init__()
        self.mu = nn.Parameter(torch.tensor(mu))
        self.sigma = nn.Parameter(torch.tensor(sigma))

    def forward(self, latents: Tensor) -> Tensor:
        return self.mu + self.sigma * latents


def mlp_generator(
    shape: Sequence[int],
    latent: int = 100,
    widths: Sequence[int] = (256, 512),
    *,
    classes: int = 0,
    image: bool = True,
) -> Generator:
    """Linear layers with ReLU; with `image`, batch normalisation and a final sigmoid too.

    Other data goes without: the noise of batch statistics would stand in for its fine spread.
    """
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([_generator_inputs(latent, classes), *widths]):
        layers.append(nn.Linear(inputs, outputs, bias=not image))
        layers += [nn.BatchNorm1d(outputs), nn.ReLU()] if image else [nn.ReLU()]
    body = nn.Sequential(*layers, nn.Linear(widths[-1], math.prod(shape)))
    return Generator(body, shape, classes, image)


def residual_generator(
    shape: Sequence[int], latent: int, width: int = 128, *, blocks: int = 5, classes: int = 0
) -> Generator:
    """For tables. It starts from one latent for each column, and each block corrects the row.

    So it need not learn to make noise, and later blocks can sharpen what earlier ones made.
    """
    body = _Corrections(_generator_inputs(latent, classes), math.prod(shape), width, blocks)
    return Generator(body, shape, classes, image=False)


def mlp_critic(
    shape: Sequence[int],
    widths: Sequence[int] = (240, 240),
    *,
    classes: int = 0,
    outputs: int = 1,
    activation: Callable[[], nn.Module] = nn.ELU,
) -> Critic:
    """Linear layers with `activation` between. The mixture's is (64, 64) with tanh."""
    layers: list[nn.Module] = [nn.Flatten()] if len(shape) > 1 else []
    for inputs, width in pairwise([math.prod(shape), *widths]):
        layers += [nn.Linear(inputs, width), activation()]
    return Critic(nn.Sequential(*layers), widths[-1], classes, outputs)


def dcgan_generator(
    shape: Sequence[int], latent: int = 100, width: int = 32, *, classes: int = 0
) -> Generator:
    """DCGAN for images of `shape` (channels, height, width), from 8 pixels a side up."""
    channels = _stage_channels(shape, width)[::-1]
    start = [channels[0], *(math.ceil(side / 2 ** len(channels)) for side in shape[1:])]
    layers: list[nn.Module] = [
        nn.Linear(_generator_inputs(latent, classes), math.prod(start), bias=False),
        _UnflattenPixels(1, start),
    ]
    for inputs, outputs in pairwise([*channels, shape[0]]):
        layers += [
            nn.BatchNorm2d(inputs),
            nn.ReLU(),
            nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=outputs == shape[0]),
        ]
    return Generator(_dcgan_body(layers), shape, classes, image=True)


def dcgan_critic(
    shape: Sequence[int],
    width: int = 32,
    *,
    classes: int = 0,
    outputs: int = 1,
    batch_norm: bool = True,
) -> Critic:
    """Strided convolutions with batch normalisation and ELU, then one linear layer."""
    channels = _stage_channels(shape, width)
    layers: list[nn.Module] = []
    for stage, (inputs, features) in enumerate(pairwise([shape[0], *channels])):
        normalised = batch_norm and stage > 0
        layers.append(nn.Conv2d(inputs, features, 4, 2, 1, bias=not normalised))
        layers += [nn.BatchNorm2d(features), nn.ELU()] if normalised else [nn.ELU()]
    pixels = math.prod(side >> len(channels) for side in shape[1:])
    return Critic(_dcgan_body([*layers, _FlattenPixels()]), channels[-1] * pixels, classes, outputs)


class _Corrections(nn.Module):
    def __init__(self, inputs: int, columns: int, width: int, blocks: int) -> None:
        super().__init__()
        self.columns = columns
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(columns + inputs, width), nn.ReLU(), nn.Linear(width, columns))
            for _ in range(blocks)
        )

    def forward(self, latents: Tensor) -> Tensor:
        rows = nn.functional.pad(latents, (0, self.columns - latents.shape[1]))  # Or cut.
        for block in self.blocks:
            rows = rows + block(torch.cat([rows, latents], dim=1))
        return rows


class _FlattenPixels(nn.Flatten):
    """Channels last, so that the gradient comes back in the layout that the activations have."""

    independent_samples = True

    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1).flatten(1)


class _UnflattenPixels(nn.Unflatten):
    def forward(self, input: Tensor) -> Tensor:
        channels, height, width = self.unflattened_size
        return input.view(-1, height, width, channels).permute(0, 3, 1, 2)


def _as_indices(labels: Tensor) -> Tensor:
    """Integers of any width. Floats stay, to be refused instead of rounded."""
    return labels if labels.is_floating_point() else labels.long()


def _generator_inputs(latent: int, classes: int) -> int:
    return latent + (LABEL_FEATURES if classes else 0)


def _stage_channels(shape: Sequence[int], width: int) -> list[int]:
    """Channels after each halving of the image, until its short side is 4 to 7 pixels."""
    if len(shape) != 3 or min(shape[1:]) < SMALLEST_DCGAN_IMAGE:
        raise ValueError(
            f"DCGAN needs images of at least {SMALLEST_DCGAN_IMAGE} pixels a side, "
            f"as (channels, height, width); got shape {tuple(shape)}"
        )
    halvings = (min(shape[1:]) // 4).bit_length() - 1
    return [width * min(2**stage, 8) for stage in range(halvings)]


def _dcgan_body(layers: list[nn.Module]) -> nn.Module:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            # oneDNN and cuDNN are fastest channels-last, and activations follow the weights.
            weight = nn.init.normal_(layer.weight, std=0.02)
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return nn.Sequential(*layers)
