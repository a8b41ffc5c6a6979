"""Importing the package, and what it says when the build does not fit."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fgan_ops
from fgan_ops import _build, _extension
from fgan_train.experiments.benchmark import EAGER_LOSSES, check_agreement, print_quick_table
from support import ROOT, kernel_derivatives, run_python

BUILT = Path(_build.__file__).parent


def import_error(folder, build):
    shutil.copytree(BUILT, folder / "fgan_ops")
    (folder / "fgan_ops" / "_build.py").write_text(build)
    return subprocess.run(
        [sys.executable, "-c", "import fgan_ops"], cwd=folder, capture_output=True, text=True
    ).stderr


@pytest.mark.parametrize(("version", "cuda"), [("2.10.0+cpu", ""), (torch.__version__, "11.8.89")])
def test_another_torch_is_named_with_the_remedy(version, cuda, tmp_path):
    error = import_error(tmp_path, f"TORCH = {str(version)!r}; CUDA = {cuda!r}; ARCHITECTURES = ''")
    assert f"built for torch {version}, but torch {torch.__version__} is installed" in error
    assert "pip install --force-reinstall" in error


def test_import_needs_only_torch_and_works_in_the_checkout():
    hidden = "numpy PIL tqdm typer scipy matplotlib fgan_train"
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden!r}.split()))\n"
    code += "import torch, fgan_ops\n"
    code += "print(fgan_ops.conjugate(torch.zeros(())).item(), 'torch._dynamo' in sys.modules)"
    assert "0.6931471824645996 False" in run_python("-c", code, cwd=ROOT)


def test_build_info():
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(
        torch.backends.cpu.get_cpu_capability(), "portable"
    )
    assert fgan_ops.build_info()["instruction set"] == expected


def test_a_gpu_with_an_old_driver_is_named_as_unusable(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert fgan_ops.build_info()["GPUs"].startswith("1 unusable: the driver is too old")


def test_without_cuda_kernels_only_rocm_takes_the_plain_formulas(monkeypatch):
    monkeypatch.setattr(_extension, "CUDA", "")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    v = torch.zeros(2)
    # A third derivative is the CPU's way to the plain formulas.
    with pytest.raises(RuntimeError, match="built without CUDA kernels"):
        kernel_derivatives("gan", "conjugate", v, 4)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert kernel_derivatives("gan", "conjugate", v, 4)[4].tolist() == [-0.125] * 2


def test_the_quick_table_checks_and_lists_every_loss(capsys, device, monkeypatch):
    monkeypatch.setattr(
        "fgan_train.experiments.benchmark.time_interleaved",
        lambda steps, **_: {"fused": 1e-6, "eager": 3e-6},
    )
    print_quick_table(device, sizes=[1000])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[4:]]
    assert rows == [[name, "1.0", "3.0", "3.0x"] for name in EAGER_LOSSES]
    assert {name.split(":")[0] for name in EAGER_LOSSES} == {
        *fgan_ops.DIVERGENCES,
        "alpha",
        "weighted_js",
    }


def test_a_wrong_peer_is_not_timed():
    with pytest.raises(AssertionError, match="wrong disagrees"):
        check_agreement(
            {"right": lambda: [torch.tensor(1.0)], "wrong": lambda: [torch.tensor(1.01)]}, []
        )
