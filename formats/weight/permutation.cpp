#include "formats/weight/permutation.hpp"

#include <numeric>
#include <utility>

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
  stored.permutation = SharedBytes::copy_of(std::as_bytes(std::span(permutation)));
  return stored;
}

void require_permutable(const Quant& quant) {
  if (!quant.group_ids && quant.outliers == 0) return;
  fail("a permuted weight cannot have the quant option '{}'; leave out that option, or the permutation",
       quant.group_ids ? "group-ids" : "outliers");
}

}  // namespace nmgen
