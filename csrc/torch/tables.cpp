#include "torch/tables.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <map>
#include <mutex>

namespace fgan {
namespace {

struct Stored {
  at::Tensor floats, doubles;
  std::array<Table, 2> tables;
};

Stored store(FittedTables fitted, c10::Device device) {
  // Whatever mode or transform the first call runs under, these are plain tensors.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const at::Tensor rows =
      at::from_blob(fitted.rows.data(), {int64_t(fitted.rows.size())}, at::kDouble);
  Stored stored{
      rows.to(at::kFloat).to(device), rows.to(device, at::kDouble, false, /*copy=*/true), {}};
  const int rows_a_table = int(fitted.rows.size() / kRowWidth / 2);
  for (int i = 0; i < 2; ++i) {
    const double* ends = &fitted.ends[4 * i];
    stored.tables[i] = {
        static_cast<const Row<float>*>(stored.floats.const_data_ptr()) + i * rows_a_table,
        static_cast<const Row<double>*>(stored.doubles.const_data_ptr()) + i * rows_a_table,
        rows_a_table / 4 - 1,
        {ends[0], ends[1]},
        {ends[2], ends[3]}};
  }
  return stored;
}

}  // namespace

const std::array<Table, 2>& tables_of(std::string_view formula, c10::Device device) {
  using Key = std::tuple<std::string, c10::DeviceType, c10::DeviceIndex>;
  // Never destroyed, as CUDA may be gone by then.
  static auto& known = *new std::map<Key, Stored, std::less<>>;
  static std::mutex mutex;
  const std::tuple key{formula, device.type(), device.index()};
  {
    const std::lock_guard lock(mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second.tables;
  }
  // Unlocked, since this waits for Python's lock.
  Stored stored = store(fit_formula(std::string(formula)), device);
  const std::lock_guard lock(mutex);
  return known.emplace(Key(key), std::move(stored)).first->second.tables;
}

}  // namespace fgan
