"""Training steps a second beside a conventional loop, and the Parzen score beside cdist.

python bench/training_speed.py steps [--size 32] [--autocast] [--compile] [--device cuda]
python bench/training_speed.py small [--compile] [--device cuda]
python bench/training_speed.py parzen
"""

import argparse
import math
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fgan_train import Trainer, networks, parzen_log_likelihood
from fgan_train.experiments.benchmark import time_interleaved

BATCH = 64
SMALL_SIZES = ((32, 64), (64, 128), (128, 256))  # Width and batch.
CYCLE = 4  # Steps from one penalty to the next.


def conventional_step(
    generator: nn.Module, critic: nn.Module, real: Tensor, latent: int = 100
) -> Callable[[], None]:
    """The loop of PyTorch's DCGAN example, without its reads of the losses."""
    generator_adam, critic_adam = (
        torch.optim.Adam(network.to(real.device).parameters(), 2e-4, (0.5, 0.999))
        for network in (generator, critic)
    )
    ones = real.new_ones(len(real), 1)

    def step() -> None:
        critic_adam.zero_grad()
        binary_cross_entropy_with_logits(critic(real), ones).backward()
        fake = generator(torch.randn(len(real), latent, device=real.device))
        binary_cross_entropy_with_logits(critic(fake.detach()), 1 - ones).backward()
        critic_adam.step()
        generator_adam.zero_grad()
        binary_cross_entropy_with_logits(critic(fake), ones).backward()
        generator_adam.step()

    return step


def in_default_layout(network: Any) -> nn.Module:
    """The same layers as a conventional script has them, with channels first."""
    for index, layer in enumerate(network.body):
        if isinstance(layer, nn.Flatten):
            network.body[index] = nn.Flatten()
        elif isinstance(layer, nn.Unflatten):
            network.body[index] = nn.Unflatten(1, layer.unflattened_size)
    return network.to(memory_format=torch.contiguous_format)


def steps(size: int, device: str, autocast: bool, compiled: bool, seconds: float) -> None:
    shape = (3, size, size)
    real = torch.rand(BATCH, *shape, device=device)

    def pair() -> tuple[nn.Module, nn.Module]:
        torch.manual_seed(0)
        return networks.dcgan_generator(shape), networks.dcgan_critic(shape)

    rows: dict[str, dict[str, Any]] = {
        "no penalty": {"penalty": None},
        "no penalty, minimax": {"penalty": None, "mode": "minimax"},
        "default penalty": {},
    }
    wanted = {"autocast": autocast, "compile": compiled, "cuda_graph": device != "cpu"}
    latest = rows
    for option in filter(wanted.get, wanted):
        latest = {f"{name}, {option}": row | {option: True} for name, row in latest.items()}
        rows = rows | latest
    generator, critic = map(in_default_layout, pair())
    candidates: dict[str, Callable[[], object]] = {
        "conventional": conventional_step(generator, critic, real),
        "conventional, channels last": conventional_step(*pair(), real),
    }
    for name, options in rows.items():
        candidates[name] = partial(Trainer(*pair(), device=device, **options).step, real)
    print_rates(candidates, device, seconds)


def small(device: str, compiled: bool, seconds: float) -> None:
    """Two hidden layers in each network, on points of the plane."""

    def pair(width: int) -> list[nn.Module]:
        torch.manual_seed(0)
        return [
            nn.Sequential(
                *(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
                nn.Linear(width, outputs),
            )
            for inputs, outputs in ((8, 2), (2, 1))
        ]

    rows: dict[str, dict[str, Any]] = {
        "no penalty": {"penalty": None},
        "no penalty, kl": {"penalty": None, "divergence": "kl"},
        "default penalty": {},
    }
    if compiled:
        rows |= {f"{name}, compiled": options | {"compile": True} for name, options in rows.items()}
    for width, batch in SMALL_SIZES:
        print(f"width {width}, batch {batch}")
        real = torch.randn(batch, 2, device=device)
        generator, critic = pair(width)
        candidates: dict[str, Callable[[], object]] = {
            "conventional": conventional_step(generator, critic, real, 8)
        }
        for name, options in rows.items():
            generator, critic = pair(width)
            candidates[name] = partial(
                Trainer(generator, critic, 8, device=device, **options).step, real
            )
        print_rates(candidates, device, seconds / len(SMALL_SIZES))


def print_rates(candidates: dict[str, Callable[[], object]], device: str, seconds: float) -> None:
    """Steps a second, and against the first candidate."""
    times = time_interleaved(
        {name: partial(repeat, step, CYCLE) for name, step in candidates.items()},
        seconds=seconds,
        device=device,
    )
    first = next(iter(times.values()))
    for name, taken in times.items():
        print(f"| {name} | {CYCLE / taken:.1f} | {first / taken:.2f}x |", flush=True)


def repeat(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def cdist_parzen(samples: Tensor, points: Tensor, grid: list[float]) -> Tensor:
    """Each chunk's distances are shared by all the bandwidths."""
    chunks = []
    for chunk in points.split(256):
        squared = torch.cdist(chunk, samples).square_()
        chunks.append(torch.stack([(squared * (-0.5 / h**2)).logsumexp(1) for h in grid]))
    scales = torch.tensor(grid).unsqueeze(1) * math.sqrt(2 * math.pi)
    return torch.cat(chunks, 1) - math.log(len(samples)) - samples.shape[1] * scales.log()


def parzen() -> None:
    # Sparse pixels on a 12-dimensional surface: neighbours about as far apart as MNIST's.
    mixing = torch.randn(12, 784)
    samples, points = ((torch.randn(n, 12) @ mixing - 4).sigmoid_() for n in (16_384, 10_000))
    grid = [0.05 + 0.01 * index for index in range(16)]
    start = time.perf_counter()
    ours = parzen_log_likelihood(samples, points, grid)
    middle = time.perf_counter()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    table = cdist_parzen(samples, points, grid)
    taken, baseline = middle - start, time.perf_counter() - middle
    torch.testing.assert_close(ours, table[table.sum(1).argmax()], rtol=1e-4, atol=0.05)
    print(f"{len(grid)} bandwidths: {taken:.2f} s, cdist {baseline:.2f} s, {baseline / taken:.1f}x")
    print(f"peak memory of the whole process before cdist: {megabytes:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "small", "parzen"])
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--autocast", action="store_true", help="for hardware with bfloat16")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    if arguments.what == "steps":
        steps(
            arguments.size,
            arguments.device,
            arguments.autocast,
            arguments.compile,
            arguments.seconds,
        )
    elif arguments.what == "small":
        small(arguments.device, arguments.compile, arguments.seconds)
    else:
        parzen()
