"""The example of pairwise_loss learns, and as well as the plain formula does."""

import re
import runpy
import sys

import numpy as np
import pytest

from support import ROOT


def test_two_towers_match_halves_that_mirror_each_other(tmp_path, monkeypatch, capsys):
    upper = np.random.default_rng(0).integers(0, 256, (600, 4, 8), dtype=np.uint8)
    np.save(tmp_path / "mirrored.npy", np.concatenate([upper, upper[:, ::-1]], axis=1))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "mirrored.npy"), "--steps", "60"])
    runpy.run_path(str(ROOT / "python" / "examples" / "two_towers.py"))
    fused, plain = map(float, re.findall(r"finds ([\d.]+)% of 150", capsys.readouterr().out))
    assert fused > 80
    assert fused == pytest.approx(plain, abs=3)
