"""`fgan compare` and the patch distance on a folder of photographs, and on spoiled copies of them.

python bench/comparing_images.py FOLDER [--count 1000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from fgan_train.cli.compare import compare_files
from fgan_train.data import open_source
from fgan_train.measures.patches import patch_distance


def noise_like(images: np.ndarray) -> np.ndarray:
    """Gaussian, with the images' mean and covariance."""
    mean, random = images.mean(0), np.random.default_rng(0)
    weights = random.normal(size=(len(images), len(images))) / np.sqrt(len(images) - 1)
    return (mean + np.tensordot(weights, images - mean, 1)).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    source = open_source(options.folder)
    real, others = np.split(source.read(source.choose(2 * options.count)).numpy(), 2)
    cases = {
        "other real images": others,
        "blurred by 3 pixels": gaussian_filter(others, (0, 0, 3, 3)),
        "noise of the same mean and covariance": noise_like(others),
    }
    print("| against | js | p | patch distance | seconds |")
    with tempfile.TemporaryDirectory() as scratch:
        p, q = Path(scratch, "p.npy"), Path(scratch, "q.npy")
        np.save(p, real)
        for title, images in cases.items():
            np.save(q, images)
            start = time.perf_counter()
            result = compare_files(p, q)
            seconds = time.perf_counter() - start
            distance = patch_distance(torch.from_numpy(images), torch.from_numpy(real))
            print(
                f"| {title} | {result['divergences']['js']['value']:.3f} | "
                f"{result['p_value']:.3f} | {distance:.3f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
