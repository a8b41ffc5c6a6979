"""The losses, inputs and layouts that the tests share."""

import subprocess
import sys
from pathlib import Path

import torch
from hypothesis import strategies as st

import fgan_ops
from fgan_ops import reference

ROOT = Path(__file__).parent.parent
FAMILIES = [f"weighted_js:{w}" for w in (0.1, 0.3, 0.5, 0.9)]
FAMILIES += [f"alpha:{k}" for k in (-1, 0, 0.5, 1, 1.5, 3)]
LOSSES = [*fgan_ops.DIVERGENCES, *FAMILIES]
WITH_RATIO = [name for name in LOSSES if fgan_ops.get_divergence(name).has_log_ratio]
LE_CAM = "f:(u-1)^2/(u+1)"
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
ROLES = {"activation": "a", "conjugate": "b", "log_ratio": "d"}
CURVES = [
    (name, role) for name in LOSSES for role in ROLES if role != "log_ratio" or name in WITH_RATIO
]


def formulas(name):
    divergence = fgan_ops.get_divergence(name)
    return reference.formulas(divergence.name, divergence.parameter)


def derivatives(function, v, highest=2):
    """The value and the derivatives of an elementwise function, through autograd."""
    v = v.detach().requires_grad_()
    results = [function(v)]
    for _ in range(highest):
        results += torch.autograd.grad(results[-1].sum(), v, create_graph=True)
    return [y.detach() for y in results]


def kernel_derivatives(name, role, v, highest=2):
    return derivatives(lambda x: getattr(fgan_ops, role)(x, name), v, highest)


def value_and_gradients(function, *leaves):
    leaves = [x.detach().requires_grad_() for x in leaves]
    value = function(*leaves)
    return value.detach(), *torch.autograd.grad(value, leaves)


def logits(dtype, max_size=40):
    """Finite logits of every exponent, mixed with those where the losses bend and overflow."""
    width = 64 if dtype == torch.float64 else 32
    lowest, highest = (-1074, 1022) if width == 64 else (-149, 126)
    anywhere = st.builds(
        lambda mantissa, exponent, sign: sign * mantissa * 2.0**exponent,
        st.floats(1, 2),
        st.integers(lowest, highest),
        st.sampled_from([-1, 1]),
    )
    reach = 1500 if width == 64 else 200
    element = anywhere | st.floats(-6, 6) | st.floats(-reach, reach)
    element |= st.floats(allow_nan=False, allow_infinity=False, width=width)
    return st.lists(element, min_size=1, max_size=max_size).map(
        lambda values: torch.tensor(values, dtype=dtype)
    )


def spread(count, seed=0):
    """`count` float32 logits over all exponents, and as many again where the losses bend."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, generator=generator)
    scales = torch.tensor([0.02, 1, 4, 50]).repeat(count // 4)
    v = torch.cat(
        [bits.view(torch.float32), scales * torch.randn(len(scales), generator=generator)]
    )
    return v[v.isfinite()]


@st.composite
def views(draw, shape, dtype, device):
    """Random values of `shape`, in any order of dimensions, with gaps, an offset or expansion."""
    order = draw(st.permutations(range(len(shape))))
    strides, reach = [0] * len(shape), 1
    for dim in order:
        step = draw(st.sampled_from([1, 1, 1, 1, 2, 3, 0] if len(shape) < 5 else [1, 1, 2]))
        strides[dim] = reach * step
        reach *= max(step * shape[dim], 1)
    offset = draw(st.integers(0, 7))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    storage = torch.randn(offset + reach, generator=generator)
    storage = (
        storage > 0
        if dtype == torch.bool
        else (storage if dtype.is_signed else storage.abs()).to(dtype)
    )
    return storage.to(device).as_strided(shape, strides, offset)


# Lengths on either side of a vector, a warp's tile, a CPU block, a CPU tile, a second thread and
# a second CUDA block; then ranks up to and past the four that the kernels index.
shapes = st.one_of(
    st.sampled_from([1, 15, 16, 17, 255, 257, 511, 512, 513, 2049, 32769, 65537]).map(
        lambda n: (n,)
    ),
    st.lists(st.integers(1, 9), max_size=4).map(tuple),
    st.lists(st.integers(2, 3), min_size=5, max_size=8).map(tuple),
)


def run(*command, **options):
    """A command's output, with all of it in the failure if there is one."""
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
