"""Find the user's torch, find or request a matching nvcc, and build the extension with CMake."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

OLDEST_TORCH = (2, 11)
ANY_TORCH = "torch>={}.{}".format(*OLDEST_TORCH)
# NVIDIA has published its compiler on PyPI since CUDA 13.
NVCC_WHEELS, FIRST_CUDA_WITH_WHEELS = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]", 13
PYPI_CUDA = "13.0"  # of the torch that PyPI serves, from 2.11 to 2.14
WANTS_CUDA = sys.platform == "linux" and os.environ.get("FGAN_OPS_CPU_ONLY") != "1"
# is_available, since device_count also counts a GPU whose driver is too old for torch.
PROBE = """
import importlib.util, json
if importlib.util.find_spec("torch"):
    import torch
    has_gpu = torch.cuda.is_available()
    print(json.dumps([torch.__path__[0], torch.__version__, torch.version.cuda, has_gpu]))
"""


class Torch(NamedTuple):
    path: str
    version: str
    cuda: str | None
    has_gpu: bool

    @property
    def series(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))


def find_torch() -> Torch | None:
    # pip hides the user's packages from a build through these two variables. The extension only
    # works with the torch it was built for, so that one has to be seen regardless.
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (dict(os.environ), unhidden):
        probe = subprocess.run(
            [sys.executable, "-c", PROBE], env=environment, capture_output=True, text=True
        )
        if probe.returncode:
            sys.exit(f"fgan-ops: torch is installed but cannot be imported:\n{probe.stderr}")
        if probe.stdout.strip():
            found = Torch(*json.loads(probe.stdout.splitlines()[-1]))
            if found.series < OLDEST_TORCH:
                sys.exit(f"fgan-ops needs {ANY_TORCH}, but {found.version} is installed.")
            return found
    return None


def find_nvcc(cuda: str) -> str | None:
    """An nvcc of this major version: the user's own, or else one from NVIDIA's wheels."""
    major = cuda.split(".")[0]
    candidates = [
        os.environ.get("CUDACXX", ""),
        os.path.expandvars("$CUDA_HOME/bin/nvcc"),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
        *sorted(Path("/usr/local").glob(f"cuda-{major}*/bin/nvcc"), reverse=True),
        *(Path(folder, f"nvidia/cu{major}/bin/nvcc").absolute() for folder in sys.path),
    ]
    for nvcc in filter(None, map(shutil.which, map(str, candidates))):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        # Before 12.1 a kernel's parameters are limited to 4 KiB.
        if re.search(rf"release (?!12\.0){major}\.", banner):
            return nvcc
    return None


def nvcc_wheels(cuda: str) -> list[str]:
    return [f"{NVCC_WHEELS}=={cuda}.*"] if int(cuda.split(".")[0]) >= FIRST_CUDA_WITH_WHEELS else []


def build_requirements(torch: Torch | None) -> list[str]:
    if torch is None:
        # Left open, pip takes the newest compiler and then whichever old torch does not object.
        return [ANY_TORCH, *nvcc_wheels(PYPI_CUDA)] if WANTS_CUDA else [ANY_TORCH]
    if WANTS_CUDA and torch.cuda and not find_nvcc(torch.cuda):
        return nvcc_wheels(torch.cuda)
    return []


def choose_nvcc(torch: Torch) -> str | None:
    """None for a CPU build. A working GPU is never left without kernels unasked."""
    if not (WANTS_CUDA and torch.cuda):
        return None
    if nvcc := find_nvcc(torch.cuda):
        return nvcc
    wheels = nvcc_wheels(torch.cuda)
    remedy = (
        f'Run `pip install "{wheels[0]}"`, or allow build isolation'
        if wheels
        else f"Install CUDA toolkit {torch.cuda} and set CUDA_HOME, or use a CUDA 13 build of torch"
    )
    message = (
        f"fgan-ops: torch {torch.version} uses CUDA {torch.cuda}, but no nvcc for it was found. "
        f"{remedy}. FGAN_OPS_CPU_ONLY=1 builds without CUDA kernels."
    )
    if torch.has_gpu:
        sys.exit(message)
    print(message, "No usable GPU is visible, so this build has none.", file=sys.stderr)
    return None


class BuildWithCMake(build_ext):
    def run(self) -> None:
        if TORCH is None:
            sys.exit(f"fgan-ops: install {ANY_TORCH} first, or allow build isolation.")
        nvcc = choose_nvcc(TORCH)
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        folder = Path(self.build_temp).resolve() / "cmake"
        # The cache of an earlier build would name the tools of its own, deleted, environment.
        shutil.rmtree(folder, ignore_errors=True)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "FGAN_TORCH_DIR": TORCH.path,
            "FGAN_TORCH_VERSION": TORCH.version,
            "FGAN_OUTPUT_DIR": Path(self.get_ext_fullpath("fgan_ops._C")).resolve().parent,
            "FGAN_WERROR": os.environ.get("FGAN_OPS_WERROR", "0"),
            "FGAN_NVCC_THREADS": jobs,
            **({"FGAN_CUDA": "ON", "CMAKE_CUDA_COMPILER": nvcc} if nvcc else {}),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", ".", "-B", folder, "-G", "Ninja", *defines], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", jobs], check=True)


if sys.platform == "win32":
    sys.exit("fgan-ops does not build on Windows: use WSL, where CUDA works too.")
TORCH = find_torch()
setup(
    ext_modules=[Extension("fgan_ops._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    setup_requires=build_requirements(TORCH),
    install_requires=[
        # Torch's C++ interface holds only within a minor version.
        "torch=={}.{}.*".format(*TORCH.series) if TORCH else ANY_TORCH,
        "numpy>=1.26",
        "filelock>=3.12",
        "pillow>=10.1",
        "rich>=13",
        "tqdm>=4.66",
        "typer>=0.12",
    ],
)
