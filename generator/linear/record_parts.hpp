// The host's side of templates/linear/records/record_parts.cuh.
#pragma once

#include "layouts/records.cuh"

namespace nmgen {

/// The most values that one load can bring, if stretches of values start and end at multiples of `multiple`.
int values_per_load(const kernels::RecordLayout& layout, int multiple);

/// The registers that hold `values`, which come `load_values` at a time, and the positions of `groups` groups.
int part_registers(const kernels::RecordLayout& layout, int values, int load_values, int groups);

}  // namespace nmgen
