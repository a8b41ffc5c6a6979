"""Every loss and method learns with its defaults, on every kind of input."""

import copy
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fgan_ops
from fgan_train import DistanceTrainer, Trainer, VAETrainer, energy_distance, networks
from fgan_train.training.batches import Position, stream_batches


def blob(count=2000):
    return torch.randn(count, 2) * torch.tensor([1.0, 0.5]) + torch.tensor([2.0, -1.0])


def small_networks(classes=0, outputs=1):
    return (
        networks.mlp_generator((2,), 4, (32,), classes=classes, image=False),
        networks.mlp_critic((2,), (32, 32), classes=classes, outputs=outputs),
    )


def assert_learns(trainer, steps):
    data = blob()
    assert energy_distance(trainer.sample(1000), data) > 2
    trainer.fit(data, steps, progress=False)
    assert energy_distance(trainer.sample(1000), data) < 0.05


@pytest.mark.parametrize("loss", [*fgan_ops.DIVERGENCES, "alpha:1.5", "weighted_js:0.3"])
def test_every_loss_trains_with_the_defaults(loss, device):
    assert_learns(Trainer(*small_networks(), 4, loss, device=device), 1000)


@pytest.mark.parametrize(
    "loss", ["kl", "reverse_kl", "pearson", "neyman", "hellinger", "jeffrey", "js", "f:u * log(u)"]
)
def test_a_divergences_own_critic_trains(loss, device):
    trainer = Trainer(*small_networks(), 4, loss, critic_loss="own", device=device)
    assert_learns(trainer, 1000)


@pytest.mark.parametrize("distance", ["mmd", "energy"])
def test_distances_train(distance, device):
    assert_learns(DistanceTrainer(small_networks()[0], 4, distance, lr=5e-3, device=device), 300)


def test_vae_trains(device):
    trainer = VAETrainer(*small_networks(outputs=8), 4, "gaussian", lr=5e-3, device=device)
    assert_learns(trainer, 600)


def test_conditional_model_follows_its_labels(device):
    labels = torch.arange(2000) % 2
    data = 0.3 * torch.randn(2000, 2) + 2 * labels.unsqueeze(1) - 1
    trainer = Trainer(*small_networks(classes=2), 4, conditional=True, device=device)
    trainer.fit((data, labels), 600, progress=False)
    for label in (0, 1):
        samples = trainer.sample(500, torch.full((500,), label))
        assert samples.mean().item() == pytest.approx(2 * label - 1, abs=0.2)
    with pytest.raises(ValueError, match="needs a label"):
        trainer.step(data[:8])


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize(
    "shape", [(1, 28, 28), (3, 32, 32), (3, 96, 96), (3, 128, 128), (1, 9, 30)]
)
def test_dcgan_steps_at_any_size(shape, classes, device):
    generator = networks.dcgan_generator(shape, width=4, classes=classes)
    critic = networks.dcgan_critic(shape, 4, classes=classes)
    start = copy.deepcopy(generator)
    trainer = Trainer(generator, critic, conditional=classes > 0, device=device)
    labels = torch.arange(4) % 3
    assert trainer.step(torch.rand(4, *shape), labels)["skipped"] == 0
    pairs = zip(start.parameters(), generator.parameters(), strict=True)
    assert not any(torch.equal(before, after.cpu()) for before, after in pairs)
    assert trainer.sample(4, labels).shape == (4, *shape)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_networks_with_reparametrised_weights():
    generator = nn.utils.weight_norm(nn.Linear(4, 2))
    critic = nn.Sequential(nn.Linear(2, 32), nn.ELU(), nn.utils.spectral_norm(nn.Linear(32, 1)))
    assert_learns(Trainer(generator, critic, 4, lr=5e-3), 1200)


def test_average_follows_its_decay():
    generator = networks.Gaussian()
    trainer = Trainer(generator, networks.mlp_critic((1,), (8,)), 1, average=0.5, lr=0.1)
    expected = 0.0
    for step in range(30):
        trainer.step(torch.randn(16, 1) + 3)
        expected += max(0.5, 9 / (step + 9)) * (generator.mu.item() - expected)
    assert trainer.averaged.mu.item() == pytest.approx(expected, rel=1e-5)


def test_the_average_keeps_an_infinite_mask():
    generator = nn.Linear(4, 2)
    generator.mask = nn.Buffer(torch.tensor([0, -torch.inf]))
    trainer = Trainer(generator, nn.Linear(2, 1), 4)
    trainer.step(blob(8))
    assert trainer.averaged.mask.tolist() == [0, -torch.inf]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_arrays_and_labels_of_any_integer_type(dtype):
    def samples(data, labels, latent):
        torch.manual_seed(0)
        trainer = Trainer(*small_networks(classes=3), latent, conditional=True, device="cpu")
        trainer.step(data, labels)
        return trainer.sample(9, labels.tolist())

    data, labels = blob(9), torch.arange(9) % 3
    from_arrays = samples(data.numpy(), labels.numpy().astype(dtype), dtype(4))
    assert torch.equal(from_arrays, samples(data, labels, 4))


def test_later_steps_read_nothing_back_and_keep_the_callers_random_state():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            assert str(op).split(".")[1] not in ("_local_scalar_dense", "nonzero")
            return op(*args, **(kwargs or {}))

    trainers = [
        Trainer(*small_networks(), 4, "kl"),
        Trainer(*small_networks(), 4, "wasserstein", update="alternating"),
        DistanceTrainer(small_networks()[0], 4),
        VAETrainer(*small_networks(outputs=8), 4, "gaussian"),
    ]
    batch, state = blob(16), torch.get_rng_state()
    for trainer in trainers:
        trainer.step(batch)
        with Reads(), mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
            for _ in range(4):
                trainer.step(batch)
    assert torch.equal(torch.get_rng_state(), state)


def first_metrics(**options):
    torch.manual_seed(0)
    trainer = Trainer(*small_networks(), 4, **options)
    return [trainer.step(batch) for batch in blob(24 * 32).split(32)]


def test_autocast_follows_float32(device):
    plain, half = first_metrics(device=device), first_metrics(device=device, autocast=True)
    assert plain[0]["objective"] != half[0]["objective"]
    assert half[-1]["objective"].item() == pytest.approx(plain[-1]["objective"].item(), abs=0.02)


def compiled_and_eager(make, real):
    """The weights after five steps, on given latents."""
    results = []
    for compile in (True, False):
        torch.manual_seed(0)
        trainer = make(compile=compile, betas=(0.5, 0.9))
        for optimizer in trainer.optimizers.values():
            optimizer.param_groups[0]["eps"] = 1e-3  # Or Adam makes a step of mere rounding.
        metrics = [trainer.step(real, latents=z) for z in torch.randn(5, len(real), 4)]
        results.append((metrics, trainer.networks.state_dict()))
    return results


def convolutional(**options):
    shape = (1, 16, 16)
    critic = networks.dcgan_critic(shape, 4)
    critic.head = nn.utils.spectral_norm(critic.head)
    return Trainer(networks.dcgan_generator(shape, 4, 4), critic, 4, **options)


def spectral(**options):
    generator, critic = small_networks()
    critic.head = nn.utils.spectral_norm(critic.head)
    return Trainer(generator, critic, 4, penalty=None, **options)


COMPILED = {
    "spectral": spectral,
    "weighted": lambda **options: Trainer(*small_networks(), 4, "kl", **options),
    "minimax": lambda **options: Trainer(*small_networks(), 4, mode="minimax", **options),
    "alternating": lambda **options: Trainer(
        *small_networks(), 4, update="alternating", extra_loss=lambda x, *_: x.mean(), **options
    ),
    "convolutional": convolutional,
    "mmd": lambda **options: DistanceTrainer(small_networks()[0], 4, **options),
    "vae": lambda **options: VAETrainer(*small_networks(outputs=8), 4, "gaussian", **options),
}


@pytest.mark.filterwarnings("error:the step is not compiled")
@pytest.mark.parametrize(
    "case", [pytest.param(key, marks=[pytest.mark.slow] * (key != "spectral")) for key in COMPILED]
)
def test_compiled_steps_follow_eager_ones(case, device):
    real = torch.rand(8, 1, 16, 16) if case == "convolutional" else blob(32)
    compiled, eager = compiled_and_eager(partial(COMPILED[case], device=device), real)
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=0)


def test_a_network_that_cannot_be_traced_runs_eagerly():
    def make(**options):
        generator, critic = small_networks()
        critic.register_forward_hook(lambda _, __, logits: logits if logits.sum() < 1e9 else None)
        return Trainer(generator, critic, 4, **options)

    with pytest.warns(RuntimeWarning, match="the step is not compiled"):
        torch.testing.assert_close(*compiled_and_eager(make, blob(32)), atol=0, rtol=0)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(12.0))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: rows,
        lambda rows: rows.numpy(),
        lambda rows: (rows, rows.long()),
        lambda rows: torch.utils.data.Subset(TensorDataset(rows), range(12)),
        lambda rows: DataLoader(rows, 4, shuffle=True),
        lambda _: Stream(),
    ],
)
def test_an_epoch_draws_each_sample_once(wrap):
    batches = stream_batches(wrap(torch.arange(12.0)), Position(), batch_size=4, seed=0)
    for _ in range(2):
        epoch = [next(batches)[0] for _ in range(3)]
        rows = torch.cat([batch if torch.is_tensor(batch) else batch[0] for batch in epoch])
        assert sorted(rows.tolist()) == list(range(12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update": "both"}, "update must be one of"),
        ({"critic_steps": 2}, "alternating"),
        ({"divergence": "hinge", "critic_loss": "gan"}, "log ratio"),
        ({"penalty": "r3"}, "penalty must be one of"),
        ({"average": 1.0}, "average"),
        ({"critic_decay": -1}, "critic_decay"),
        ({"device": "cuda:99"}, "no device"),
        ({"device": "cpu", "cuda_graph": True}, "CUDA device"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Trainer(*small_networks(), 4, **options)


def test_networks_that_do_not_suit_the_trainer_are_named():
    for classes in (0, 2):
        trainer = Trainer(*small_networks(classes), 4, conditional=not classes)
        with pytest.raises(ValueError, match="classes to the generator and conditional=True"):
            trainer.step(blob(8), torch.arange(8) % 2)
    with pytest.raises(ValueError, match=r"encoder.*\(8,\) a sample, not \(2,\)"):
        VAETrainer(*small_networks(outputs=2), 4, "gaussian").step(blob(8))


def test_bad_batches_are_named():
    trainer = Trainer(nn.Linear(4, 2), nn.Linear(2, 1), 4)
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(3,\)"):
        trainer.step(torch.zeros(8, 3))
    with pytest.raises(TypeError, match="floating point"):
        trainer.step(torch.zeros(8, 2, dtype=torch.uint8))
    with pytest.raises(ValueError, match="no batch"):
        trainer.fit(torch.zeros(1, 2), 1)
