// The kernels of pairwise_loss on one seeded tile, against a plain loop.
#include <set>

#include "cases.h"

namespace {

template <class T>
class PairCase {
 public:
  PairCase() : job_(any_job<T>()), scale_(T(0.75)) {
    tile_.rows = pick({1, 2, 7, 19, 40, 300});
    tile_.columns = pick({1, 5, 8, 40, 255, 256, 264, 700, 768});
    tile_.first_row = below(5), tile_.first_column = below(2) * below(9);
    const int64_t rows = tile_.first_row + tile_.rows,
                  width = tile_.first_column + tile_.columns + below(3);
    tile_.dtype = any_float<T>();
    scores_ = Array(tile_.dtype, {tile_.rows * tile_.columns}, {0}, 1, 0);
    tile_.positives.width = std::max(width, rows);
    draw_positives(rows);

    tile_.scale = below(2) ? &scale_ : nullptr;
    tile_.bias_by_column = below(3) == 0;
    bias_.resize(tile_.bias_by_column ? tile_.first_column + tile_.columns : below(2));
    for (T& x : bias_) x = T(below(9) - 4) / 8;
    tile_.bias = bias_.empty() ? nullptr : bias_.data();
    if (below(2)) {
      tile_.gains_found = gains_;
    } else {
      std::ranges::copy(gains_, tile_.gains);
    }
    tile_.wants_slopes = below(5) > 0;
    tile_.wants_of_scale = tile_.wants_slopes && below(2);
    tile_.wants_of_bias = tile_.wants_slopes && below(2);
  }

  void check_cuda() {
    const cuda::Launcher<T> launcher{{nullptr, 1}};
    // A grid serves any tile up to the size that it was chosen for.
    const cuda::PairGrid grid =
        launcher.pair_grid(tile_.rows + below(3), tile_.columns + 300 * below(2));
    check(grid.groups, [&](const PairTile<T>& tile) {
      std::vector<PairSums<double>> of_blocks(grid.blocks);
      launcher.pairs(job_, tile, grid, of_blocks.data());
      PairSums<double> sums{};
      for (const auto& [terms, of_scale, of_bias] : of_blocks) {
        sums.terms[0] += terms[0], sums.terms[1] += terms[1];
        sums.of_scale += of_scale, sums.of_bias += of_bias;
      }
      return sums;
    });
  }

  void check_cpu(const cpu::KernelsOf<T>& kernels) {
    check(1, [&](const PairTile<T>& tile) {
      std::vector<int> positives;
      positive_offsets(tile, positives);
      PairSums<Sum> sums{};
      kernels.pairs(job_, tile, positives, sums);
      return sums.values();
    });
  }

 private:
  void draw_positives(int64_t rows) {
    const int form = below(3);
    const int64_t width = tile_.positives.width;
    for (int64_t row = 0; row < rows; ++row) {
      starts_.push_back(int64_t(keys_.size()));
      for (int k = form == 2 ? pick({0, 1, 3, 90}) : 1; k > 0; --k) {
        keys_.push_back(row * width + (form == 0 ? row : below(int(width))));
      }
    }
    starts_.push_back(int64_t(keys_.size()));
    std::ranges::sort(keys_);
    tile_.positives.keys = form == 0 ? nullptr : keys_.data();
    tile_.positives.starts = form == 2 ? starts_.data() : nullptr;
  }

  template <class Run>
  void check(int groups, Run run) {
    Array slopes = scores_;
    PairTile<T> tile = tile_;
    tile.scores = slopes.data();
    std::vector<T> column_sums(tile.wants_slopes && tile.bias_by_column ? groups * tile.columns
                                                                        : 0);
    tile.column_sums = column_sums.empty() ? nullptr : column_sums.data();
    const PairSums<double> found = run(tile);

    // What is left after taking away every exact term, and the size of those terms.
    struct Rest {
      long double sum, size = 1;  // double would lose more than the kernels may
      void take(double x) { sum -= x, size += std::abs(x); }
      bool is_small() const { return std::abs(sum) <= kTolerance<T> * size; }
    };
    Rest terms[] = {{found.terms[0]}, {found.terms[1]}}, of_scale{found.of_scale},
         of_bias{found.of_bias};
    std::vector<Rest> columns(tile.columns, {0});
    for (size_t i = 0; i < column_sums.size(); ++i) columns[i % tile.columns].sum += column_sums[i];
    const std::set<int64_t> positives(keys_.begin(), keys_.end());
    const T scale = tile.scale ? scale_ : 1;
    for (int i = 0; i < tile.rows * tile.columns; ++i) {
      const int64_t row = tile.first_row + i / tile.columns,
                    column = tile.first_column + i % tile.columns;
      const int side = !positives.contains(row * tile.positives.width + column);
      const double score = scores_.at(i, scores_.sizes);
      const T v = T(score) * scale + (bias_.empty() ? 0 : bias_[tile.bias_by_column ? column : 0]);
      const double g = double(gains_[side] * scalar_term(job_.terms[side], 1, v));
      terms[side].take(scalar_term(job_.terms[side], 0, v));
      if (tile.wants_of_scale) of_scale.take(g * score);
      if (tile.wants_of_bias) of_bias.take(g);
      if (tile.column_sums) columns[i % tile.columns].take(g);
      const double exact = tile.wants_slopes ? g * scale : score;
      expect(std::abs(slopes.at(i, slopes.sizes) - exact) <= allowed_error<T>(tile.dtype, exact, 1),
             "a slope differs");
    }
    expect(terms[0].is_small() && terms[1].is_small(), "a sum of terms differs");
    expect(of_scale.is_small() && of_bias.is_small(), "a sum of slopes differs");
    expect(std::ranges::all_of(columns, &Rest::is_small), "a column's sum differs");
  }

  Job<T> job_;
  PairTile<T> tile_{};
  Array scores_;
  T scale_, gains_[2] = {T(0.5), T(0.03125)};
  std::vector<T> bias_;
  std::vector<int64_t> keys_, starts_;
};

template <class T>
void check_case(int seed) {
  generator.seed(seed);
  PairCase<T> drawn;
  context = "pairs " + std::to_string(seed) + " on emulated CUDA";
  drawn.check_cuda();
  for (const cpu::Kernels* table : cpu_kernels()) {
    context = "pairs " + std::to_string(seed) + " on " + table->name;
    drawn.check_cpu(*table);
  }
}

}  // namespace

void check_pairs(int seed) {
  (seed % 4 ? check_case<float> : check_case<double>)(seed);
}
