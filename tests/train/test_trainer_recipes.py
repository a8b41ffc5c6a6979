"""People's own networks, losses, optimisers and schedulers."""

import copy
from functools import partial
from itertools import pairwise

import numpy as np
import pandas
import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import fgan_ops
from fgan_train import DistanceTrainer, Trainer, VAETrainer, networks
from fgan_train.networks import treats_samples_alone

DATA = torch.linspace(-1, 1, 100).view(50, 2)
OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1, momentum=0.9),
    "fused sgd": partial(SGD, lr=0.1, momentum=0.9, fused=True),
    "rmsprop": RMSprop,
    "adam": Adam,
    "fused adam": partial(Adam, fused=True, weight_decay=0.1),
    "amsgrad": partial(Adam, fused=True, amsgrad=True),
    "fused adamw": partial(AdamW, fused=True),
}


def pair(outputs=1):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, n)) for n in (2, outputs)]


def in_two_groups(network):
    return [{"params": network[0].parameters()}, {"params": network[2].parameters(), "lr": 0.02}]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_is_guarded_clipped_and_moves_every_group(name, device):
    generator, critic = (network.to(device) for network in pair())
    twin = copy.deepcopy(generator)
    trainer = Trainer(generator, critic, 2, clip=0.01, device=device)
    trainer.optimizers["generator"] = OPTIMIZERS[name](in_two_groups(generator))
    plain = OPTIMIZERS[name](in_two_groups(twin))
    for latents in torch.randn(4, 50, 2, device=device):
        assert trainer.step(DATA * torch.nan)["skipped"] == 1
        plain.zero_grad()
        fgan_ops.generator_loss(critic(twin(latents))).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.01) > 0.01
        plain.step()
        trainer.step(DATA, latents=latents)
        torch.testing.assert_close(generator.state_dict(), twin.state_dict())


def test_a_given_optimiser_keeps_its_settings_and_its_hooks_run():
    generator, critic = pair()
    adam, calls = Adam(critic.parameters(), 0.25, fused=True), []
    adam.register_step_post_hook(lambda *_: calls.append(1))
    Trainer(generator, critic, 2, optimizers={"critic": adam}, device="cpu").fit(DATA, 3)
    assert (adam.param_groups[0]["lr"], adam.param_groups[0]["weight_decay"]) == (0.25, 0)
    assert len(calls) == 3
    with pytest.raises(ValueError, match="'generator', 'critic', not 'discriminator'"):
        Trainer(generator, critic, 2, optimizers={"discriminator": adam})


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_network_may_be_frozen_during_a_run(frozen):
    both = pair()
    trainer = Trainer(*both, 2)
    trainer.fit(DATA, 3)
    both[frozen].requires_grad_(False)
    before = [network[0].weight.clone() for network in both]
    trainer.fit(DATA, 9)
    still = [torch.equal(old, network[0].weight) for old, network in zip(before, both, strict=True)]
    assert still == [frozen == 0, frozen == 1]


def test_gradients_that_autograd_shares_or_lays_out_otherwise():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
            self.turned = nn.Parameter(torch.tensor([[1.0, 2.0], [-3.0, 0.5]]).T)

        def forward(self, latents):
            return latents @ (self.turned * 2).contiguous() + (self.first + self.second)

    generator, twin, critic, latents = Odd(), Odd(), pair()[1], torch.randn(50, 2)
    fgan_ops.generator_loss(critic(twin(latents))).backward()
    nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
    trainer = Trainer(generator, critic, 2, clip=0.01, device="cpu")
    trainer.step(DATA, latents=latents)
    moments = [state["exp_avg"] for state in trainer.optimizers["generator"].state.values()]
    torch.testing.assert_close(moments, [parameter.grad / 2 for parameter in twin.parameters()])


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "minimax"}, {"independent_samples": False}, {"update": "alternating"}],
)
def test_an_extra_loss_reaches_the_generator_alone(options):
    def gradients(with_term):
        generator, critic = pair()
        latents = torch.randn(50, 2)

        def matching(fake, real, _labels):
            return 3 * l1_loss(critic[:2](fake), critic[:2](real))

        extra = {"extra_loss": matching} if with_term else {}
        trainer = Trainer(generator, critic, 2, clip=None, device="cpu", **extra, **options)
        trainer.optimizers["critic"].param_groups[0]["lr"] = 0.0
        term = matching(generator(latents), DATA, None)
        own = torch.autograd.grad(term, generator[0].weight)[0]
        metrics = trainer.step(DATA, latents=latents)
        assert metrics.get("extra_loss") == (term if with_term else None)
        return generator[0].weight.grad, critic[0].weight.grad, own

    with_term, without = gradients(True), gradients(False)
    torch.testing.assert_close(with_term[0], without[0] + without[2])
    assert_same(with_term[1], without[1])


@pytest.mark.parametrize("kind", ["distance", "vae"])
def test_an_extra_loss_in_the_other_methods(kind):
    options = {"extra_loss": lambda fake, *_: 100 * (fake.mean() - 3).square(), "lr": 0.03}
    if kind == "vae":
        trainer = VAETrainer(*pair(4), 2, "gaussian", **options)
    else:
        trainer = DistanceTrainer(pair()[0], 2, **options)
    first = trainer.step(DATA)["extra_loss"]
    assert trainer.fit(DATA, 200)[-1]["extra_loss"] < first / 100


def test_an_extra_loss_is_one_number():
    trainer = Trainer(*pair(), 2, extra_loss=lambda fake, real, _: (fake - real).abs())
    with pytest.raises(ValueError, match=r"one number, not \(50, 2\)"):
        trainer.step(DATA)


class RunningScale(nn.Module):
    """A term with a state of its own."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Buffer(torch.ones(()))

    def forward(self, fake, real, _labels):
        error = l1_loss(fake, real)
        self.scale.lerp_(error.detach(), 0.1)
        return error / self.scale.clone()


def recipe():
    generator, critic = pair()
    optimizers = {
        "generator": SGD(in_two_groups(generator), 0.1, 0.9),
        "critic": RMSprop(critic.parameters()),
    }
    first, second = optimizers.values()
    parts = [lr_scheduler.LinearLR(first, total_iters=4), lr_scheduler.MultiStepLR(first, [5, 9])]
    schedulers = [
        lr_scheduler.SequentialLR(first, parts, [4]),
        lr_scheduler.LambdaLR(second, lambda step: np.exp(-step / 10)),
    ]
    options = {"optimizers": optimizers, "schedulers": schedulers, "extra_loss": RunningScale()}
    return Trainer(generator, critic, 2, "kl", device="cpu", **options)


def test_a_whole_recipe_resumes_exactly(tmp_path):
    whole, seen = recipe(), []
    whole.fit(DATA, 16, batch_size=8, on_step=seen.append)
    assert whole.optimizers["critic"].param_groups[0]["lr"] == pytest.approx(0.01 * np.exp(-1.6))
    seen_in_parts = []
    for steps in (3, 10, 16):
        parts = recipe()
        parts.fit(
            DATA, steps, batch_size=8, out=tmp_path, resume=True, on_step=seen_in_parts.append
        )
    assert len(seen) == 16
    assert_same(seen_in_parts, seen)
    assert_same(parts.networks.state_dict(), whole.networks.state_dict())
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["steps"] == 16


def test_resuming_with_another_recipe_is_refused(tmp_path):
    recipe().fit(DATA, 2, out=tmp_path)
    without_schedule, with_adam = recipe(), recipe()
    without_schedule.schedulers.clear()
    with_adam.optimizers["critic"] = Adam(with_adam.critic.parameters())
    for trainer, message in [(without_schedule, "2 schedulers"), (with_adam, "than Adam")]:
        with pytest.raises(ValueError, match=message):
            trainer.fit(DATA, 4, out=tmp_path, resume=True)


def test_a_checkpoint_from_before_torch_added_a_setting_resumes():
    first, second = (Trainer(*pair(), 2) for _ in range(2))
    first.step(DATA)
    state = copy.deepcopy(first.state_dict())
    del state["optimizers"]["generator"]["param_groups"][0]["decoupled_weight_decay"]
    second.load_state_dict(state)
    assert_same(second.fit(DATA, 3), first.fit(DATA, 3))


def test_a_callback_that_raises_loses_no_step(tmp_path):
    trainer = Trainer(*pair(), 2)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(DATA, 20, out=tmp_path, on_step=lambda _: 1 / (trainer.steps - 7))
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["steps"] == 7


def spectral_generator(wrap):
    torch.manual_seed(0)
    widths = [2, 16, 16, 16, 16, 16, 2]
    layers = [wrap(nn.Linear(a, b)) for a, b in pairwise(widths)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.LeakyReLU())))[:-1]


def layer_norms(generator):
    generator(torch.zeros(1, 2))
    return [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in generator[::2]]


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_average_keeps_its_spectral_norms(wrap):
    def make():
        return Trainer(spectral_generator(wrap), pair()[1], 2, lr=1e-2, device="cpu")

    trainer = make()
    trainer.fit(DATA, 300)
    assert layer_norms(trainer.averaged) == pytest.approx([1] * 6, abs=0.02)
    state = copy.deepcopy(trainer.state_dict())
    resumed, released = make(), make()
    resumed.load_state_dict(state)
    assert_same(resumed.sample(9), trainer.sample(9))
    # As 0.1.0 left it: means of vectors that have turned.
    del state["averaged_in_float32"]
    for name, value in state["averaged"].items():
        if name.endswith(("_u", "_v")):
            value.mul_(0.7)
    released.load_state_dict(state)
    assert layer_norms(released.averaged) == pytest.approx([1] * 6, abs=0.005)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_average_follows_late_in_a_run_and_resumes(dtype):
    def make():
        trainer = Trainer(networks.Gaussian(1.0).to(dtype), nn.Linear(1, 1).to(dtype), 1, lr=1e-9)
        trainer.load_state_dict(trainer.state_dict() | {"averaged_steps": torch.tensor(1e5)})
        return trainer

    trainer, resumed = make(), make()
    trainer.generator.requires_grad_(False).mu.fill_(1.25)
    trainer.critic.requires_grad_(False)
    for _ in range(300):
        trainer.step(DATA[:, :1])
    assert trainer.averaged.mu.item() == pytest.approx(1.25 - 0.25 * 0.999**300, abs=2**-8)
    resumed.load_state_dict(trainer.state_dict())
    assert_same(*(each.state_dict()["averaged_in_float32"] for each in (resumed, trainer)))


class SequenceLSTM(nn.LSTM):
    def forward(self, sequences):
        return super().forward(sequences)[0]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
        lambda: SequenceLSTM(4, 4, batch_first=True),
    ],
)
def test_the_penalty_passes_through_fused_layers(layer, device):
    generator = nn.Sequential(nn.Linear(2, 12), nn.Unflatten(1, (3, 4)))
    critic = nn.Sequential(layer(), nn.Flatten(), nn.Linear(12, 1))
    metrics = Trainer(generator, critic, 2, device=device).step(torch.randn(8, 3, 4))
    assert metrics["penalty"] > 0
    assert metrics["skipped"] == 0


def test_a_layer_with_no_second_derivative_is_named():
    critic = nn.Sequential(nn.Linear(2, 4), nn.Hardsigmoid(), nn.Linear(4, 1))
    with pytest.raises(ValueError, match=r"hardsigmoid.*penalty=None"):
        Trainer(pair()[0], critic, 2).step(DATA)


class BatchSpread(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.std(0)


@pytest.mark.parametrize(
    ("layer", "alone"),
    [
        (nn.BatchNorm1d(4), False),
        (nn.Sequential(nn.Sequential(nn.SyncBatchNorm(4))), False),
        (nn.Softmax(0), False),
        (nn.Softmax(-2), False),
        (nn.MultiheadAttention(4, 1), False),
        (BatchSpread(4, 4), False),
        (nn.Softmax(1), True),
        (nn.Sequential(nn.LayerNorm(4), nn.Dropout(), nn.GELU(), nn.Flatten()), True),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), True),
    ],
)
def test_samples_are_independent_only_through_layers_known_to_keep_them_so(layer, alone):
    assert networks.Critic(nn.Sequential(layer), 4, 0, 1).independent_samples is alone


def test_the_papers_critics_say_whether_they_mix_samples():
    assert treats_samples_alone(networks.mlp_critic((1, 8, 8)))
    assert treats_samples_alone(networks.dcgan_critic((3, 16, 16), batch_norm=False))
    assert not treats_samples_alone(networks.dcgan_critic((3, 16, 16)))


@pytest.mark.parametrize(
    "wrap",
    [
        pandas.DataFrame,
        np.ndarray.tolist,
        lambda x: (pandas.DataFrame(x), pandas.Series(range(50))),
    ],
)
def test_frames_and_lists_train_as_tensors_do(wrap):
    first, second = (Trainer(*pair(), 2) for _ in range(2))
    first.fit(wrap(DATA.numpy()), 3)
    second.fit(DATA, 3)
    assert_same(first.step(pandas.DataFrame(DATA.numpy())), second.step(DATA))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((row for row in DATA), "read again for each epoch, not a generator"),
        ({"x": DATA}, "not a dict"),
        (pandas.DataFrame({"x": [1.0, 2.0], "y": ["a", "b"]}), "of numbers, not a DataFrame"),
        (DATA + torch.tensor([4200, 0]), "values near 4200.*scale the data"),
        (DATA * 1e4, "scale the data"),
    ],
)
def test_data_that_cannot_be_learned_is_refused_before_a_run_starts(data, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(*pair(), 2).fit(data, 5, out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.filterwarnings("error")
def test_large_data_is_accepted_from_a_generator_of_its_size():
    assert Trainer(networks.Gaussian(4000.0), nn.Linear(1, 1), 1).fit(DATA[:, :1] + 4200, 1)


@pytest.mark.parametrize(
    ("data", "message"), [(DATA * 1e-5, "deviation is only"), (DATA + 4200, "values near 4200")]
)
def test_a_loop_of_ones_own_is_told_to_scale_its_data(data, message):
    with pytest.warns(RuntimeWarning, match=message):
        Trainer(*pair(), 2).step(data)


def test_other_mistakes_are_named():
    trainer = Trainer(*pair(), 2)
    with pytest.raises(TypeError, match=r"a batch must be.*not a dict"):
        trainer.step({"image": DATA})
    with pytest.raises(ValueError, match="on_checkpoint needs out"):
        trainer.fit(DATA, 1, on_checkpoint=print)
    with pytest.raises(ValueError, match="GiB of memory"):
        trainer.sample(10**12)


@pytest.mark.parametrize(("width", "threads"), [(8, 1), (200_000, 2)])
def test_only_small_models_are_held_to_one_thread(width, threads, set_threads):
    set_threads(2)
    seen, critic = [], nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1))
    Trainer(pair()[0], critic, 2).fit(
        DATA, 1, on_step=lambda _: seen.append(torch.get_num_threads())
    )
    assert (seen, torch.get_num_threads()) == ([threads], 2)
