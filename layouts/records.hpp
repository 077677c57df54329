// Any weight, as records of a few groups of one row: templates/layouts/records.cuh.
#pragma once

#include "layouts/strips.hpp"

namespace nmgen {

class Records : public StripLayout {
 public:
  explicit Records(const LinearSpec& spec);

  /// They do if the weight is not quantised, and a group fits in a step.
  static bool suit_tensor_cores(const WeightInfo& info);

 private:
  Grid grid() const override;
  void write_values(const PackedWeight& weight, std::span<std::byte> bytes) const override {
    write_strips(weight, bytes);
  }
  std::vector<LayoutJob> value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const override;
  void read_values(std::span<const std::byte> bytes, PackedWeight& weight) const override {
    read_strips(bytes, weight);
  }

  kernels::RecordLayout records_;
};

// The host's side of templates/linear/records/record_parts.cuh.

/// The most values that one load can bring, if stretches of values start and end at multiples of `multiple`.
int values_per_load(const kernels::RecordLayout& layout, int multiple);

/// The registers that hold `values`, which come `load_values` at a time, and the metadata of `groups` groups.
int part_registers(const kernels::RecordLayout& layout, int values, int load_values, int groups);

}  // namespace nmgen
