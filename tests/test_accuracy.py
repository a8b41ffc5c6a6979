"""Values and two derivatives of every curve, over every exponent."""

import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import accuracy
import fgan_ops
import literal
from support import (
    CURVES,
    LE_CAM,
    ROLES,
    ROOT,
    formulas,
    kernel_derivatives,
    logits,
    run_python,
    spread,
)

FURTHER = ("least_squares", "hinge", "wasserstein")
F_CURVES = [(name, role) for name, role in CURVES if name not in FURTHER]


@pytest.mark.parametrize(("name", "role"), CURVES)
@given(v=logits(torch.float32))
def test_float32_property(name, role, device, v):
    accuracy.check_curve(kernel_derivatives(name, role, v.to(device)), name, role, v)


@pytest.mark.parametrize(("name", "role"), CURVES)
def test_float32_dense(name, role, device):
    # The edges are where results overflow or stop being normal numbers.
    edges = torch.cat(
        [torch.linspace(43, 45, 500), torch.linspace(86, 91, 1000), torch.linspace(170, 182, 1000)]
    )
    edges = torch.cat([edges, torch.logspace(-39, -36, 200), torch.logspace(37, 38.53, 200)])
    v = torch.cat(
        [
            spread(8000),
            edges,
            -edges,
            torch.tensor([0, -0.5, -1, -2, 1, 3.4028234e38, -3.4028234e38]),
        ]
    )
    accuracy.check_curve(kernel_derivatives(name, role, v.to(device)), name, role, v)


# From bench/sweep.py, with and without fused multiply-add.
WORST_INPUTS = {
    "kl": [-59.3176346, 38.4284096],
    "reverse_kl": [-26.730072, 2.98023224e-08, 5.84202576],
    "pearson": [-1.99965465, -5.96046448e-08],
    "neyman": [
        -53.460144, -26.730072, -0.782207608, -0.766989946, -0.391103804, -0.383494973,
        5.84202576, 11.6840515,
    ],
    "hellinger": [
        -26.730072, -5.84202576, -0.391103804, -0.383494973, 0.383494973, 0.391103804, 5.84202576,
        26.730072,
    ],
    "js": [-4.1572938, -1.52958751, 0.442527413, 1.52958751, 4.1572938],
    "gan": [-4.1572938, -0.0227556527, -0.0204844177, 0.0204844177, 0.0227556527, 4.1572938],
    "total_variation": [1.31817782, 2.76922178, 4.50509071],
    "least_squares": [1.08446687e-19, 2.98023224e-08, 0.293011874],
    "hinge": [-2.98023224e-08, 2.98023224e-08],
    "jeffrey": [-24698218.0, -24642220.0, -3122.90723],
    "weighted_js:0.1": [
        -0.00779881794, -0.00159248838, -0.00128146412, -0.000673618924, -0.00048825104,
        1.21518016,
    ],
    "weighted_js:0.3": [
        -0.0037020084, -0.00133397849, -0.00128146412, -0.000988995656, -0.000606330228,
        -0.00048825104, 0.856503248,
    ],
    "weighted_js:0.5": [
        -0.0334369838, -0.00779881794, -0.00128146412, -0.000579029147, -0.00048825104,
        0.40724197, 0.413628399,
    ],
    "weighted_js:0.9": [
        -0.0221588146, -0.00915847719, -0.00779881794, -0.00707147084, -0.00128146412,
        -0.00048825104, -0.000147014915,
    ],
    "alpha:-1": [
        -0.4062621, -0.203581139, -0.203400254, -8.94069814e-08, -5.96046945e-08, 0.292537123,
    ],
    "alpha:0.5": [
        -0.814559698, -0.810960174, -1.19209268e-07, 1.19209268e-07, 0.810960174, 0.814559698,
    ],
    "alpha:1.5": [0.828499675, 0.832542777, 0.865891099],
    "alpha:3": [0.207303375, 0.511817873, 0.523881733],
}  # fmt: skip


@pytest.mark.parametrize("role", ["activation", "conjugate"])
@pytest.mark.parametrize("name", WORST_INPUTS)
def test_worst_inputs(name, role, device):
    v = torch.tensor(WORST_INPUTS[name])
    accuracy.check_curve(kernel_derivatives(name, role, v.to(device)), name, role, v)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("name", "role"), CURVES)
def test_every_half_value(name, role, dtype, device):
    v = torch.arange(-(2**15), 2**15).short().view(dtype)
    finite = v.isfinite()
    wide = kernel_derivatives(name, role, v.float().to(device))
    value, *gradients = kernel_derivatives(name, role, v.to(device))
    for found, expected in zip(
        [value, *gradients], [wide[0], *(g.to(dtype) for g in wide[1:])], strict=True
    ):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    accuracy.check_curve([y.cpu()[finite] for y in wide], name, role, v.float()[finite])


def literal_logits(name, role):
    """Past 1,500 the literal form of most losses cancels more digits than mpmath can carry."""
    moderate = logits(torch.float64, 3).map(
        lambda v: torch.where(v.abs() > 1500, v.abs().log() * v.sign(), v)
    )
    if name == "jeffrey":
        return logits(torch.float64, 3).map(lambda v: v.clamp(max=1500))
    if name in ("pearson", "alpha:1.5", "alpha:3"):
        # Differences cannot be taken across the kink where the ratio reaches zero.
        return logits(torch.float64, 3).map(
            lambda v: torch.where((v > -0.49) | ((v < -2.01) & (role != "log_ratio")), v, -v)
        )
    return moderate


@pytest.mark.parametrize(("name", "role"), F_CURVES)
@given(data=st.data())
def test_float64_kernels_and_references_against_mpmath(name, role, device, data):
    v = data.draw(literal_logits(name, role))
    found = kernel_derivatives(name, role, v.to(device))
    references = accuracy.exact_derivatives(getattr(formulas(name), ROLES[role]), v, 2)
    in_ulp = accuracy.is_closed_form(name, role)
    for i, x in enumerate(v.tolist()):
        exact = literal.derivatives(lambda: literal.curve(name, role), x)
        for order in range(3):
            error = literal.error(found[order][i].item(), exact, x, order, in_ulp)
            assert error <= accuracy.limit(name, role, order), (x, order)
            # The references judge float32, so they need only be far better than it, in its range.
            if 1e-50 < abs(exact[order]) < 1e50 and abs(x) < 1e39:
                assert literal.error(references[order][i].item(), exact, x, order, in_ulp) < 2**20


@pytest.mark.parametrize(("name", "role"), CURVES)
def test_limits_and_nan(name, role, device):
    function = getattr(formulas(name), ROLES[role])
    for dtype in (torch.float32, torch.float64):
        v = torch.tensor([-math.inf, math.inf, math.nan], dtype=dtype, device=device)
        value, slope, curvature = (y.cpu() for y in kernel_derivatives(name, role, v))
        far, farther = (
            accuracy.exact_derivatives(function, torch.tensor([-x, x], dtype=torch.float64), 1)
            for x in (1e100, 1e150)
        )
        for found, y, later in zip([value, slope], far, farther, strict=True):
            diverges = (later.abs() > 1.1 * y.abs()) | later.isinf()
            expected = torch.where(diverges, later.sign() * math.inf, later)
            expected = torch.where(later.isnan(), math.inf, expected)  # overflow, as in accuracy.py
            torch.testing.assert_close(found[:2].double(), expected, rtol=1e-6, atol=1e-30)
        assert not curvature[:2].isnan().any()
        assert value[2].isnan()
        is_linear = (
            accuracy.exact_derivatives(function, torch.tensor([-9.0, 0, 9]), 1)[1].std() == 0
        )
        assert slope[2].isnan() == ~is_linear


@pytest.mark.parametrize(
    "name",
    [
        "alpha:1e-9",
        "alpha:1.0000001",
        "alpha:0.99",
        "alpha:2",
        "alpha:40",
        "alpha:-1e6",
        "weighted_js:1e-40",
        "weighted_js:0.99999999",
    ],
)
def test_extreme_family_parameters(name, device):
    v = torch.linspace(-3, 3, 101)
    found = kernel_derivatives(name, "conjugate", v.to(device), 1)
    for y, exact in zip(found, accuracy.exact_derivatives(formulas(name).b, v, 1), strict=True):
        torch.testing.assert_close(y.cpu(), exact.float(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("order", [2.3, 1.7, 11.1])
def test_alpha_keeps_its_exponent_exact_far_out(order, device):
    mp = literal.mp
    with mp.workdps(60):
        exact = float(literal.curve(fgan_ops.alpha(order), "conjugate")(mp.mpf(1e100)))
    v = torch.tensor(1e100, dtype=torch.float64, device=device)
    assert fgan_ops.conjugate(v, fgan_ops.alpha(order)).item() == pytest.approx(exact, rel=2**-50)


@pytest.mark.parametrize("centre", [0, 1])
@pytest.mark.parametrize("step", [1e-320, 1e-200, 1e-17, 2e-16, 1e-9, 1e-4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_alpha_is_continuous_through_zero_and_one(centre, step, dtype, device):
    v = torch.tensor([-3, -1e-20, 0, 1e-20, 0.5, 3], dtype=dtype, device=device)
    for role in ROLES:
        at = kernel_derivatives(fgan_ops.alpha(centre), role, v, 1)
        for order in (centre - step, centre + step):
            beside = kernel_derivatives(fgan_ops.alpha(order), role, v, 1)
            tolerance = 8 * step + 8 * torch.finfo(dtype).eps
            torch.testing.assert_close(beside, at, rtol=tolerance, atol=0)


@given(order=st.floats(-1e6, 1e6) | st.floats(0.8, 1.2))
def test_a_zero_logit_means_equal_densities_at_every_order(device, order):
    zero = torch.zeros(1, device=device)
    assert fgan_ops.conjugate_loss(zero, zero, fgan_ops.alpha(order)).item() == 0
    assert fgan_ops.log_ratio(zero, fgan_ops.alpha(order)).item() == 0


def test_the_smallest_weight_has_a_second_derivative(device):
    v = torch.tensor([-1e3, 0, 225, 230, 235, 1e3], dtype=torch.float64)
    found = kernel_derivatives("weighted_js:1e-100", "conjugate", v.to(device))
    exact = accuracy.exact_derivatives(formulas("weighted_js:1e-100").b, v, 2)
    torch.testing.assert_close([y.cpu() for y in found], exact, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("capability", "kernels"), [("default", "portable"), ("avx2", "avx2")])
def test_lower_instruction_sets(capability, kernels):
    available = {"AVX512": ("default", "avx2"), "AVX2": ("default",)}
    if capability not in available.get(torch.backends.cpu.get_cpu_capability(), ()):
        pytest.skip("not below this machine's own instruction set")
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": capability, "FGAN_TEST_EXAMPLES": "8"}
    code = "import fgan_ops; print(fgan_ops.build_info()['instruction set'])"
    assert run_python("-c", code, env=environment).strip() == kernels
    files = [
        ROOT / "tests" / f"test_{name}.py"
        for name in (
            "accuracy",
            "reductions",
            "layouts",
            "hard_cases",
            "other_critics",
            "labels",
            "formulas",
            "pairwise",
        )
    ]
    run_python(
        "-m",
        "pytest",
        "-q",
        *files,
        "-k",
        "not (instruction_sets or cuda or property or compile or process or ranks or refused)",
        env=environment,
    )


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_instruction_sets_with_fma_give_the_same_bits(tmp_path):
    # So the exhaustive sweep of one speaks for the other.
    v = torch.cat([spread(20_000), torch.linspace(-180, 180, 20_000)])
    torch.save((v, [*CURVES, (LE_CAM, "activation"), (LE_CAM, "conjugate")]), tmp_path / "cases.pt")
    code = """
import torch, fgan_ops
v, curves = torch.load("cases.pt")
found = []
for name, role in curves:
    y = getattr(fgan_ops, role)(v.requires_grad_(), name)
    for _ in range(2):
        found.append(y.detach())
        (y,) = torch.autograd.grad(y.sum(), v, create_graph=True)
    found.append(y.detach())
torch.save(found, fgan_ops.build_info()["instruction set"])
"""
    for capability in ("avx2", "avx512"):
        run_python("-c", code, cwd=tmp_path, env={**os.environ, "ATEN_CPU_CAPABILITY": capability})
    found, expected = (torch.load(tmp_path / name) for name in ("avx2", "avx512"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
