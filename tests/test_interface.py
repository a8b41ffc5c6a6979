"""Names, arguments, results and errors of the public functions."""

import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import fgan_ops
from fgan_ops import (
    GANLoss,
    activation,
    alpha,
    conjugate,
    conjugate_loss,
    critic_stats,
    generator_loss,
    get_divergence,
    log_ratio,
    weighted_js,
)
from support import DTYPES, LOSSES, derivatives, value_and_gradients

X = torch.zeros(2, 3)


def test_the_plain_names():
    assert len(fgan_ops.DIVERGENCES) == 12
    assert [str(get_divergence(name)) for name in fgan_ops.DIVERGENCES] == list(
        fgan_ops.DIVERGENCES
    )


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("vanilla", "gan"),
        ("LSGAN", "least_squares"),
        ("wgan", "wasserstein"),
        ("wgan_softplus", "gan"),
        ("wgangp", "wasserstein"),
        ("F: (U - 1) ** 2", "f:(u-1)**2"),
        ("alpha:-0", "alpha:0.0"),
        ("rkl", "reverse_kl"),
        ("Reverse KL", "reverse_kl"),
        ("TV", "total_variation"),
        ("Jensen-Shannon", "js"),
        ("squared hellinger", "hellinger"),
        ("jeffreys", "jeffrey"),
        ("Alpha: -1", "alpha:-1.0"),
        ("alpha:+5E-1", "alpha:0.5"),
        (" weighted-js:.3 ", "weighted_js:0.3"),
    ],
)
def test_spellings(spelling, name):
    assert str(get_divergence(spelling)) == name
    assert conjugate(X + 0.3, spelling).equal(conjugate(X + 0.3, get_divergence(name)))


def test_divergences_are_values():
    member = alpha(np.float32(0.5))
    assert (
        member
        == get_divergence("alpha:0.5")
        == pickle.loads(pickle.dumps(member))
        != weighted_js(0.5)
    )
    assert {member: 1}[copy.deepcopy(member)] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        member.parameter = 2


def test_a_divergence_that_was_pickled_with_its_spelling_is_the_same():
    saved = alpha(0.5)
    vars(saved)["spelling"] = "alpha:0.5"
    assert pickle.loads(pickle.dumps(saved)) == alpha(0.5)


def test_unreduced_results_are_shaped_like_the_sides():
    real, fake = torch.randn(2, 3), torch.randn(4)
    a, b = -activation(real), conjugate(fake)
    for sides, expected in [
        ((real, fake), (a, b)),
        ((real, None), a),
        ((None, [fake]), [b]),
        (((real, real), fake), ([a, a], b)),
        (([], fake), ([], b)),
    ]:
        found = conjugate_loss(*sides, reduction="none")
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", LOSSES)
def test_generator_modes(name, device):
    v = torch.randn(50, device=device)
    minimax = -conjugate(v, name)
    non_saturating = -v if name == "hinge" else -activation(v, name)
    default = (
        non_saturating if name in ("gan", "least_squares", "hinge", "wasserstein") else minimax
    )
    for mode, expected in [
        ("minimax", minimax),
        ("non_saturating", non_saturating),
        (None, default),
    ]:
        assert generator_loss(v, name, mode=mode, reduction="none").equal(expected)
        torch.testing.assert_close(generator_loss([v, v], name, mode=mode), 2 * expected.mean())
        torch.testing.assert_close(
            generator_loss(v, name, mode=mode, reduction="sum", weight=v > 0), expected[v > 0].sum()
        )


@pytest.mark.parametrize("name", LOSSES)
def test_zero_weights_drop_infinities_and_nans(name, device):
    v = torch.tensor([math.nan, math.inf, -math.inf, 0.3], device=device)
    weight = torch.tensor([0, -0.0, 0, 2], device=device)
    found = derivatives(
        lambda x: conjugate_loss(
            x, x, name, real_weight=weight, fake_weight=weight != 0, real_label=0.9
        ),
        v,
    )
    kept = derivatives(
        lambda x: (
            (2 * conjugate_loss(x, None, name, real_label=0.9) + conjugate_loss(None, x, name)) / 4
        ),
        v[3:],
    )
    torch.testing.assert_close(
        found, [kept[0], *(torch.cat([v.new_zeros(3), y]) for y in kept[1:])]
    )


def test_labels(device):
    v = torch.randn(100, device=device)
    torch.testing.assert_close(
        conjugate_loss(v, None, real_label=0.9),
        binary_cross_entropy_with_logits(v, torch.full_like(v, 0.9)),
    )
    torch.testing.assert_close(
        conjugate_loss(None, v, "lsgan", fake_label=-1), (v + 1).square().mean()
    )
    assert conjugate_loss(v.new_tensor(1e3), None, "kl", real_label=1).item() == -1e3
    # A tenth of e^90 is a float32, although e^90 is not.
    assert conjugate_loss(v.new_tensor(91), None, "kl", real_label=0.9).item() == pytest.approx(
        math.exp(90) / 10, rel=1e-6
    )


@pytest.mark.parametrize(
    ("name", "sign"),
    [
        ("kl", 1),
        ("reverse_kl", -1),
        ("pearson", 1),
        ("neyman", -1),
        ("jeffrey", 1),
        ("jeffrey", -1),
        ("alpha:-1", -1),
    ],
)
def test_soft_labels_have_their_limit_where_both_terms_are_infinite(name, sign, device):
    v = torch.tensor(sign * math.inf, device=device)
    loss, gradient = value_and_gradients(lambda x: conjugate_loss(x, None, name, real_label=0.5), v)
    assert loss.item() == math.inf
    assert gradient.sign().item() == sign
    assert conjugate_loss(v, None, "wasserstein", real_label=0.5).item() == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "threshold"), [("gan", 0), ("kl", 1), ("least_squares", 0.5), ("hinge", 0), ("tv", 0)]
)
def test_critic_stats(name, threshold, dtype, device):
    real = [torch.randn(n, device=device).to(dtype).requires_grad_() for n in (7, 70_001)]
    fake = torch.tensor([threshold, threshold + 1, -3, -4], dtype=dtype, device=device)
    stats = critic_stats(real, fake, name)
    assert all(x.dim() == 0 and not x.requires_grad and x.device == fake.device for x in stats)
    assert stats.objective.item() == pytest.approx(-conjugate_loss(real, fake, name).item())
    assert stats.real_accuracy.item() == pytest.approx(
        sum((x > threshold).double().mean().item() for x in real) / 2
    )
    assert stats.real_logit.item() == pytest.approx(
        sum(x.double().mean().item() for x in real) / 2, abs=1e-6
    )
    assert (stats.fake_accuracy.item(), stats.fake_logit.item()) == (0.75, (2 * threshold - 6) / 4)
    assert [x.isnan().item() for x in critic_stats(None, fake, name)] == [
        False,
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("name", LOSSES)
def test_module(name):
    v, module = (
        torch.randn(9),
        pickle.loads(pickle.dumps(GANLoss(name, real_label=0.9, fake_label=0.1))),
    )
    assert module(v, True, is_disc=True) == conjugate_loss(v, None, name, real_label=0.9)
    assert module(v, True, is_disc=False) == generator_loss(v, name)
    for is_disc in (None, True, False):
        assert module([v], False, is_disc) == conjugate_loss(None, v, name, fake_label=0.1)
    if name in ("gan", "least_squares", "wasserstein"):
        assert module(v, True) == module(v, True, is_disc=True)
    else:
        with pytest.raises(ValueError, match="is_disc"):
            module(v, True)
    assert not module.state_dict()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conjugate_loss(X, X, "kll"), ValueError, "unknown divergence 'kll'.*reverse_kl"),
        (lambda: conjugate_loss(X, X, "alpha"), ValueError, "alpha:<number>"),
        (lambda: conjugate_loss(X, X, "kl:2"), ValueError, "unknown divergence"),
        (lambda: conjugate_loss(X, X, "alpha:0,5"), ValueError, "needs a number"),
        (lambda: conjugate_loss(X, X, 3), TypeError, "divergence must be"),
        (lambda: weighted_js(1e-300), ValueError, "weighted_js needs a weight.*1e-100"),
        (lambda: conjugate_loss(X, X, real_label=10**400), ValueError, "real_label is too large"),
        (lambda: generator_loss(X, weight=10**400), ValueError, "weight is too large"),
        (lambda: alpha(math.nan), ValueError, "finite order"),
        (lambda: alpha("2"), TypeError, "order must be a number"),
        (lambda: weighted_js(1), ValueError, "between 0 and 1"),
        (lambda: conjugate_loss(None, None), ValueError, "real or fake"),
        (lambda: conjugate_loss([], []), ValueError, "real or fake"),
        (lambda: critic_stats(None, None), ValueError, "real or fake"),
        (lambda: generator_loss(None), ValueError, "as fake"),
        (lambda: conjugate_loss(X.long(), X), TypeError, "real must be float16.*int64"),
        (lambda: conjugate_loss(X, [X, X.cfloat()]), TypeError, r"fake\[1\] must be.*complex64"),
        (lambda: conjugate(X.bool()), TypeError, "logits must be"),
        (lambda: conjugate(X.to(torch.float8_e5m2)), TypeError, "logits must be"),
        (lambda: conjugate([X]), TypeError, "logits must be a tensor"),
        (lambda: conjugate_loss(X, X.to_sparse()), TypeError, "fake must be a dense"),
        (lambda: conjugate_loss(X.to_mkldnn(), X), TypeError, "real must be a dense"),
        (
            lambda: conjugate(torch.nested.as_nested_tensor([X, X], layout=torch.jagged)),
            TypeError,
            "nested",
        ),
        (lambda: conjugate_loss(X.numpy(), X), TypeError, "real must be a tensor.*ndarray"),
        (lambda: conjugate_loss([[X]], X), TypeError, "flat list"),
        (lambda: conjugate_loss(X, X.to("meta")), ValueError, "fake is on meta but real is on cpu"),
        (
            lambda: conjugate_loss(X, X, real_weight=X.to("meta")),
            ValueError,
            "real_weight is on meta",
        ),
        (lambda: conjugate_loss(X, X, reduction="avg"), ValueError, "reduction must be"),
        (
            lambda: conjugate_loss(X, X, fake_weight=torch.ones(2)),
            ValueError,
            "fake_weight of shape .2. does not broadcast",
        ),
        (lambda: conjugate_loss(X, X, fake_weight=X[None]), ValueError, "does not broadcast"),
        (
            lambda: conjugate_loss(X, X, real_weight=X.cfloat()),
            TypeError,
            "real_weight must be bool",
        ),
        (lambda: conjugate_loss(X, X, real_weight="2"), TypeError, "real_weight must be"),
        (lambda: conjugate_loss(None, X, real_weight=X), ValueError, "without its logits"),
        (lambda: conjugate_loss([X], X, real_weight=X), TypeError, "must be a list"),
        (lambda: conjugate_loss([X], X, real_weight=[X, X]), ValueError, "2 entries for 1"),
        (
            lambda: conjugate_loss(X, X, real_label=1.1),
            ValueError,
            r"real_label must be in \[0, 1\]",
        ),
        (
            lambda: conjugate_loss(X, X, "lsgan", fake_label=math.nan),
            ValueError,
            "fake_label must be finite",
        ),
        (lambda: conjugate_loss(X, X, real_label=None), TypeError, "real_label must be a number"),
        (lambda: conjugate_loss(X, X, real_label=X.long()), TypeError, "real_label must be bool"),
        (lambda: conjugate_loss(X, X, fake_label=X.T), ValueError, "fake_label of shape"),
        (lambda: conjugate_loss(X, None, fake_label=X), ValueError, "without its logits"),
        (lambda: conjugate_loss([X], X, real_label=X), TypeError, "real_label must be a list"),
        (lambda: conjugate_loss([X], X, real_label=[None]), TypeError, "real_label must be a"),
        (lambda: activation(X, "tv", critic_divergence="gan"), ValueError, "has no log ratio"),
        (lambda: generator_loss(X, mode="critic"), ValueError, "mode must be"),
        (lambda: log_ratio(X, "tv"), ValueError, "'total_variation' has no log ratio"),
        (
            lambda: generator_loss(X, "hinge", critic_divergence="gan"),
            ValueError,
            "'hinge' has no log ratio",
        ),
        (
            lambda: generator_loss(X, "kl", critic_divergence="wgan"),
            ValueError,
            "critic_divergence 'wasserstein'",
        ),
        (lambda: generator_loss(X, critic_divergence=""), ValueError, "unknown critic_divergence"),
        (lambda: GANLoss(fake_label=2), ValueError, "fake_label must be in"),
        (lambda: GANLoss("nope"), ValueError, "unknown divergence"),
        (lambda: GANLoss()(X, X), TypeError, "target_is_real"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", ["weighted_js:0.1", "weighted_js:0.3", "weighted_js:0.9"])
def test_accuracy_is_exact_beside_a_threshold_that_float32_lacks(name, device):
    nearest = torch.tensor(
        fgan_ops._C.describe("weighted_js", get_divergence(name).parameter)["threshold"]
    )
    v = torch.stack([nearest.nextafter(nearest - 1), nearest, nearest.nextafter(nearest + 1)])
    expected = (fgan_ops.log_ratio(v.double(), name) > 0).float()

    def accuracy(x):
        return critic_stats(x, None, name).real_accuracy

    assert torch.equal(torch.stack([accuracy(x) for x in v.to(device)]).cpu(), expected)
    assert torch.equal(torch.vmap(accuracy)(v.to(device)).cpu(), expected)
