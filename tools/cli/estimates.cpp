#include "tools/cli/estimates.hpp"

#include <algorithm>

#include "compress/detection.hpp"
#include "generator/linear/problem.hpp"
#include "generator/target.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

/// Estimates are no finer than this.
constexpr double least_equal_speed = 0.95;

double microseconds_of(const WeightInfo& weight, int64_t batch) {
  static const Target target = Target::named("H100");
  constexpr double slowness_of_memory = 4 / 3.15;  // `Cost` takes a rate that suits ranking one layer's candidates.
  Cost cost = LinearProblem({weight}, batch).candidates(target).front().cost;
  cost.memory_bytes *= slowness_of_memory;
  return cost.microseconds();
}

/// From those that change no weight to those that remove more.
std::vector<WeightInfo> other_choices(const WeightInfo& own) {
  const DType dtype = own.dtype == DType::fp32 ? DType::bf16 : own.dtype;
  const std::string quant = own.quant.text(own.dtype);
  const std::string preset = quant.substr(0, quant.find(','));
  const auto choice = [&](const Pattern& pattern, std::string_view text) {
    return WeightInfo{own.n, own.k, dtype, pattern, Quant::parse(text, dtype)};
  };
  std::vector<WeightInfo> choices = {{own.n, own.k, own.dtype, {}, own.quant}, choice(own.pattern, preset)};
  if (!own.quant.is_none()) {
    choices.push_back(choice({}, preset));
    choices.push_back(choice(own.pattern, own.value_bits() <= 4 ? "w4a8-fp8" : "w8a8-fp8"));
  }
  choices.push_back(choice(two_of_four, preset));
  std::erase_if(choices, [&](const WeightInfo& other) { return other == own || stays_as_it_is(other); });
  return choices;
}

LayerEstimate estimate_of(const WeightInfo& own) {
  LayerEstimate estimate{.speed_ups = {1, 1}};
  if (stays_as_it_is(own)) return estimate;
  const WeightInfo plain{own.n, own.k, own.dtype};
  const WeightInfo quantised{own.n, own.k, own.dtype, {}, own.quant};
  for (size_t i = 0; const int64_t batch : estimated_batches) {
    const double time = microseconds_of(own, batch);
    const double plain_time = microseconds_of(plain, batch);
    const double quantised_time = quantised == plain ? plain_time : microseconds_of(quantised, batch);
    estimate.speed_ups[i++] = plain_time / time;

    const double to_beat = std::min(plain_time, quantised_time);
    if (to_beat / time >= least_equal_speed) continue;
    Slowdown slowdown{batch, quantised_time < plain_time ? quantised : plain, to_beat / time};
    for (const WeightInfo& other : other_choices(own)) {
      const double speed = to_beat / microseconds_of(other, batch);
      if (speed < least_equal_speed) continue;
      slowdown.better = other;
      slowdown.better_speed = speed;
      break;
    }
    estimate.slowdowns.push_back(slowdown);
  }
  return estimate;
}

}  // namespace

std::vector<LayerEstimate> estimates_of(std::span<const WeightInfo> layers) {
  // Ranking a problem's candidates takes milliseconds, so a weight that recurs is estimated once.
  const auto first_like = [&](int64_t layer) { return std::ranges::find(layers, layers[layer]) - layers.begin(); };
  std::vector<LayerEstimate> estimates(layers.size());
  parallel_for(std::ssize(layers), [&](int64_t layer) {
    if (first_like(layer) == layer) estimates[layer] = estimate_of(layers[layer]);
  });
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) estimates[layer] = estimates[first_like(layer)];
  return estimates;
}

}  // namespace nmgen
