import gzip
import struct
import sys

import numpy as np
import pytest

from fgan_train.cli import main, saved_run
from fgan_train.measures import cross_fitting, patches


@pytest.fixture(autouse=True)
def _one_thread(set_threads):
    set_threads(1)


@pytest.fixture
def brief_fits(monkeypatch):
    """Critics stop at their first check, for tests that are not about their accuracy."""
    monkeypatch.setattr(cross_fitting, "LEAST_GAIN", np.inf)
    monkeypatch.setattr(cross_fitting, "PATIENCE", 1)


@pytest.fixture
def fgan(monkeypatch, capsys, tmp_path):
    """Runs the command in a scratch folder. Returns its output, or its error if it `fails`."""
    monkeypatch.chdir(tmp_path)
    # Quicker, and enough for these tests.
    monkeypatch.setattr(saved_run, "CALIBRATION_ROWS", 2048)
    monkeypatch.setattr(patches, "PATCHES", 2048)

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["fgan", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        assert bool(stopped.value.code) == fails, (stopped.value.code, output.err)
        return f"{stopped.value.code}{output.err}" if fails else output.out

    return run


@pytest.fixture
def idx_folder(tmp_path):
    """Like MNIST: class k is a bright band at rows 9k to 9k + 8. The test files are not gzipped."""
    folder = tmp_path / "bands"
    folder.mkdir()
    random = np.random.default_rng(0)
    for part, count, suffix in (("train", 300, ".gz"), ("t10k", 60, "")):
        labels = (np.arange(count) % 3).astype(np.uint8)
        images = random.integers(0, 40, (count, 28, 28), dtype=np.uint8)
        images[np.arange(28) // 9 == labels[:, None]] += 200
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            content = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            content += array.tobytes()
            path = folder / f"{part}-{name}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)
    return folder


@pytest.fixture
def table(tmp_path):
    """Columns in very different units, one of them constant."""
    rows = np.random.default_rng(0).normal(size=(600, 3)) * [1e-3, 50, 0] + [1, 1e9, 7]
    np.save(tmp_path / "table.npy", rows)
    return tmp_path / "table.npy"
