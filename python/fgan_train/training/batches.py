"""An endless stream of batches that can start again from any position."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from .._common.devices import to_device
from .._common.seeding import derive_seed, seeded

Data = Tensor | ArrayLike | tuple[Tensor, Tensor] | Dataset[Any] | DataLoader[Any]


class Position(NamedTuple):
    """The next batch to draw."""

    epoch: int = 0
    batch: int = 0


def stream_batches(
    data: Data, start: Position, *, batch_size: int, seed: int, rank: int = 0, ranks: int = 1
) -> Iterator[tuple[Any, Position]]:
    """Yield each batch with the position after it. An epoch draws without replacement."""
    source = _as_dataset(data, batch_size)
    for epoch in count(start.epoch):
        first = start.batch if epoch == start.epoch else 0
        if isinstance(source, DataLoader):
            batches = _loader_epoch(source, first, epoch, (seed, epoch, rank))
        else:
            batches = _dataset_epoch(source, first, batch_size, (seed, epoch), rank, ranks)
        index = first
        for index, batch in enumerate(batches, first + 1):
            yield batch, Position(epoch, index)
        if index == 0:
            raise ValueError("the data gave no batch of at least 2 samples")


def as_tensor(name: str, values: Any) -> Tensor:
    """From a tensor, an array, a data frame or nested lists."""
    if isinstance(values, Tensor):
        return values
    array = values if isinstance(values, np.ndarray) else np.array(values)
    if array.dtype.kind not in "biuf":
        kind = type(values).__name__ + (f" of {array.dtype}" if array.ndim else "")
        raise TypeError(f"{name} must be a tensor, array or data frame of numbers, not a {kind}")
    return torch.as_tensor(array if min(array.strides, default=0) >= 0 else array.copy())


def split_batch(batch: Any) -> tuple[Tensor, Tensor | None]:
    """The samples of a batch, and its labels if it has any."""
    if isinstance(batch, Tensor):
        return batch, None
    if isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
        return batch[0], batch[1] if len(batch) > 1 else None
    raise TypeError(f"a batch must be a tensor or (samples, labels), not {type(batch).__name__}")


def _as_dataset(data: Any, batch_size: int) -> Any:
    if isinstance(data, tuple):
        if len({len(part) for part in data}) > 1:
            raise ValueError(f"samples and labels differ in length: {[len(p) for p in data]}")
        return TensorDataset(*(as_tensor("data", part) for part in data))
    first = data
    while isinstance(first, list) and first:
        first = first[0]
    if hasattr(data, "__array__") or isinstance(first, float):
        return TensorDataset(as_tensor("data", data))
    if isinstance(data, IterableDataset):
        return DataLoader(data, batch_size)
    indexed = hasattr(data, "__getitem__") and not isinstance(data, Mapping | str)
    if not (indexed or isinstance(data, DataLoader)):
        raise TypeError(
            "data must be a tensor, array, data frame, (samples, labels), Dataset or DataLoader, "
            f"which can be read again for each epoch, not a {type(data).__name__}"
        )
    return data


def _dataset_epoch(
    dataset: Any, first: int, batch_size: int, key: tuple[int, ...], rank: int, ranks: int
) -> Iterator[Any]:
    size = min(batch_size, len(dataset) // ranks)
    if size < 2:
        return
    with seeded("order", *key):
        order = torch.randperm(len(dataset))
    batches = order[: len(order) - len(order) % (size * ranks)].view(-1, ranks, size)[:, rank]
    for index in range(first, len(batches)):
        rows = batches[index]
        with seeded("transforms", *key, rank, index):
            if type(dataset) is TensorDataset:
                batch = tuple(part[to_device(rows, part.device)] for part in dataset.tensors)
            elif hasattr(dataset, "__getitems__"):
                batch = default_collate(dataset.__getitems__(rows.tolist()))
            else:
                batch = default_collate([dataset[row] for row in rows.tolist()])
        yield batch


def _loader_epoch(
    loader: DataLoader[Any], first: int, epoch: int, key: tuple[int, ...]
) -> Iterator[Any]:
    """A loader cannot seek, so the epoch is replayed from its seed up to batch `first`."""
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    if loader.generator is not None:
        loader.generator.manual_seed(derive_seed("order", *key))
    with seeded("workers", *key):
        # Batch normalisation cannot take the single sample that an epoch may end with.
        batches = (batch for batch in loader if len(split_batch(batch)[0]) > 1)
    for index in count():
        with seeded("transforms", *key, index):
            batch = next(batches, None)
        if batch is None:
            return
        if index >= first:
            yield batch
