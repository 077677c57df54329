#include "reference/experts.hpp"

#include <algorithm>
#include <cmath>

#include "support/random.hpp"

namespace nmgen {
namespace {

Estimate activated_gate(const ExpertActivation& activation, Estimate gate) {
  gate.value = std::min<double>(gate.value, activation.limit);
  // x · sigmoid(alpha · x) is silu(alpha · x) / alpha.
  const Estimate value = scaled(activated(activation.function, scaled(gate, activation.alpha)), 1.0 / activation.alpha);
  return activation.squared ? value * value : value;
}

Estimate activated_up(const ExpertActivation& activation, const Estimate& up) {
  const double value = std::clamp<double>(up.value, -activation.limit, activation.limit) + activation.up_offset;
  return {value, up.slack + 0x1p-23 * std::abs(value)};
}

std::vector<float> rounded_to_dtype(const ExpectedTensor& exact) {
  const std::vector<float> values(exact.values.begin(), exact.values.end());
  return to_floats(from_floats(values, exact.dtype), exact.dtype);
}

}  // namespace

Reference projection_reference(const Projection& projection, const PackedLayer& layer, std::span<const float> x) {
  const auto finish = [&](const Estimate& gate, const Estimate* up) {
    const Estimate value = activated_gate(projection.activation, gate);
    return up == nullptr ? value : value * activated_up(projection.activation, *up);
  };
  const std::vector<float> bias = to_floats(layer.bias.bytes, layer.weight.info.dtype);
  const size_t batch = layer.weight.info.quant.outliers > 0 ? layer.weight.info.k : x.size();
  Reference all;
  for (size_t first = 0; first < x.size(); first += batch) {
    all.append(linear_reference(layer.weight, {.x = x.subspan(first, batch), .bias = bias, .gated = projection.gated},
                                finish));
  }
  return all;
}

std::vector<double> experts_reference(const ExpertsSpec& spec, const std::array<std::vector<PackedLayer>, 2>& layers,
                                      std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const float> routing_weights) {
  const int64_t hidden = spec.down.n;
  std::vector<double> y(x.size());
  for (int expert = 0; expert < spec.counts.experts; ++expert) {
    std::vector<int64_t> pairs;
    std::vector<float> rows;
    for (int64_t pair = 0; pair < std::ssize(ids); ++pair) {
      if (ids[pair] != expert) continue;
      const auto token = x.subspan(pair / spec.counts.active * hidden, hidden);
      rows.insert(rows.end(), token.begin(), token.end());
      pairs.push_back(pair);
    }
    if (pairs.empty()) continue;
    for (const int i : {0, 1})
      rows = rounded_to_dtype(projection_reference(spec.projections()[i], layers[i][expert], rows));
    for (const float* row = rows.data(); const int64_t pair : pairs) {
      double* sums = &y[pair / spec.counts.active * hidden];
      for (int64_t column = 0; column < hidden; ++column) sums[column] += double{routing_weights[pair]} * *row++;
    }
  }
  return y;
}

std::vector<int32_t> random_routes(const ExpertCounts& counts, int64_t m, Routing routing, uint64_t seed) {
  Random random(seed);
  const auto popular = static_cast<int>(ceil_div(counts.total, 10));
  const auto draw = [&] {
    if (routing == Routing::uniform || popular == counts.total) return random.below(counts.total);
    return random.below(2) == 0 ? random.below(popular) : popular + random.below(counts.total - popular);
  };
  std::vector<int32_t> ids;
  while (std::ssize(ids) < m * counts.active) {
    const int id = draw();
    const auto earlier = std::span(ids).last(ids.size() % counts.active);
    if (std::ssize(earlier) >= counts.total || std::ranges::count(earlier, id) == 0) ids.push_back(id);
  }
  return ids;
}

}  // namespace nmgen
