#include "runtime/stacked_layers.hpp"

#include <algorithm>
#include <array>

#include "formats/weight/slicing.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

SharedBytes joined(const SharedBytes& first, const SharedBytes& second) {
  std::vector<std::byte> bytes(first.bytes.begin(), first.bytes.end());
  bytes.insert(bytes.end(), second.bytes.begin(), second.bytes.end());
  return SharedBytes::own(std::move(bytes));
}

void give_each_row_its_scale(PackedWeight& weight) {
  weight.info.quant.scales = ScaleShape::channel;
  for (SharedBytes* part : {&weight.scales, &weight.zero_points}) {
    std::vector<std::byte> bytes;
    for (int64_t row = 0; row < weight.info.n; ++row) bytes.insert(bytes.end(), part->bytes.begin(), part->bytes.end());
    *part = SharedBytes::own(std::move(bytes));
  }
}

void require_stackable(const PackedLayer& first, const PackedLayer& second, std::string_view gate,
                       std::string_view up) {
  const WeightInfo& info = first.weight.info;
  if (!std::ranges::equal(first.weight.permutation.bytes, second.weight.permutation.bytes)) {
    fail("{} and {} have different permutations, so they must run as two layers", gate, up);
  }
  if (info != second.weight.info || first.bias.bytes.size() != second.bias.bytes.size()) {
    fail("{} and {} must have the same shape, dtype, pattern and quant, and both or neither a bias", gate, up);
  }
  if (info.n % info.pattern.grain_rows != 0) {
    fail("{} has {} rows, so its last grain of {} would run into {}", gate, info.n, info.pattern.grain_rows, up);
  }
  if (info.quant.scales == ScaleShape::block && info.n % Quant::block_size != 0) {
    fail("{} has {} rows, so its last block of {} would share a scale with {}", gate, info.n, Quant::block_size, up);
  }
  if (!std::ranges::equal(first.weight.group_ids.bytes, second.weight.group_ids.bytes)) {
    fail("{} and {} have different group ids, so they must run as two layers", gate, up);
  }
  if (!std::ranges::equal(first.weight.input_scale.bytes, second.weight.input_scale.bytes)) {
    fail("{} and {} have different input scales, so they must run as two layers", gate, up);
  }
}

}  // namespace

PackedLayer stack_layers(PackedLayer first, PackedLayer second, std::string_view gate, std::string_view up) {
  require_stackable(first, second, gate, up);
  if (first.weight.info.quant.scales == ScaleShape::tensor) {
    give_each_row_its_scale(first.weight);
    give_each_row_its_scale(second.weight);
  }
  return {stack_weights(std::array{first.weight, second.weight}).value(), joined(first.bias, second.bias)};
}

}  // namespace nmgen
