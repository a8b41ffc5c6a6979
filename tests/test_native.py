"""The kernels without torch: what stands in for a GPU, the sanitizers, 64-bit Arm and clang."""

import platform
import shutil
import subprocess

import pytest
import torch
from hypothesis import given

import accuracy
from fgan_ops import get_divergence
from support import CURVES, ROOT, kernel_derivatives, logits, run, spread

ARM_COMPILER, CLANG = "aarch64-linux-gnu-g++", "clang++-16"
needs_fma = pytest.mark.skipif(
    platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() == "DEFAULT",
    reason="the scalar form is built with FMA",
)
needs_arm = pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
needs_clang = pytest.mark.skipif(not shutil.which(CLANG), reason=f"needs {CLANG} and its libc++")


def build(name, targets, *settings):
    folder = ROOT / "build" / f"native-{name}"
    run("cmake", "--fresh", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DFGAN_WERROR=ON", *settings)
    run("cmake", "--build", folder, "--target", *targets)
    return folder / "tests" / "native"


@pytest.fixture(scope="module")
def host():
    return build("host", ["probe"], "-DCMAKE_CXX_FLAGS=-O1")


@pytest.fixture(scope="module")
def arm():
    settings = [
        f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    ]
    return build("arm", ["probe", "check_kernels"], *settings, "-DCMAKE_CXX_FLAGS=-O2 -static")


def probe(command, name, role, v):
    dtype = str(v.dtype).removeprefix("torch.")
    loss = get_divergence(name)
    result = subprocess.run(
        [*command, dtype, loss.name, str(loss.parameter or 0), role],
        input=v.numpy().tobytes(),
        capture_output=True,
        check=True,
    )
    return list(torch.frombuffer(bytearray(result.stdout), dtype=v.dtype).view(3, -1))


def check_both_types(command, name, role):
    v = spread(2000)
    accuracy.check_curve(probe(command, name, role, v), name, role, v)
    # The installed float64 kernels are held to mpmath; each may be off by its own limit.
    v = v.double() * 1.1
    exact = kernel_derivatives(name, role, v, 3)
    limits = [2 * accuracy.limit(name, role, order) for order in range(3)]
    # The installed kernels may have flushed subnormal results.
    found = [y.where(y.abs() >= 2.0**-1022, y * 0) for y in probe(command, name, role, v)]
    accuracy.check(found, exact, v, accuracy.is_closed_form(name, role), limits)


@needs_fma
@pytest.mark.parametrize(("name", "role"), CURVES)
@given(v=logits(torch.float32))
def test_scalar_form_property(name, role, host, v):
    accuracy.check_curve(probe([host / "probe", "scalar"], name, role, v), name, role, v)


@needs_fma
@pytest.mark.parametrize(("name", "role"), CURVES)
def test_scalar_form(name, role, host):
    check_both_types([host / "probe", "scalar"], name, role)


def test_emulated_cuda_and_cpu_kernels_under_sanitizers():
    flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"
    programs = build("sanitized", ["check_kernels"], f"-DCMAKE_CXX_FLAGS={flags}")
    assert "150 cases agree" in run(programs / "check_kernels", 150)


@needs_arm
@pytest.mark.parametrize(("name", "role"), CURVES)
def test_arm_values(name, role, arm):
    check_both_types(["qemu-aarch64", arm / "probe", "vector"], name, role)


@needs_arm
def test_arm_layouts_and_sums(arm):
    assert "40 cases agree" in run("qemu-aarch64", arm / "check_kernels", 40)


@needs_clang
def test_clang_with_libcxx_as_on_macos():
    flags = "-O1 -stdlib=libc++"
    programs = build(
        "clang", ["check_kernels"], f"-DCMAKE_CXX_COMPILER={CLANG}", f"-DCMAKE_CXX_FLAGS={flags}"
    )
    assert "40 cases agree" in run(programs / "check_kernels", 40)
