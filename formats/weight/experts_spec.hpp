// What a mixture-of-experts layer computes, apart from its values, its routes and its batch.
#pragma once

#include "formats/weight/linear_spec.hpp"
#include "nmgen/experts.hpp"

namespace nmgen {

/// A kernel ranks a row's outliers by one word, which has these beside a magnitude.
constexpr int outlier_column_bits = 17;

struct ExpertCounts {
  static constexpr int most_experts = 2048;

  int experts = 0;      ///< In this layer.
  int active = 0;       ///< For each token.
  int total = experts;  ///< That the router chooses from, which are more with expert parallelism.

  void require_valid() const;

  bool operator==(const ExpertCounts&) const = default;
};

/// One of the two products of every expert.
struct Projection {
  WeightInfo weight;
  bool is_down = false;
  bool gated = false;
  ExpertActivation activation = {.function = Activation::none};

  bool operator==(const Projection&) const = default;
};

struct ExpertsSpec {
  WeightInfo gate_up;
  WeightInfo down;
  ExpertCounts counts;
  bool gated = true;
  ExpertActivation activation = {};

  std::array<Projection, 2> projections() const { return {{{gate_up, false, gated, activation}, {down, true}}}; }

  /// Throws unless the weights fit together, and the counts and the activation make sense.
  void require_valid() const;

  bool operator==(const ExpertsSpec&) const = default;
};

}  // namespace nmgen
