// check_kernels CASES
// Runs the emulated CUDA kernels and the CPU kernels on seeded layouts, dtypes and sizes, against
// a plain loop.
#include <deque>

#include "cases.h"
#include "core/partition.h"

namespace {

struct Input {
  Array logits, weight, label, upstream, out;
};

template <class T>
Input draw_input(bool large, bool plain, bool labelled, int order) {
  // Sizes straddle a packet, a vector, a warp's tile, a CPU block and a CPU tile.
  Shape shape = {pick<int64_t>({0, 1, 3, 4, 5, 16, 17, 131, 132, 255, 256, 257, 511, 513, 2049})};
  if (below(2)) shape = {1 + below(4), 1 + below(3), 1 + below(20), pick<int64_t>({1, 3, 8, 33})};
  if (large) shape = {3, 8000 + below(16000)};
  const auto any_order = [&] {
    Shape dims(shape.size());
    std::iota(dims.rbegin(), dims.rend(), 0);
    if (below(3) == 0) std::shuffle(dims.begin(), dims.end(), generator);
    return dims;
  };
  const auto companion = [&](Dtype dtype, bool scalar) {
    Shape sizes = shape;
    for (int64_t& size : sizes) size = scalar || below(4) == 0 ? 1 : size;
    return Array(dtype, sizes, any_order(), pick({1, 1, 1, 3}), pick({0, 0, 1}));
  };
  const Shape dims = any_order();
  Input input;
  input.logits =
      Array(any_float<T>(), shape, dims, plain ? 1 : pick({1, 1, 2, 3}), plain ? 0 : below(8));
  if (!plain && below(2))
    input.weight = companion(
        below(2) ? pick({Dtype::kByte, Dtype::kInt32, Dtype::kInt64}) : any_float<T>(), false);
  if (labelled) input.label = companion(below(3) ? any_float<T>() : Dtype::kByte, false);
  if (below(4)) input.upstream = companion(any_float<T>(), plain || below(2));
  input.out = Array(order > 0 && below(4) ? input.logits.dtype : kDtypeOf<T>, shape, dims, 1, 0);
  return input;
}

// The CPU kernels behind the interface of the CUDA launcher.
template <class T>
struct OnCpu {
  const cpu::KernelsOf<T>& kernels;

  void map(const Job<T>& job, int order, std::span<const Segment> segments) const {
    for (const Segment& segment : segments) {
      const Partition cut = cpu_partition(segment.size);
      for (int64_t t = 0; t < cut.tiles(); ++t)
        kernels.map(job, order, segment, cut.begin(t), cut.end(t));
    }
  }

  void sum(const Job<T>& job, bool stats, std::span<const Segment> segments, const Results& results,
           const cuda::Allocate&) const {
    const auto run = [&](auto totals) {
      for (Segment segment : segments) {
        segment.out = nullptr;
        totals.add(segment, kernels.sum(job, stats, segment, 0, segment.size));
      }
      totals.write(results);
    };
    stats ? run(Totals<kStatsChannels>{}) : run(Totals<1>{});
  }
};

template <class T>
class Case {
 public:
  explicit Case(int seed) : order_(seed % 3), stats_(below(4) == 0), mean_(stats_ || below(2)) {
    const bool labelled = !stats_ && below(3) == 0;
    job_ = any_job<T>(labelled);
    const bool large = below(4) == 0, plain = below(2);
    const int count = large ? 2 : pick({1, 2, 2, 5, 16, 17, 35});
    for (int i = 0; i < count; ++i) {
      Input& input =
          inputs_.emplace_back(draw_input<T>(large, plain, labelled && i < count / 2, order_));
      if (stats_) input.weight = {};
      Segment& segment = segments_.emplace_back();
      expect(arrange(segment, input.out.strides, input.logits.view(), input.weight.view(),
                     input.label.view(), input.upstream.view()),
             "arrange");
      segment.out = input.out.data(), segment.out_dtype = input.out.dtype;
      segment.divisor = mean_ ? double(segment.size) : 1;
      segment.side = i >= count / 2;
    }
  }

  bool is_small() const {
    int64_t tiles = 0;
    for (const Segment& segment : segments_) tiles += Partition{segment.size, 256}.tiles();
    return tiles <= 16;
  }

  template <class Device>
  void check(const Device& device) {
    check_map(device);
    check_sum(device);
  }

  // A sum that has outputs writes there what `map` does with no factor, and is itself unchanged.
  void check_slopes(const cpu::KernelsOf<T>& kernels) {
    for (size_t s = 0; s < inputs_.size(); ++s) {
      Segment segment = segments_[s];
      segment.upstream.access = Access::kAbsent, segment.divisor = 1;
      std::vector<char>& bytes = inputs_[s].out.bytes;
      kernels.map(job_, 1, segment, 0, segment.size);
      const std::vector<char> expected = bytes;
      std::ranges::fill(bytes, char(0xff));
      const double with = kernels.sum(job_, false, segment, 0, segment.size).terms.value();
      expect(bytes == expected, "a slope differs");
      segment.out = nullptr;
      expect(with == kernels.sum(job_, false, segment, 0, segment.size).terms.value(),
             "slopes change the sum");
    }
  }

 private:
  template <class Device>
  void check_map(const Device& device) {
    for (Input& input : inputs_) std::ranges::fill(input.out.bytes, char(0xff));
    device.map(job_, order_, segments_);
    for (size_t s = 0; s < inputs_.size(); ++s) {
      Input& in = inputs_[s];
      const Shape& shape = in.logits.sizes;
      for (int64_t i = 0; i < segments_[s].size; ++i) {
        const double factor =
            in.weight.at(i, shape) * in.upstream.at(i, shape) / segments_[s].divisor.exact;
        const double exact = factor * term(s, order_, i);
        const double allowed = allowed_error<T>(in.out.dtype, exact, factor);
        expect(std::abs(in.out.at(i, shape) - exact) <= allowed, "an element differs");
      }
    }
  }

  template <class Device>
  void check_sum(const Device& device) {
    double found[kStatsChannels] = {};
    long double exact[kStatsChannels] = {}, scale = 1;
    const size_t real = inputs_.size() / 2;
    Results results{{}, Dtype::kFloat64, {double(real), double(inputs_.size() - real)}};
    for (int c = 0; c < kStatsChannels; ++c) results.data[c] = &found[c];
    std::vector<char> scratch;
    device.sum(job_, stats_, segments_, results, [&](size_t bytes) {
      scratch.resize(bytes);
      return scratch.data();
    });

    for (size_t s = 0; s < inputs_.size(); ++s) {
      Input& in = inputs_[s];
      const int side = segments_[s].side;
      long double terms = 0, correct = 0, logits = 0;
      for (int64_t i = 0; i < segments_[s].size; ++i) {
        const double v = in.logits.at(i, in.logits.sizes);
        const double y = in.weight.at(i, in.logits.sizes) * term(s, 0, i);
        terms += y, logits += v, correct += (v > job_.threshold) != side;
        scale += (std::abs(y) + 1) / segments_[s].divisor.exact;
      }
      exact[0] += (stats_ ? -terms : terms) / segments_[s].divisor.exact;
      exact[kRealAccuracy + side] += correct / segments_[s].divisor.exact;
      exact[kRealLogit + side] += logits / segments_[s].divisor.exact;
    }
    for (int c = 0; c < (stats_ ? int(kStatsChannels) : 1); ++c) {
      const double wanted = double(exact[c]) / (c ? results.tensors[(c - 1) % 2].exact : 1);
      expect(std::isnan(wanted) ? std::isnan(found[c])
                                : std::abs(found[c] - wanted) <= kTolerance<T> / 4 * scale,
             "a sum differs");
    }
  }

  double term(size_t s, int order, int64_t i) {
    Array& logits = inputs_[s].logits;
    return scalar_term(job_.terms[segments_[s].side], order, T(logits.at(i, logits.sizes)),
                       T(inputs_[s].label.at(i, logits.sizes)));
  }

  int order_;
  bool stats_, mean_;
  Job<T> job_;
  std::deque<Input> inputs_;
  std::vector<Segment> segments_;
};

template <class T>
void check_case(int seed) {
  generator.seed(seed);
  context = "case " + std::to_string(seed) + " on emulated CUDA";
  Case<T> drawn(seed);
  emulator::launches = 0;
  // So few multiprocessors make every warp take many tiles.
  drawn.check(cuda::Launcher<T>{{nullptr, 1 + below(2)}});
  expect(!drawn.is_small() || emulator::launches == 2, "small inputs take one launch each way");

  for (const cpu::Kernels* table : cpu_kernels()) {
    context = "case " + std::to_string(seed) + " on " + table->name;
    drawn.check(OnCpu<T>{*table});
    drawn.check_slopes(*table);
  }
}

// Sizes that no test could allocate.
void check_huge_indices() {
  context = "huge indices";
  for (const int64_t size :
       {(int64_t{1} << 31) - 2, (int64_t{1} << 32) + 8, (int64_t{1} << 40) + 1}) {
    const Partition cut = cpu_partition(size);
    expect(cut.tiles() <= kMaxCpuTiles && cut.begin(0) == 0, "the tiles are bounded");
    for (int64_t t = 1; t < cut.tiles(); ++t) expect(cut.begin(t) == cut.end(t - 1), "tiles abut");
    for (const Partition partition : {cut, Partition{size, 256}}) {
      const int64_t last = partition.tiles() - 1;
      expect(partition.begin(last) < size && partition.end(last) == size,
             "the last tile ends the segment");
    }
  }
  const int64_t rows = (1 << 20) + 1, sizes[] = {rows, rows}, strides[] = {rows, 1},
                transposed[] = {1, rows};
  Segment segment{};
  arrange(segment, strides, {nullptr, {}, sizes, strides, true},
          {nullptr, {}, sizes, transposed, true}, {});
  const Position position = locate(segment, segment.weight, (rows - 1) * rows + rows - 2);
  expect(position.offset == (rows - 2) * rows + rows - 1 && position.run == 2,
         "an offset past 2^32");
}

// The mean of terms near the largest float is finite.
void check_sum_without_overflow() {
  context = "huge terms";
  const std::vector<float> logits(1000, 3e38f);
  const int64_t size[] = {1000}, stride[] = {1};
  Segment segment{};
  arrange(segment, stride, {logits.data(), Dtype::kFloat32, size, stride, true}, {}, {});
  segment.divisor = 1000;
  float mean = 0;
  const Job<float> job{{prepare<float>(recipe_for("conjugate", find_loss("gan")))}, 0};
  cuda::Launcher<float>{{nullptr, 1}}.sum(job, false, {&segment, 1}, {{&mean}, Dtype::kFloat32, {}},
                                          nullptr);
  expect(mean == 3e38f, "the mean overflowed");
}

// A tenth of e^90 is a float, although e^90 is not.
void check_share_without_overflow() {
  context = "a share of a huge term";
  const float logits[] = {91, 1, 1000}, labels[] = {0.875, 0, 1};
  float out[3];
  const int64_t size[] = {3}, stride[] = {1};
  Segment segment{};
  arrange(segment, stride, {logits, Dtype::kFloat32, size, stride, true}, {},
          {labels, Dtype::kFloat32, size, stride, true});
  segment.divisor = 1, segment.out = out, segment.out_dtype = Dtype::kFloat32;
  const Job<float> job{{prepare<float>(recipe_for("critic", find_loss("kl"), nullptr, {0, true}))},
                       0};
  cuda::Launcher<float>{{nullptr, 1}}.map(job, 0, {&segment, 1});
  expect(std::abs(out[0] / (std::exp(90.) / 8) - 1) < 1e-6 && std::abs(out[1] - 1) < 1e-6 &&
             out[2] == -1000,
         "a term differs");
}

}  // namespace

int main(int, char** words) {
  check_huge_indices();
  check_sum_without_overflow();
  check_share_without_overflow();
  const int cases = std::stoi(words[1]);
  for (int seed = 0; seed < cases; ++seed) {
    (seed % 4 ? check_case<float> : check_case<double>)(seed);
    check_pairs(seed);
  }
  std::printf("%d cases agree\n", cases);
}
