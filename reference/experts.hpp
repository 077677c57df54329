// The float64 results of a mixture of experts, and routes to check and time it with.
#pragma once

#include "formats/weight/experts_spec.hpp"
#include "reference/linear.hpp"

namespace nmgen {

/// One expert's projection of each row of x, with its activation. Each row has outliers of its own.
Reference projection_reference(const Projection& projection, const PackedLayer& layer, std::span<const float> x);

/// The whole layer's y. As in the kernels, each projection's output is rounded to the layer's dtype. `ids` count from
/// the layer's first expert.
std::vector<double> experts_reference(const ExpertsSpec& spec, const std::array<std::vector<PackedLayer>, 2>& layers,
                                      std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const float> routing_weights);

/// Under `skewed`, a tenth of the experts get half of the pairs, as far as a token's can still differ.
enum class Routing { uniform, skewed };

/// [m, active] ids, among all that the router has.
std::vector<int32_t> random_routes(const ExpertCounts& counts, int64_t m, Routing routing, uint64_t seed);

}  // namespace nmgen
