"""Find the user's torch and a matching nvcc, and build the extension for them with CMake."""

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
PROBE = """
import importlib.util, json
if importlib.util.find_spec("torch"):
    import torch
    gpus = torch.cuda.device_count() if torch.version.cuda else 0
    print(json.dumps([torch.__path__[0], torch.__version__, torch.version.cuda, gpus]))
"""


class Torch(NamedTuple):
    path: str
    version: str
    cuda: str | None
    gpus: int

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


def find_nvcc(torch: Torch) -> str | None:
    """An nvcc of torch's major CUDA version, or None for a CPU build."""
    if not torch.cuda or os.environ.get("FGAN_OPS_CPU_ONLY") == "1":
        return None
    major = torch.cuda.split(".")[0]
    candidates = [
        os.environ.get("CUDACXX", ""),
        os.path.expandvars("$CUDA_HOME/bin/nvcc"),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
        *sorted(Path("/usr/local").glob(f"cuda-{major}*/bin/nvcc"), reverse=True),
    ]
    others = []
    for nvcc in filter(None, map(shutil.which, map(str, candidates))):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        if re.search(rf"release {major}\.", banner):
            return nvcc
        others.append(nvcc)
    if torch.gpus:
        sys.exit(
            f"fgan-ops: this machine has a GPU and torch {torch.version} uses CUDA {torch.cuda}, "
            f"but no nvcc {major}.x was found (other versions: {', '.join(others) or 'none'}). "
            f"Install CUDA toolkit {major}.x and put its nvcc on PATH or set CUDA_HOME, "
            "or set FGAN_OPS_CPU_ONLY=1 to build without CUDA kernels."
        )
    return None


class BuildWithCMake(build_ext):
    def run(self) -> None:
        if TORCH is None:
            sys.exit(f"fgan-ops: install {ANY_TORCH} first, or allow build isolation.")
        nvcc = find_nvcc(TORCH)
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
            **({"FGAN_CUDA": "ON", "CMAKE_CUDA_COMPILER": nvcc} if nvcc else {}),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", ".", "-B", folder, "-G", "Ninja", *defines], check=True)
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        subprocess.run(["cmake", "--build", folder, "--parallel", jobs], check=True)


TORCH = find_torch()
setup(
    ext_modules=[Extension("fgan_ops._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    setup_requires=[] if TORCH else [ANY_TORCH],
    install_requires=[
        # Torch's C++ interface holds only within a minor version.
        "torch=={}.{}.*".format(*TORCH.series) if TORCH else ANY_TORCH,
        "numpy>=1.26",
        "filelock>=3.12",
        "pillow>=10.1",
        "tqdm>=4.66",
        "typer>=0.12",
    ],
)
