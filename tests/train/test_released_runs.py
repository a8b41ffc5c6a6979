"""Runs of format version 1 keep opening, for sampling and for resuming.

Release 0.1.0 wrote the archive: its data, three runs at step 4, and the sample that each gave at
step 4 and, once resumed, at step 8. Later code must not write it again.
"""

import tarfile
from pathlib import Path

import numpy as np
import pandas
import pytest


@pytest.mark.parametrize(
    ("run", "data"), [("vae", "table.npy"), ("dcgan", "photos"), ("conditional", "photos")]
)
def test_a_released_run_samples_and_resumes_as_it_did(fgan, run, data):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(filter="data")

    def assert_sample_of_step(step):
        fgan("sample", run, "--count", 1, "--device", "cpu", "--out", "sample.npy")
        np.testing.assert_allclose(np.load("sample.npy"), np.load(f"{run}-{step}.npy"), atol=1e-5)

    assert_sample_of_step(4)
    before = pandas.read_csv(f"{run}/log.csv")
    fgan("train", data, "--out", run, "--steps", 8, "--resume", "--no-autocast", "--device", "cpu")
    assert_sample_of_step(8)
    log = pandas.read_csv(f"{run}/log.csv")
    assert log["step"].tolist() == [4, 8]
    pandas.testing.assert_frame_equal(log.loc[:0, before.columns], before)
    assert run == "vae" or log["divergence"].isna().tolist() == [True, False]
