// Which grains a packed weight keeps, and the bits that record them.
#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// Bit i is set where a group keeps its grain i.
using GrainMask = uint64_t;

/// A band is the `grain_rows` rows that share one row of positions. This many bands make a task that is worth a thread.
int64_t bands_per_task(const WeightInfo& info);
inline int64_t rows_per_task(const WeightInfo& info) { return bands_per_task(info) * info.pattern.grain_rows; }

/// Writes one row of positions. Each of `groups` has exactly `keep` bits set.
void write_positions(const Pattern& pattern, std::span<const GrainMask> groups, std::byte* row);

/// Sets `columns` to the column of each value in a row that keeps `groups`. Those of a short last group may pass k.
void list_columns(const Pattern& pattern, std::span<const GrainMask> groups, std::vector<int64_t>& columns);

/// Drops the columns past k, which are the last.
std::span<const int64_t> inside_row(std::span<const int64_t> columns, int64_t k);

/// Finds the columns of a packed weight's values, whose positions must be valid. One for each thread.
class ColumnReader {
 public:
  explicit ColumnReader(const PackedWeight& weight) : weight_(weight), groups_(weight.info.groups_per_row()) {}

  /// Ascending, and valid until the next call.
  std::span<const int64_t> columns(int64_t row);

 private:
  const PackedWeight& weight_;
  int64_t band_ = -1;
  std::vector<GrainMask> groups_;
  std::vector<int64_t> columns_;
};

/// Throws, naming `name`, unless each group names `keep` of its grains in order, and all values past k are zero.
void check_positions(const PackedWeight& weight, std::string_view name);

}  // namespace nmgen
