"""Load the compiled extension, after checking that it was built for this torch."""

import torch

_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir ."

try:
    from ._build import ARCHITECTURES, CUDA, TORCH
except ModuleNotFoundError:
    raise ImportError(
        "fgan_ops has not been built for this Python. Run `pip install .` in its source folder."
    ) from None

_same_series = TORCH.split(".")[:2] == torch.__version__.split(".")[:2]
_same_cuda = not CUDA or CUDA.split(".")[0] == (torch.version.cuda or "").split(".")[0]
if not (_same_series and _same_cuda):
    raise ImportError(
        f"fgan_ops was built for torch {TORCH}, but torch {torch.__version__} is installed. "
        f"Rebuild it by running this in its source folder:\n    {_REBUILD}"
    )

from . import _C  # noqa: E402

__all__ = ["_C", "build_info", "require_kernels_for"]


def _gpus() -> str:
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        return f"{count} unusable: the driver is too old for CUDA {torch.version.cuda}, or failed"
    return ", ".join(
        "{} ({}.{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(count)
    )


def require_kernels_for(x: torch.Tensor) -> None:
    """An NVIDIA GPU never gets the slow formulas silently. ROCm's tensors are `is_cuda` too."""
    if x.is_cuda and not CUDA and not torch.version.hip:
        raise RuntimeError(
            "fgan_ops was built without CUDA kernels. With FGAN_OPS_CPU_ONLY unset, run this in "
            f"its source folder:\n    {_REBUILD}"
        )


def build_info() -> dict[str, str]:
    """What the extension was built for, and which of its kernels are in use."""
    return {
        "torch": str(torch.__version__),
        "built for torch": TORCH,
        "instruction set": _C.instruction_set(),
        "threads": str(torch.get_num_threads()),
        "CUDA kernels": f"nvcc {CUDA}" if CUDA else "not built",
        "GPU architectures": ARCHITECTURES or "none",
        "GPUs": _gpus() or "none",
    }
