"""Two gloo ranks: DDP, DTensors with uneven shards, and all pairs across processes."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from fgan_ops import conjugate, conjugate_loss, critic_stats, generator_loss, pairwise_loss
from support import LE_CAM, value_and_gradients


def ddp_with_one_rank_fully_masked(rank):
    critic, x = nn.Linear(3, 1), torch.randn(8, 3)
    (alone,) = torch.autograd.grad(conjugate_loss(*critic(x).chunk(2)), critic.weight)
    parallel, weight = DistributedDataParallel(critic), torch.tensor(float(rank))
    for _ in range(2):  # a rank that left a gradient undefined would fail on the second pass
        critic.zero_grad()
        conjugate_loss(*parallel(x).chunk(2), real_weight=weight, fake_weight=weight).backward()
        torch.testing.assert_close(critic.weight.grad, alone / 2)


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def dtensors(rank):
    mesh = init_device_mesh("cpu", (2,))
    functions = [
        lambda v, w, y: conjugate_loss(
            v, [v * 2], "kl", real_weight=w, real_label=y, fake_weight=2
        ),
        lambda v, w, y: generator_loss([v, w, y], LE_CAM, reduction="sum"),
        lambda v, w, y: (
            conjugate_loss(v, None, real_label=y, reduction="none").sum() + conjugate(w).sum()
        ),
    ]
    # Five rows are split three and two, and one row leaves a rank with nothing.
    for rows in (5, 1):
        inputs = torch.randn(rows, 3), torch.randn(rows, 1), torch.rand(3)
        for of_logits, of_others in [
            (Shard(0), Shard(0)),
            (Shard(1), None),
            (Replicate(), Shard(0)),
        ]:
            placed = [
                x if where is None else distribute_tensor(x, mesh, [where])
                for x, where in zip(inputs, (of_logits, of_others, of_others), strict=True)
            ]
            for function in functions[: 3 if of_others else 2]:
                found = value_and_gradients(function, *placed)
                torch.testing.assert_close(
                    whole(found), list(value_and_gradients(function, *inputs))
                )
            loss, stats = conjugate_loss(*placed[:2]), critic_stats(placed[:2], None, "kl")
            assert all(x.placements == (Replicate(),) for x in (loss, *stats))
            expected = list(critic_stats(inputs[:2], None, "kl"))
            torch.testing.assert_close(whole(stats), expected, equal_nan=True)

    parts = torch.randn(2, 5)
    partial = DTensor.from_local(parts[rank], mesh, [Partial()])
    torch.testing.assert_close(generator_loss(partial).full_tensor(), generator_loss(parts.sum(0)))
    compiled = torch.compile(generator_loss, fullgraph=True, backend="aot_eager")
    found = value_and_gradients(compiled, distribute_tensor(parts[0], mesh, [Shard(0)]))
    torch.testing.assert_close(whole(found), list(value_and_gradients(generator_loss, parts[0])))


def local_rows_against_gathered_columns(rank):
    towers, (images, texts) = nn.Linear(5, 8), torch.randn(2, 6, 5)
    alone = pairwise_loss(towers(images), towers(texts), bias=-3, reduction="sum") / 6
    expected = torch.autograd.grad(alone, towers.weight)[0]

    model, mesh = DistributedDataParallel(towers), init_device_mesh("cpu", (2,))
    x, y = model(torch.stack([images, texts]).chunk(2, 1)[rank])
    columns = DTensor.from_local(y, mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])
    own = torch.arange(3) + rank * 3
    loss = pairwise_loss(x, columns, positives=own, bias=-3, reduction="sum")
    (loss / 3).backward()
    torch.testing.assert_close(towers.weight.grad, expected)


def _rank(rank, check, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    check(rank)
    (folder / f"done{rank}").touch()
    # If DDP outlives the group, torch frees it under the GIL and can deadlock with gloo's thread.
    gc.collect()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "check", [ddp_with_one_rank_fully_masked, dtensors, local_rows_against_gathered_columns]
)
def test_on_two_ranks(check, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, (check, tmp_path), nprocs=2)
    assert len(list(tmp_path.glob("done*"))) == 2
