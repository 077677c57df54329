#include "tools/cli/expected_gain.hpp"

#include <algorithm>

#include "compress/detection.hpp"
#include "generator/linear/problem.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

WeightInfo as_dense(const WeightInfo& info) { return {info.n, info.k, info.dtype}; }

}  // namespace

std::vector<SpeedUps> expected_speed_ups(std::span<const LayerKind> layers) {
  // Ranking a problem's candidates takes milliseconds, so each is ranked once.
  std::vector<WeightInfo> weights;
  const auto index_of = [&](const WeightInfo& info) -> size_t {
    return std::ranges::find(weights, info) - weights.begin();
  };
  for (const LayerKind& layer : layers) {
    for (const WeightInfo& info : {layer.info, as_dense(layer.info)}) {
      if (!stays_as_it_is(layer.info) && index_of(info) == weights.size()) weights.push_back(info);
    }
  }
  constexpr size_t batches = estimated_batches.size();
  const Target target = Target::named("H100");
  std::vector<double> times(weights.size() * batches);
  parallel_for(std::ssize(times), [&](int64_t i) {
    const LinearProblem problem({weights[i / batches]}, estimated_batches[i % batches]);
    times[i] = problem.candidates(target).front().cost.microseconds();
  });

  std::vector<SpeedUps> speed_ups(layers.size());
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const WeightInfo& info = layers[layer].info;
    for (size_t batch = 0; batch < batches; ++batch) {
      const auto time_of = [&](const WeightInfo& weight) { return times[index_of(weight) * batches + batch]; };
      speed_ups[layer][batch] = stays_as_it_is(info) ? 1 : time_of(as_dense(info)) / time_of(info);
    }
  }
  return speed_ups;
}

}  // namespace nmgen
