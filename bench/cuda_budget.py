"""Count the machine instructions of the CUDA streaming loops against an H100's memory bandwidth.

Needs nvcc, and nvdisasm on PATH (`pip install nvidia-cuda-nvdisasm` has it), but no GPU. This is
arithmetic on compiled code and no measurement: it shows whether instruction issue can keep up
with memory, not whether memory is kept busy.
"""

import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
# H100 SXM: 132 multiprocessors, 128 lanes each, at 1.755 GHz; copies reach about 90% of 3.35 TB/s.
INSTRUCTIONS_PER_SECOND, BYTES_PER_SECOND = 132 * 128 * 1.755e9, 0.9 * 3.35e12
PER_LANE = 8
SHAPES = ["Softplus", "CentredSoftplus", "Exp", "Expm1", "Tanh", "Parabola", "Hinge", "Linear"]
SHAPES += ["Tabulated", *(f"{name}Conjugate" for name in ("Jeffrey", "WeightedJs", "Alpha"))]
CODECS = {"float32": ("Plain<float>", 4), "bfloat16": ("Bfloat16", 2)}
# Each loop in a kernel of its own, so that it can be found by name.
LOOPS = """
extern "C" __global__ void forward_{name}(const Batch<float> batch, LaneSum<float>* out) {{
  Deal deal(batch, 0);
  LaneSum<float> sum{{}};
  const auto shape = reinterpret<{shape}<float>>(batch.job.terms[0].parts[0].constants);
  stream_terms<0, {codec}>(batch.segments[0], shape, deal,
    [&](auto& y, int64_t) {{ sum.add(y); }});
  out[threadIdx.x] = sum;
}}
extern "C" __global__ void backward_{name}(const Batch<float> batch, float gain) {{
  Deal deal(batch, 0);
  const auto shape = reinterpret<{shape}<float>>(batch.job.terms[0].parts[0].constants);
  stream_map<1, {codec}>(batch.segments[0], shape, gain, deal);
}}
"""


def disassemble() -> str:
    source = '#include "cuda/kernels.cuh"\nusing namespace fgan;\nusing namespace fgan::cuda;\n'
    for shape in SHAPES:
        for dtype, (codec, _) in CODECS.items():
            source += LOOPS.format(name=f"{shape}_{dtype}", shape=shape, codec=codec)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loops.cu").write_text(source)
        flags = ["-std=c++20", "-O3", "--fmad=false", "--expt-relaxed-constexpr", "-arch=sm_90"]
        subprocess.run(
            ["nvcc", *flags, f"-I{ROOT / 'csrc'}", "-cubin", "loops.cu"], cwd=folder, check=True
        )
        return subprocess.check_output(["nvdisasm", "-c", "loops.cubin"], cwd=folder, text=True)


def loop_length(listing: str) -> int:
    """The instructions in the longest loop, rarely taken branches within it included."""
    lengths = []
    for branch in re.finditer(r"BRA `\((\.L_x_\d+)\)", listing):
        start = listing.find(f"{branch[1]}:")
        body = listing[start : branch.end() + 2]
        if "LDGSTS" in body:  # the asynchronous load
            lengths.append(body.count(";"))
    return max(lengths)


if __name__ == "__main__":
    listings = dict(part.split(":", 1) for part in disassemble().split("\n.text.")[1:])
    print("| shape | dtype | forward | backward | share of copy bandwidth that this allows |")
    print("|---|---|---|---|---|")
    for shape in SHAPES:
        for dtype, (_, size) in CODECS.items():
            counts = [
                loop_length(listings[f"{way}_{shape}_{dtype}"]) / PER_LANE
                for way in ("forward", "backward")
            ]
            memory = [size / BYTES_PER_SECOND, 2 * size / BYTES_PER_SECOND]
            time = sum(
                max(n / INSTRUCTIONS_PER_SECOND, t) for n, t in zip(counts, memory, strict=True)
            )
            share = sum(memory) / time
            print(f"| {shape} | {dtype} | {counts[0]:.0f} | {counts[1]:.0f} | {share:.0%} |")
