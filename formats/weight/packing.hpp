// Between dense rows and packed weights.
#pragma once

#include <functional>

#include "formats/weight/sparsity.hpp"

namespace nmgen {

/// Writes the rows from `first` to `end` of a matrix to `out`. Safe on several threads.
using ReadRows = std::function<void(int64_t first, int64_t end, std::byte* out)>;

/// Those rows in a new buffer, which several threads fill.
SharedBytes read_rows(const ReadRows& read, int64_t first, int64_t end, int64_t row_bytes);

/// A dense matrix, or consecutive rows of one that start at a band, so that they pack as a weight of their own.
struct DenseRows {
  SharedBytes values;     ///< [info.n, info.k], unless there is `decode`.
  WeightInfo info;        ///< Its pattern is the one to pack or prune them to.
  std::string_view name;  ///< The whole matrix, for messages.
  int64_t first_row = 0;  ///< Where in it these rows start, for messages.
  ReadRows decode = {};   ///< For a matrix that need never be whole in memory. Only its slices have `values`.

  const std::byte* row(int64_t index) const { return values.bytes.data() + index * info.dense_row_bytes(); }

  /// It may point into this.
  DenseRows slice(int64_t first, int64_t end) const;

  DenseRows band(int64_t index) const {
    return slice(index * info.pattern.grain_rows, std::min(info.n, (index + 1) * info.pattern.grain_rows));
  }

  /// With its columns moved from the caller's order to the stored one. It points into both.
  DenseRows permuted(const Permutation& permutation) const;

  /// A bit for each column, which is set where any row is not zero, and then a word of zeros.
  std::vector<uint64_t> non_zero_columns() const;
};

/// Sets each of a band's groups to the `keep` blocks that it stores.
using ChooseBlocks = void(const DenseRows& band, std::span<KeptBlocks> groups);

/// Chooses the blocks that are not zero. Throws where there are too many.
void occupied_blocks(const DenseRows& band, std::span<KeptBlocks> groups);

/// Stores the chosen blocks and drops the others.
PackedWeight pack_rows(const DenseRows& rows, ChooseBlocks& choose);

/// Packs a row-major [n, k] matrix. Throws, naming `name`, the row and the columns, where it breaks the pattern.
PackedWeight pack_weight(std::span<const std::byte> dense, const WeightInfo& info, std::string_view name);

/// The row-major [n, k] matrix. Codes are decoded in fp32, and rounded to the dtype.
std::vector<std::byte> unpack_weight(const PackedWeight& weight);

/// Turns a row-major [rows, columns] matrix into [columns, rows].
std::vector<std::byte> transpose(std::span<const std::byte> matrix, int64_t rows, int64_t columns, DType dtype);

}  // namespace nmgen
