"""The log density ratio of two sets of samples, by cross-fitted logistic critics."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fgan_ops

from .._common.checks import Samples, as_rows, require_one_layout
from .._common.devices import threads_for
from .._common.image_layout import image_shape
from .._common.precision import full_precision, plain_modes
from .._common.progress import with_progress
from .._common.seeding import seeded
from .column_views import Views
from .copies import without_copies
from .cross_fitting import (
    FEWEST_SAMPLES,
    FOLDS,
    LEARNING_RATE,
    MOST_STEPS,
    MOST_VALIDATION_ROWS,
    VALIDATION_SHARE,
    Split,
    draw,
    fit_with_early_stopping,
    splits,
)
from .image_critic import ImageCritic, Pixels
from .samples import TwoSets, coded_as, two_sets
from .table_critic import TableCritic


class Pace(NamedTuple):
    """How a kind of critic is trained. The counts of rows are for each side."""

    batch: int = 256
    lr: float = LEARNING_RATE
    most_steps: int = MOST_STEPS
    validation_rows: int = MOST_VALIDATION_ROWS


TABLE_PACE = Pace()
USER_PACE = Pace(lr=2e-3)  # A network of unknown depth takes gentler steps.
IMAGE_PACE = Pace(batch=16, lr=3e-3, most_steps=600, validation_rows=256)
SCORING_VALUES = 2**18


class LogDensityRatio(nn.Module):
    """A fitted log p/q. Call it on an array or tensor of samples, for one value each."""

    def __init__(self, prepare: nn.Module, critics: list[nn.Module], sets: TwoSets) -> None:
        super().__init__()
        self.prepare, self.critics = prepare, nn.ModuleList(critics)
        self.example = nn.Buffer(torch.zeros_like(sets.first[:1]))
        self.shape, self.codings = sets.shape, sets.codings

    @full_precision()
    def forward(self, samples: Samples) -> Tensor:
        samples = coded_as(self.codings, samples) if self.codings else samples
        rows = as_rows("samples", samples, at_least=1)
        if rows.shape[1] != self.example.shape[1]:
            raise ValueError(
                f"samples has width {rows.shape[1]}; the model was fitted on "
                f"width {self.example.shape[1]}"
            )
        require_one_layout(samples=np.shape(samples)[1:], p=self.shape)
        inputs = self.prepare(rows.to(self.example.device))
        return torch.stack([_score(critic, inputs) for critic in self.critics]).mean(0).to(rows)


class FittedRatio(NamedTuple):
    """The model, and each sample's log ratio by the critic that did not see it."""

    model: LogDensityRatio
    on_p: Tensor
    on_q: Tensor


def log_density_ratio(
    p: Samples, q: Samples, *, critic: nn.Module | None = None, seed: int = 0
) -> LogDensityRatio:
    """Fit log p(x)/q(x) to samples of each. `critic` is as in `estimate_divergence`."""
    return fit_ratio(p, q, critic, seed).model


def fit_ratio(p: Samples, q: Samples, critic: nn.Module | None, seed: int) -> FittedRatio:
    return fit_sets(without_copies(two_sets(p=p, q=q, at_least=FEWEST_SAMPLES)), critic, seed)


@plain_modes()
def fit_sets(sets: TwoSets, critic: nn.Module | None, seed: int) -> FittedRatio:
    pooled, images = torch.cat(sets[:2]), image_shape(sets.shape)
    prepare: nn.Module
    if critic is None:
        prepare = Pixels(pooled, sets.shape) if images else Views(pooled)
        pace = IMAGE_PACE if images else TABLE_PACE
    elif isinstance(critic, nn.Module) and list(critic.parameters()):
        prepare, pace = _AsGiven(sets.shape, next(critic.parameters()).dtype), USER_PACE
    else:
        raise TypeError(f"critic must be an nn.Module with parameters, not {critic!r}")

    def new_critic(p: Split, q: Split) -> nn.Module:
        if critic is not None:
            return copy.deepcopy(critic)
        if images:
            return ImageCritic(images)
        return TableCritic(p.train, q.train, lambda start: float(_validation_loss(start, p, q)))

    critics, on_p, on_q = [], [], []
    with seeded("ratio", seed, device=pooled.device):
        folds = zip(
            *(splits(prepare(side), pace.validation_rows) for side in sets[:2]), strict=True
        )
        for p, q in with_progress(folds, "fitting critics", FOLDS):
            critics.append(_fit(new_critic(p, q), p, q, pace))
            on_p.append(_score(critics[-1], p.test))
            on_q.append(_score(critics[-1], q.test))
    model = LogDensityRatio(prepare, critics, sets).eval()
    return FittedRatio(model, torch.cat(on_p).double(), torch.cat(on_q).double())


def held_out_scores(p: Tensor, q: Tensor, others: Tensor) -> Tensor:
    """The logits of `others`, by one critic of the shuffled images p and q."""

    def split(images: Tensor) -> Split:
        held = min(round(VALIDATION_SHARE * len(images)), IMAGE_PACE.validation_rows)
        return Split(images[held:], images[:held], others)

    return _score(_fit(ImageCritic(p.shape[1:]), split(p), split(q), IMAGE_PACE), others)


def _fit(critic: nn.Module, p: Split, q: Split, pace: Pace) -> nn.Module:
    def training_loss(model: nn.Module) -> Tensor:
        p_batch, q_batch = draw(p.train, pace.batch), draw(q.train, pace.batch)
        # One call, or batch normalisation would hide the very difference to be found.
        logits = model(torch.cat([p_batch, q_batch]))
        return fgan_ops.conjugate_loss(logits[: len(p_batch)], logits[len(p_batch) :], "js")

    batch = p.train[: pace.batch]
    is_small = isinstance(critic, TableCritic | ImageCritic)
    with threads_for(critic, batch.flatten(1) if is_small else batch):
        return fit_with_early_stopping(
            critic.to(batch.device),
            training_loss,
            lambda model: _validation_loss(model, p, q),
            pace.lr,
            pace.most_steps,
        )


def _validation_loss(critic: nn.Module, p: Split, q: Split) -> Tensor:
    return fgan_ops.conjugate_loss(_score(critic, p.validation), _score(critic, q.validation), "js")


def _score(critic: nn.Module, inputs: Tensor) -> Tensor:
    batches = inputs.split(min(4096, max(64, SCORING_VALUES // inputs[0].numel())))
    logits = torch.cat([critic(batch) for batch in batches])
    if logits.numel() != len(inputs):
        raise ValueError(f"critic must give one logit a sample, not shape {tuple(logits.shape)}")
    return logits.flatten()


class _AsGiven(nn.Module):
    """Rows back in the samples' own shape, for a user's critic."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(shape), dtype

    def forward(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, *self.shape).to(self.dtype)
