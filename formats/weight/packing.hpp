// Between dense rows and packed weights.
#pragma once

#include "formats/weight/sparsity.hpp"

namespace nmgen {

/// Consecutive rows of a dense matrix that start at a band, so that they pack as a weight of their own.
struct DenseRows {
  std::span<const std::byte> bytes;  ///< [info.n, info.k]
  WeightInfo info;
  std::string_view name;  ///< The whole matrix, for messages.
  int64_t first_row = 0;  ///< Where in it these rows start, for messages.

  const std::byte* row(int64_t index) const { return bytes.data() + index * info.k * size_of(info.dtype); }

  DenseRows slice(int64_t first, int64_t end) const {
    return {{row(first), row(end)}, {end - first, info.k, info.dtype, info.pattern}, name, first_row + first};
  }

  DenseRows band(int64_t index) const {
    return slice(index * info.pattern.grain_rows, std::min(info.n, (index + 1) * info.pattern.grain_rows));
  }
};

/// Sets each of a band's groups to the `keep` grains that it stores.
using ChooseGrains = void(const DenseRows& band, std::span<GrainMask> groups);

/// Chooses the grains that are not zero. Throws where there are too many.
void occupied_grains(const DenseRows& band, std::span<GrainMask> groups);

/// Stores the chosen grains and drops the others.
PackedWeight pack_rows(const DenseRows& rows, ChooseGrains& choose);

/// Packs a row-major [n, k] matrix. Throws, naming `name`, the row and the columns, where it breaks the pattern.
PackedWeight pack_weight(std::span<const std::byte> dense, const WeightInfo& info, std::string_view name);

/// The row-major [n, k] matrix. Codes are decoded in fp32, and rounded to the dtype.
std::vector<std::byte> unpack_weight(const PackedWeight& weight);

/// Sets bit i of `bits` where element i of `row` is not zero, and leaves the other bits as they are.
void mark_non_zeros(const std::byte* row, int64_t count, DType dtype, std::span<uint64_t> bits);

/// Turns a row-major [rows, columns] matrix into [columns, rows].
std::vector<std::byte> transpose(std::span<const std::byte> matrix, int64_t rows, int64_t columns, DType dtype);

}  // namespace nmgen
