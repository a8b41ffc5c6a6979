"""What nvcc makes of the kernels. It needs no GPU."""

import re
import shutil

import pytest

from support import ROOT, run

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvcc") and shutil.which("nvdisasm")), reason="needs nvcc and nvdisasm"
)
# Narrowing is left out: it is how a float64 weight is read.
FP64 = re.compile(r"\b(?:DADD|DMUL|DFMA|DSETP|DMNMX|MUFU\.\w+64H|[FI]2F\.F64)\b")


def compiled(real, architecture, folder):
    """The machine code of each kernel, by its name."""
    flags = ["-std=c++20", "-O3", "--fmad=false", "--expt-relaxed-constexpr", "-cubin"]
    source = [f"-I{ROOT / 'csrc'}", f"-DFGAN_REAL={real}", ROOT / "csrc" / "cuda" / "launch.cu"]
    run("nvcc", *flags, f"-arch={architecture}", *source, cwd=folder)
    listing = run("nvdisasm", "-c", folder / "launch.cubin")
    kernels = dict(part.split(":", 1) for part in listing.split("\n.text.")[1:])
    assert len(kernels) == 8
    return kernels


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return compiled("float", "sm_86", tmp_path_factory.mktemp("float"))  # an RTX 30 card


@pytest.fixture(scope="module")
def doubles(tmp_path_factory):
    return compiled("double", "sm_90", tmp_path_factory.mktemp("double"))


@pytest.mark.parametrize("real", ["floats", "doubles"])
def test_wide_accesses_and_no_spills_or_atomics(real, request):
    for name, code in request.getfixturevalue(real).items():
        assert not re.search(r"\b(LDL|STL|ATOMG?|ATOMS|REDG?)\b", code), name
        assert "finish_kernel" in name or re.search(r"LDG\S*\.128", code), name
        assert "map_kernel" not in name or re.search(r"STG\S*\.128", code), name


def test_float_kernels_use_fp64_once_a_block(floats):
    for name, code in floats.items():
        if "finish_kernel" in name:  # one warp for the whole call
            continue
        # After its one barrier, only the first warp of a block is left.
        every_thread, *first_warp = code.split("BAR.SYNC")
        assert FP64.findall(every_thread) == [], name
        if "map_kernel" not in name:
            (tail,) = first_warp
            assert 0 < len(FP64.findall(tail)) <= (40 if "sum_kernelILi5" in name else 10), name


def test_the_tight_loops_load_sixteen_bytes_asynchronously(floats):
    for kernel in ("sum_kernelILi1", "map_kernelILi0", "map_kernelILi1"):
        (code,) = (code for name, code in floats.items() if kernel in name)
        assert {load.split(".")[-1] for load in re.findall(r"LDGSTS\S*", code)} == {"128"}
        # Each loop leaves two later tiles of floats in flight, or five of halves.
        assert set(re.findall(r"DEPBAR\.LE SB0, (\w+)", code)) == {"0x2", "0x5"}
