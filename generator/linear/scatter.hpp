// Writing a layer's trained values to its layout, with templates/linear/scatter.cuh.
#pragma once

#include "formats/numbers/number_format.hpp"
#include "generator/problem.hpp"
#include "linear/scatter_arguments.cuh"

namespace nmgen {

struct ScatterLaunch : Call {
  kernels::ScatterArguments arguments;
};

/// For every shape and layout. Its step takes a ScatterLaunch.
class ScatterProblem : public FixedProblem {
 public:
  ScatterProblem(DType of_layer, DType of_values, int piece_values, bool wide_slots)
      : dtype(of_layer), values_dtype(of_values), piece(piece_values), has_wide_slots(wide_slots) {}

  DType dtype;
  DType values_dtype;
  int piece;            ///< Values that stay together: a power of two, of up to 16 bytes in the layout.
  bool has_wide_slots;  ///< Of 64 bits, and not 32.

  std::string key() const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;
};

}  // namespace nmgen
