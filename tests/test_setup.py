"""What setup.py decides, given stand-ins for the user's torch and tools."""

import os
import subprocess
import sys

import pytest

from support import ROOT

WHEELS = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]"
# Prints the build requirements, where setuptools would fetch them.
FRONT_END = """
import os, runpy, sys, setuptools.command.build_ext
setuptools._install_setup_requires = lambda attrs: print("requires", attrs["setup_requires"])
sys.platform = os.environ.get("PLATFORM", "linux")
names = runpy.run_path("setup.py", run_name="__main__")
print("without torch", names["build_requirements"](None), file=open(os.environ["NOTES"], "w"))
"""


def write_tool(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\necho "{output}"\n')
    path.chmod(0o755)


@pytest.fixture
def setup_py(tmp_path):
    def run(*arguments, version="2.12.1", cuda=None, gpu=False, nvcc="98.1", **variables):
        (tmp_path / "torch.py").write_text(
            f"__path__, __version__ = [''], {version!r}\nclass version: cuda = {cuda!r}\n"
            f"class cuda: is_available, device_count = lambda: {gpu}, lambda: 1\n"
        )
        # Tools that say how they were called, and build nothing.
        write_tool(tmp_path / "cmake", "$@")
        write_tool(tmp_path / "nvcc", f"Cuda compilation tools, release {nvcc}")
        environment = {
            **os.environ,
            "PYTHONPATH": str(tmp_path),
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "FGAN_OPS_CPU_ONLY": "",
            "NOTES": str(tmp_path / "notes"),
            **variables,
        }
        arguments = arguments or ["build_ext", "-t", tmp_path, "-b", tmp_path]
        command = [sys.executable, "-c", FRONT_END, *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


def test_the_metadata_names_the_torch_it_was_built_for(setup_py, tmp_path):
    setup_py("egg_info", "--egg-base", tmp_path, version="2.12.1+cu130", cuda="99.0")
    requirements = (tmp_path / "fgan_ops.egg-info" / "requires.txt").read_text()
    assert "torch==2.12.*" in requirements
    assert "cuda-toolkit" not in requirements


def test_an_old_torch_is_refused_and_not_replaced(setup_py):
    result = setup_py(version="2.9.1")
    assert result.returncode != 0
    assert "needs torch>=2.11, but 2.9.1 is installed" in result.stderr


def test_windows_is_pointed_to_wsl(setup_py):
    result = setup_py(PLATFORM="win32")
    assert result.returncode != 0
    assert "WSL" in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("machine", "requirements"),
    [
        ({"cuda": "99.2", "gpu": True}, [f"{WHEELS}==99.2.*"]),
        ({"cuda": "99.2", "gpu": False}, [f"{WHEELS}==99.2.*"]),
        ({"cuda": "98.0"}, []),
        ({"cuda": "99.2", "FGAN_OPS_CPU_ONLY": "1"}, []),
        ({"cuda": "9.2"}, []),
        ({"cuda": None}, []),
    ],
)
def test_when_nvidias_wheels_are_requested(setup_py, machine, requirements):
    assert f"requires {requirements}" in setup_py("--name", **machine).stdout


def test_an_empty_environment_pins_the_compiler_so_that_pip_keeps_a_cuda_torch(setup_py, tmp_path):
    setup_py("--name")
    assert str(["torch>=2.11", f"{WHEELS}==13.0.*"]) in (tmp_path / "notes").read_text()


@pytest.mark.parametrize(("own", "chosen"), [("98.1", "nvidia/cu99/bin/nvcc"), ("99.1", "nvcc")])
def test_the_users_nvcc_wins_over_the_wheels_if_it_matches(setup_py, tmp_path, own, chosen):
    write_tool(tmp_path / "nvidia/cu99/bin/nvcc", "release 99.0")
    assert f"-DCMAKE_CUDA_COMPILER={tmp_path / chosen}\n" in setup_py(cuda="99.0", nvcc=own).stdout


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize(
    ("cuda", "remedy"),
    [("99.0", f'pip install "{WHEELS}==99.0.*"'), ("9.2", "Install CUDA toolkit 9.2")],
)
def test_a_missing_nvcc_is_explained_and_stops_only_beside_a_usable_gpu(
    setup_py, cuda, remedy, gpu
):
    result = setup_py(cuda=cuda, gpu=gpu)
    assert (result.returncode != 0) == gpu
    assert result.stderr.count(remedy) == 1
    assert "FGAN_OPS_CPU_ONLY=1" in result.stderr


@pytest.mark.parametrize(
    ("machine", "builds_cuda"),
    [
        ({"cuda": "98.0", "gpu": False}, True),
        ({"cuda": "98.0", "gpu": True, "FGAN_OPS_CPU_ONLY": "1"}, False),
        ({"cuda": "99.0", "gpu": True, "FGAN_OPS_CPU_ONLY": "1"}, False),
        ({"cuda": "99.0", "gpu": False}, False),
        ({"cuda": None, "gpu": True}, False),  # ROCm
    ],
)
def test_when_cuda_kernels_are_built(setup_py, machine, builds_cuda):
    result = setup_py(**machine)
    assert "-DFGAN_TORCH_VERSION=2.12.1" in result.stdout
    assert ("-DFGAN_CUDA=ON" in result.stdout) == builds_cuda
