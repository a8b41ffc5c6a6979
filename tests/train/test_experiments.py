"""`fgan demo` and `fgan mixture`."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

from fgan_train import pictures
from fgan_train.experiments import demo, mixture


def test_demo(fgan):
    with mock.patch.object(pictures, "scatter", wraps=pictures.scatter) as scatter:
        output = fgan("demo")
    assert "Found 8 of 8 modes" in output
    assert int(re.search(r"(\d+)%", output)[1]) > 85
    assert Image.open("fgan-demo.png").size == (1440, 360)
    (panels,) = scatter.call_args.args
    data, covering = panels["one Gaussian under kl"]
    torch.testing.assert_close(covering.T.cov(), data.T.cov(), atol=0.25, rtol=0)
    _, choosing = panels["one Gaussian under reverse_kl"]
    assert choosing.mean(0).tolist() == pytest.approx(demo.BLOBS[-1].tolist(), abs=0.07)
    assert choosing.std(0).tolist() == pytest.approx([demo.BLOB_SPREAD] * 2, abs=0.07)


def test_mixture(fgan):
    result = json.loads(fgan("mixture", "--divergence", "kl", "--steps", 1000, "--json"))
    fit = [result[key] for key in ("objective", "mu", "sigma")]
    assert fit == pytest.approx([0.2881, 1.0100, 1.8304], abs=0.03)
    output = fgan("mixture", "--steps", 6)
    assert output.count("reverse_kl") == 3
    assert Path("fgan-mixture.png").exists()


def test_mixture_under_a_formula(fgan):
    result = json.loads(fgan("mixture", "--divergence", "f:u * log(u)", "--steps", 1000, "--json"))
    assert list(result["exact"].values()) == pytest.approx([0.2881, 1.0100, 1.8304], abs=1e-4)
    assert [result["mu"], result["sigma"]] == pytest.approx([1.0100, 1.8304], abs=0.03)
    assert "hinge" in fgan("mixture", "--divergence", "hinge", fails=True)


@pytest.mark.parametrize(
    ("name", "exact"),
    {
        "kl": (0.2881, 1.0100, 1.8304),
        "reverse_kl": (0.2507, 1.5841, 1.6294),
        "js": (0.1298, 1.3125, 1.7525),
        "jeffrey": (0.5791, 1.3249, 1.7023),
        "pearson": (0.6616, 0.5663, 1.9268),
    }.items(),
)
def test_exact_mixture_fits(name, exact):
    assert mixture.exact_fit(name) == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("name", ["reverse_kl", "jeffrey"])
def test_a_critic_retrained_on_a_model_with_wide_tails(name):
    model = mixture.exact_fit("pearson")
    exact = mixture.exact_divergence(name, *torch.tensor(model[1:]).double()).item()
    learned = mixture.learn_fit(name, steps=1000, frozen=model)
    assert learned[1:] == pytest.approx(model[1:])
    assert 0.9 * exact < learned.objective <= exact


def test_the_hardest_learned_mixture_fit():
    assert mixture.learn_fit("jeffrey") == pytest.approx(mixture.exact_fit("jeffrey"), abs=0.01)
