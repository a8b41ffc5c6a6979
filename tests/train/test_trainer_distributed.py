"""Two ranks under torchrun, on gloo and on NCCL, against one process on the joined batch."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fgan_train import Trainer, networks

CASES = {
    "weighted": {"divergence": "pearson"},
    "weighted_two_passes": {"divergence": "kl", "independent_samples": False},
    "zero_sum": {"divergence": "hellinger", "critic_loss": "own", "penalty": "roth"},
    "alternating": {"divergence": "neyman", "update": "alternating"},
}


def make_trainer(seed, device, **options):
    torch.manual_seed(seed)
    generator = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    critic = networks.mlp_critic((2,), (8,))
    return Trainer(generator.double(), critic.double(), 3, device=device, **options)


def gradients(case, rank, ranks, device):
    trainer = make_trainer(rank, device, clip=None, **CASES[case])
    batches = torch.randn(3, 32, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    history = []
    for batch in batches:
        real, latents = batch.chunk(ranks)[rank].split([2, 3], dim=1)
        trainer.step(real, latents=latents)
        history.append([parameter.grad.clone() for parameter in trainer.networks.parameters()])
    return history


def work(folder, device):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank = make_trainer(0, device).ranks.rank
    assert torch.distributed.get_backend() == {"cpu": "gloo", "cuda": "nccl"}[device]
    results = {case: gradients(case, rank, 2, device) for case in CASES}

    trainer = make_trainer(0, device)
    results["skipped"] = trainer.step(torch.full((4, 2), torch.nan if rank else 0.0))["skipped"]

    data = torch.linspace(-1, 1, 128).view(64, 2)
    whole, interrupted, resumed = (make_trainer(rank, device, divergence="kl") for _ in range(3))
    whole.fit(data, 12, batch_size=8)
    interrupted.critic.register_forward_hook(
        lambda *_: signal.raise_signal(signal.SIGINT) if rank and interrupted.steps == 4 else None
    )
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(data, 12, batch_size=8, out=folder / "run")
    resumed.fit(data, 12, batch_size=8, out=folder / "run", resume=True)
    results |= {"whole": whole.state_dict(), "resumed": resumed.state_dict()}
    torch.save({**results, "stopped_at": interrupted.steps}, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def ranks(tmp_path_factory, request):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *local, __file__, folder, request.param], check=True, timeout=600)
    return [torch.load(folder / f"{rank}.pt", "cpu", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_those_on_the_joined_batch(ranks, case):
    for rank in ranks:
        torch.testing.assert_close(rank[case], gradients(case, 0, 1, "cpu"), rtol=1e-9, atol=1e-12)


def test_a_bad_batch_on_one_rank_is_skipped_by_all(ranks):
    assert [rank["skipped"] for rank in ranks] == [1, 1]


def test_a_signal_to_one_rank_stops_all_and_they_resume_exactly(ranks):
    for rank in ranks:
        assert rank["stopped_at"] == 5
        torch.testing.assert_close(rank["resumed"], ranks[0]["whole"], rtol=0, atol=0)


if __name__ == "__main__":
    work(Path(sys.argv[1]), sys.argv[2])
