#pragma once

#include "formats/weight/packed_weight.hpp"
#include "generator/problem.hpp"
#include "nmgen/norm.hpp"
#include "norm/arguments.cuh"

namespace nmgen {

struct NormLaunch : Call {
  kernels::NormArguments arguments;
  int64_t m = 0;
};

/// A norm, at any m. Its step takes a NormLaunch.
class NormProblem : public FixedProblem {
 public:
  static constexpr int piece_columns = 8;
  static constexpr int most_features = 32768;

  /// Throws unless they are valid.
  explicit NormProblem(const NormOptions& options);

  static bool takes(int64_t features) {
    return features > 0 && features <= most_features && features % piece_columns == 0;
  }

  /// Of the norm whose output is this layer's x. It makes codes only if each token has its own scale.
  static std::string_view codes_for(const WeightInfo& layer);

  int64_t features;
  DType dtype;
  NormKind kind;
  const NumberFormat* codes;  ///< Null for none.

  std::string key() const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;
};

}  // namespace nmgen
