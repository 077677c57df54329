#include "tuner/benchmark.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "formats/weight/packed_weight.hpp"
#include "formats/weight/packing.hpp"
#include "formats/weight/permutation.hpp"
#include "reference/random_weight.hpp"
#include "tuner/operands.hpp"
#include "tuner/peers/peer.hpp"

namespace nmgen {
namespace {

constexpr double lap_microseconds = 2000;
constexpr int laps = 31;

/// Something to time in turns with the plan, and where its time goes.
struct Rival {
  double* time;
  Contestant contestant;
};

/// Times what the runtime would run, with and without overlap, in turns with `rivals`.
void race(Dispatcher& dispatcher, const Workload& workload, std::vector<Rival> rivals, Measurement& result) {
  const ResolvedPlan& resolved = dispatcher.resolve(workload.problem());
  const Plan serial = dispatcher.without_overlap(workload.problem());
  result.plan = resolved.info;
  result.verdict = workload.check(resolved.plan);

  rivals.push_back({&result.nmgen, workload.contestant(resolved.plan)});
  rivals.push_back({&result.serial, workload.contestant(serial)});
  std::vector<std::pair<double*, Stopwatch>> entrants;
  entrants.reserve(rivals.size());
  for (const Rival& rival : rivals) {
    entrants.emplace_back(rival.time, Stopwatch(dispatcher.device(), rival.contestant, lap_microseconds));
  }

  // The order changes from lap to lap, since the contestant before leaves the GPU's clock higher or lower.
  std::vector<size_t> order(entrants.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random;
  for (int lap = 0; lap < laps; ++lap) {
    std::ranges::shuffle(order, random);
    for (const size_t i : order) entrants[i].second.lap();
  }
  for (const auto& [time, stopwatch] : entrants) *time = stopwatch.median_microseconds();
}

}  // namespace

Measurement measure_alone(Dispatcher& dispatcher, const Workload& workload) {
  Measurement result;
  race(dispatcher, workload, {}, result);
  return result;
}

LinearBenchmark::LinearBenchmark(Device& device, const LinearLayer& layer, const FloorMeter& floor,
                                 int64_t rotation_bytes)
    : operands_(device, layer, rotation_bytes),
      rotation_bytes_(rotation_bytes),
      floor_(floor.microseconds(layer.host().weight.info.packed_bytes(), rotation_bytes)) {
  const WeightInfo& info = layer.host().weight.info;
  // In the stored order of columns, since only that has the pattern.
  const std::vector<std::byte> dense = unpack_weight(with_permutation(layer.host().weight, {}));
  dense_weight_ = uploaded(device, dense);
  const NumberFormat* codes = info.quant.activations;
  if (codes == nullptr) return;
  // The peers take neither groups nor 4 bits, so each row is quantised again, as a token is. Its zeros stay zeros.
  const auto codes_of = [&](std::span<const std::byte> matrix, const NumberFormat* number) {
    return uploaded(device, quantise_activations(to_floats(matrix, info.dtype), info.k, {.activations = number}).codes);
  };
  weight_codes_ = codes_of(dense, codes);
  if (info.quant.has_two_levels() && codes == numbers::int8) fp8_codes_ = codes_of(dense, numbers::fp8);
  two_of_four_codes_ =
      info.pattern == two_of_four
          ? weight_codes_
          : codes_of(unpack_weight(random_weight({info.n, info.k, info.dtype, two_of_four}, 1)), codes);
}

Measurement LinearBenchmark::measure(Dispatcher& dispatcher, int64_t m) const {
  const LinearWorkload workload(operands_, m);
  Device& device = operands_.device;
  const WeightInfo& info = operands_.layer.host().weight.info;
  const PeerOperands plain{dense_weight_.get(), workload.x(),   workload.y(), m, info.n, info.k,
                           info.dtype,          rotation_bytes_};
  std::map<const NumberFormat*, std::shared_ptr<std::byte>> x_codes;
  const auto in_8_bits = [&](const std::shared_ptr<std::byte>& weight, const NumberFormat* codes) {
    if (!x_codes.contains(codes)) x_codes[codes] = workload.x_rounded_to(codes);
    PeerOperands operands = plain;
    operands.dense_weight = weight.get();
    operands.x = x_codes[codes].get();
    operands.codes = codes;
    operands.scale = 1 / (codes->largest * codes->largest);
    return operands;
  };

  Measurement result{.floor = floor_};
  std::vector<Rival> rivals;
  const auto enter_peer = [&](std::optional<double>& time, const std::shared_ptr<const Peer>& peer) {
    if (peer == nullptr) return;
    rivals.push_back({&time.emplace(), {peer->copies(), [peer](int copy, Stream stream) { peer->run(copy, stream); }}});
  };
  enter_peer(result.cublas, make_cublas(device, plain));
  if (const NumberFormat* codes = info.quant.activations; codes != nullptr) {
    enter_peer(result.cublas_8bit, make_cublas(device, in_8_bits(weight_codes_, codes)));
    enter_peer(result.cusparselt, make_cusparselt(device, in_8_bits(two_of_four_codes_, codes)));
  } else if (info.pattern == two_of_four) {
    enter_peer(result.cusparselt, make_cusparselt(device, plain));
  }
  if (fp8_codes_ != nullptr && can_run(device.target(), {.activations = numbers::fp8})) {
    enter_peer(result.cublas_fp8, make_cublas(device, in_8_bits(fp8_codes_, numbers::fp8)));
  }
  if (workload.takes_codes()) {
    rivals.push_back({&result.whole_call, workload.whole_call(dispatcher.resolve(workload.problem()).plan)});
  }
  race(dispatcher, workload, std::move(rivals), result);
  if (!workload.takes_codes()) result.whole_call = result.nmgen;
  return result;
}

}  // namespace nmgen
