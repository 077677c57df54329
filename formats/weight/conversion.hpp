// Changes of dtype. They round to nearest, and throw where a finite value would become infinite.
#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// `first_row` is the place of these rows in the whole matrix. A quantised weight keeps its codes and its quant's
/// text, so scales that had the layer's dtype by default change with it.
PackedWeight convert_weight(const PackedWeight& weight, DType dtype, std::string_view name, int64_t first_row = 0);

/// For a tensor of fp32, fp16 or bf16.
SharedBytes convert_tensor(const TensorInfo& tensor, const SharedBytes& values, DType dtype);

}  // namespace nmgen
