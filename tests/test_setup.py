"""What setup.py decides, given a stand-in for the user's torch."""

import os
import subprocess
import sys

import pytest

from support import ROOT


@pytest.fixture
def setup_py(tmp_path):
    def run(*arguments, version="2.12.1", cuda=None, gpus=0, **variables):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch" / "__init__.py").write_text(
            f"__version__ = {version!r}\nclass version: cuda = {cuda!r}\n"
            f"class cuda: device_count = lambda: {gpus}\n"
        )
        # Tools that say how they were called, and build nothing.
        for tool, output in [("cmake", "$@"), ("nvcc", "Cuda compilation tools, release 98.1")]:
            (tmp_path / tool).write_text(f'#!/bin/sh\necho "{output}"\n')
            (tmp_path / tool).chmod(0o755)
        environment = {
            **os.environ,
            "PYTHONPATH": str(tmp_path),
            "FGAN_OPS_CPU_ONLY": "",
            **variables,
        }
        environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
        command = [
            sys.executable,
            "setup.py",
            *(arguments or ["build_ext", "-t", tmp_path, "-b", tmp_path]),
        ]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


def test_the_metadata_names_the_torch_it_was_built_for(setup_py, tmp_path):
    setup_py("egg_info", "--egg-base", tmp_path, version="2.12.1+cu130")
    assert "torch==2.12.*" in (tmp_path / "fgan_ops.egg-info" / "requires.txt").read_text()


def test_an_old_torch_is_refused_and_not_replaced(setup_py):
    result = setup_py(version="2.9.1")
    assert result.returncode != 0
    assert "needs torch>=2.11, but 2.9.1 is installed" in result.stderr


def test_a_gpu_without_a_matching_nvcc_stops_the_install(setup_py):
    result = setup_py(cuda="99.0", gpus=1)
    assert result.returncode != 0
    assert "no nvcc 99.x" in result.stderr
    assert "FGAN_OPS_CPU_ONLY=1" in result.stderr


@pytest.mark.parametrize(
    ("machine", "builds_cuda"),
    [
        ({"cuda": "98.0", "gpus": 0}, True),
        ({"cuda": "98.0", "gpus": 1, "FGAN_OPS_CPU_ONLY": "1"}, False),
        ({"cuda": "99.0", "gpus": 1, "FGAN_OPS_CPU_ONLY": "1"}, False),
        ({"cuda": "99.0", "gpus": 0}, False),
        ({"cuda": None}, False),
    ],
)
def test_when_cuda_kernels_are_built(setup_py, machine, builds_cuda):
    result = setup_py(**machine)
    assert "-DFGAN_TORCH_VERSION=2.12.1" in result.stdout
    assert ("-DFGAN_CUDA=ON" in result.stdout) == builds_cuda
