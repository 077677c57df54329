#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/codes.hpp"

namespace nmgen {

/// The scales and zero points of a weight that is being made. Threads may write different rows at once.
class ScaleTables {
 public:
  explicit ScaleTables(const WeightInfo& info);

  /// The inverse of `read_scalings`, for a row of the scales. It rounds each scale to its type.
  void write(int64_t scale_row, std::span<const Scaling> scalings);

  void move_to(PackedWeight& weight);

 private:
  WeightInfo info_;
  std::vector<std::byte> scales_;
  std::vector<std::byte> group_scales_;
  std::vector<std::byte> zero_points_;
};

}  // namespace nmgen
