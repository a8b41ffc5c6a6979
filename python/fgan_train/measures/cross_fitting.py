"""Cross-fitting with early stopping: every sample is scored by a critic that never saw it."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._common.devices import to_device

FOLDS = 5
FEWEST_SAMPLES = 20
VALIDATION_SHARE = 0.2
MOST_VALIDATION_ROWS = 8192
MOST_STEPS = 2000
STEPS_PER_CHECK = 25
PATIENCE = 8
LEAST_GAIN = 1e-4
LEARNING_RATE = 1e-2


class Split(NamedTuple):
    train: Tensor
    validation: Tensor
    test: Tensor


def splits(rows: Tensor, most_held: int = MOST_VALIDATION_ROWS) -> Iterator[Split]:
    """The test parts are disjoint, and cover all the rows."""
    folds = torch.randperm(len(rows)).tensor_split(FOLDS)
    for index, test in enumerate(folds):
        rest = torch.cat(folds[index + 1 :] + folds[:index])
        held = min(round(VALIDATION_SHARE * len(rest)), most_held)
        yield Split(rows[rest[held:]], rows[rest[:held]], rows[test])


def draw(rows: Tensor, count: int) -> Tensor:
    """A batch without repeats, at a cost that does not grow with `rows`, which are shuffled."""
    if len(rows) <= count:
        return rows
    stride = len(rows) // count
    places = torch.arange(count) * stride + torch.randint(stride, (count,))
    return rows[to_device((places + torch.randint(len(rows), ())) % len(rows), rows.device)]


def fit_with_early_stopping(
    critic: nn.Module,
    training_loss: Callable[[nn.Module], Tensor],
    validation_loss: Callable[[nn.Module], Tensor],
    lr: float = LEARNING_RATE,
    most_steps: int = MOST_STEPS,
) -> nn.Module:
    """The moving average of `critic` at its best on the validation rows, the start included."""
    optimizer = torch.optim.Adam(critic.train().parameters(), lr, fused=True)
    average = copy.deepcopy(critic).eval()
    best, best_check = copy.deepcopy(average), 0
    with torch.no_grad():
        best_loss = validation_loss(best).nan_to_num(torch.inf)
    for check in range(1, most_steps // STEPS_PER_CHECK + 1):
        for step in range(1, STEPS_PER_CHECK + 1):
            optimizer.zero_grad()
            with torch.enable_grad():
                training_loss(critic).backward()
            nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
            optimizer.step()
            if step % 5 == 0:
                _follow(average, critic, 1.0 if (check, step) == (1, 5) else 0.1)
        with torch.no_grad():
            loss = validation_loss(average)
        if loss < best_loss:
            best_check = check if loss < best_loss - LEAST_GAIN else best_check
            best, best_loss = copy.deepcopy(average), loss
        if check - best_check >= PATIENCE:
            break
    return best.requires_grad_(False)


@torch.no_grad()
def _follow(average: nn.Module, critic: nn.Module, weight: float) -> None:
    """torch's `AveragedModel` copies its count to the device each time, and so waits for it."""
    for mean, parameter in zip(average.parameters(), critic.parameters(), strict=True):
        mean.lerp_(parameter, weight)
    for kept, buffer in zip(average.buffers(), critic.buffers(), strict=True):
        kept.copy_(buffer)
