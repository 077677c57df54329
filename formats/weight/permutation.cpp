#include "formats/weight/permutation.hpp"

#include <numeric>
#include <utility>

#include "formats/numbers/codecs.hpp"
#include "support/errors.hpp"

namespace nmgen {

Permutation identity_permutation(int64_t size) {
  Permutation permutation(size);
  std::iota(permutation.begin(), permutation.end(), 0);
  return permutation;
}

Permutation permutation_of(const PackedWeight& weight) {
  Permutation permutation(weight.permutation.bytes.size() / sizeof(int32_t));
  std::ranges::copy(weight.permutation.bytes, std::as_writable_bytes(std::span(permutation)).begin());
  return permutation;
}

PackedWeight with_permutation(PackedWeight stored, const Permutation& permutation) {
  stored.info.permuted = !permutation.empty();
  if (stored.info.permuted) require_permutable(stored.info.quant);
  const auto bytes = std::as_bytes(std::span(permutation));
  stored.permutation = SharedBytes::own({bytes.begin(), bytes.end()});
  return stored;
}

std::vector<std::byte> permute_columns(std::span<const std::byte> rows, DType dtype, const Permutation& permutation) {
  std::vector<std::byte> permuted(rows.size());
  with_element(dtype, [&, from = rows.data(), to = permuted.data()]<class Element>(Element) {
    const int64_t count = std::ssize(rows) / size_of(dtype);
    for (int64_t index = 0; index < count;) {
      const int64_t first = index;
      for (const int32_t column : permutation) store(to, index++, load<typename Element::Bits>(from, first + column));
    }
  });
  return permuted;
}

void restore_columns(std::span<std::byte> row, const PackedWeight& weight) {
  const std::vector<std::byte> stored(row.begin(), row.end());
  with_element(weight.info.dtype, [&]<class Element>(Element) {
    for (int64_t column = 0; column < weight.info.k; ++column) {
      store(row.data(), callers_column(weight, column), load<typename Element::Bits>(stored.data(), column));
    }
  });
}

void require_permutable(const Quant& quant) {
  if (!quant.group_ids && quant.outliers == 0) return;
  fail("a permuted weight cannot have the quant option '{}'; leave out that option, or the permutation",
       quant.group_ids ? "group-ids" : "outliers");
}

void check_permutation(const PackedWeight& weight, std::string_view name) {
  std::vector<bool> is_taken(weight.info.k);
  for (const int32_t column : permutation_of(weight)) {
    const bool exists = column >= 0 && column < weight.info.k;
    if (!exists || is_taken[column]) {
      fail("{} is damaged: its permutation names column {}{}; pack the model again", name, column,
           exists ? " twice" : ", which does not exist");
    }
    is_taken[column] = true;
  }
}

}  // namespace nmgen
