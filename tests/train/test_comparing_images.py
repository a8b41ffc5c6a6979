"""Comparisons of photographs: crops of the two that scikit-learn ships, and spoiled copies."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_images

from comparing_images import noise_like
from fgan_train import estimate_divergence, log_density_ratio, two_sample_test
from fgan_train.measures.image_critic import ImageCritic
from fgan_train.measures.patches import patch_distance

SIDE = 16


@pytest.fixture(scope="module")
def crops():
    """Two sets of 300, channels first. No two crops overlap."""
    photos = np.stack(load_sample_images().images)[:, :416].astype(np.float32) / 255
    tiles = photos.reshape(2, -1, SIDE, 640 // SIDE, SIDE, 3).transpose(0, 1, 3, 5, 2, 4)
    shuffled = np.random.default_rng(0).permutation(tiles.reshape(-1, 3, SIDE, SIDE))
    return shuffled[:300], shuffled[300:600]


def blurred(images, pixels):
    return gaussian_filter(images, (0, 0, pixels, pixels))


@pytest.mark.filterwarnings("ignore:.*barely overlap")
def test_noise_of_the_same_mean_and_covariance_is_told_apart(crops, device):
    real, noise = (torch.from_numpy(x).to(device) for x in (crops[0], noise_like(crops[1])))
    assert estimate_divergence(real, noise, "js").value > 0.7
    assert two_sample_test(real, noise) == 0.001


def test_blur_is_found(crops):
    assert two_sample_test(crops[0], blurred(crops[1], 3)) == 0.001


@pytest.mark.usefixtures("brief_fits")
def test_layout_and_units_do_not_matter(crops):
    first = crops[0][:40], blurred(crops[1][:40], 3)
    last = [256 * images.transpose(0, 2, 3, 1) for images in first]
    ratios = [log_density_ratio(p, q)(p) for p, q in (first, last)]
    assert ratios[0].std() > 0
    torch.testing.assert_close(*ratios)


@pytest.mark.usefixtures("brief_fits")
def test_the_critic_trains_on_one_thread_which_a_busy_machine_cannot_stall(crops, monkeypatch):
    def forward(self, images, plain=ImageCritic.forward):
        threads.update([torch.get_num_threads()] * self.training)
        return plain(self, images)

    threads = set()
    monkeypatch.setattr(ImageCritic, "forward", forward)
    torch.set_num_threads(2)
    two_sample_test(crops[0][:40], crops[1][:40])
    assert threads == {1}


def test_other_real_images_are_not(fgan, crops):
    for name, images in zip(("p.npy", "q.npy"), crops, strict=True):
        np.save(name, images)
    result = json.loads(fgan("compare", "p.npy", "q.npy", "--json"))
    assert not result["differ"]
    assert result["divergences"]["js"]["value"] < 0.05
    assert result["columns"] == []


def test_the_patch_distance_ranks_as_the_eye_does(crops, device):
    real, others = crops
    static = np.random.default_rng(0).random(others.shape)
    distances = [
        patch_distance(torch.from_numpy(images).to(device), torch.from_numpy(real))
        for images in (others, blurred(others, 1), blurred(others, 3), static)
    ]
    assert distances == sorted(distances)


def test_a_run_writes_a_file_for_each_image_and_scores_worse_than_real(fgan, crops):
    np.save("crops.npy", crops[0])
    fgan("train", "crops.npy", "--out", "run", "--steps", 2, "--width", 4)
    for out in ("images/", "images.npy"):
        fgan("sample", "run", "--out", out, "--count", 12)
    files = np.stack([Image.open(path) for path in sorted(Path("images").iterdir())])
    np.testing.assert_allclose(files.transpose(0, 3, 1, 2), 255 * np.load("images.npy"), atol=0.51)
    assert "not an empty folder" in fgan("sample", "run", "--out", "images/", fails=True)
    assert "makes images" in fgan("sample", "run", "--out", "x.csv", fails=True)
    result = json.loads(fgan("evaluate", "run", "crops.npy", "--json"))
    assert result["patch_distance"] > 2 * result["real"]["patch_distance"]
