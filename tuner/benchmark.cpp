#include "tuner/benchmark.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "formats/pattern.hpp"
#include "tuner/peers/peer.hpp"

namespace nmgen {
namespace {

constexpr double lap_microseconds = 2000;
constexpr int laps = 31;

/// Times what the runtime would run, with and without overlap, in turns with the peers that are not null.
Measurement race(Dispatcher& dispatcher, const Workload& workload, const Peer* cublas, const Peer* cusparselt) {
  const ResolvedPlan& resolved = dispatcher.resolve(workload.problem());
  const Plan serial = dispatcher.without_overlap(workload.problem());
  Measurement result{.plan = resolved.info, .verdict = workload.check(resolved.plan)};

  std::vector<std::pair<double*, Stopwatch>> entrants;
  const auto enter = [&](double& time, const Contestant& contestant) {
    entrants.emplace_back(&time, Stopwatch(dispatcher.device(), contestant, lap_microseconds));
  };
  const auto enter_peer = [&](std::optional<double>& time, const Peer* peer) {
    if (peer == nullptr) return;
    enter(time.emplace(), {peer->copies(), [peer](int copy, Stream stream) { peer->run(copy, stream); }});
  };
  enter(result.nmgen, workload.contestant(resolved.plan));
  enter_peer(result.cublas, cublas);
  enter(result.serial, workload.contestant(serial));
  enter_peer(result.cusparselt, cusparselt);

  // The order changes from lap to lap, since the contestant before leaves the GPU's clock higher or lower.
  std::vector<size_t> order(entrants.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random;
  for (int lap = 0; lap < laps; ++lap) {
    std::ranges::shuffle(order, random);
    for (const size_t i : order) entrants[i].second.lap();
  }
  for (const auto& [time, stopwatch] : entrants) *time = stopwatch.median_microseconds();
  return result;
}

}  // namespace

Measurement measure_alone(Dispatcher& dispatcher, const Workload& workload) {
  return race(dispatcher, workload, nullptr, nullptr);
}

LinearBenchmark::LinearBenchmark(Device& device, const LinearLayer& layer, const FloorMeter& floor,
                                 int64_t rotation_bytes)
    : operands_(device, layer, rotation_bytes),
      rotation_bytes_(rotation_bytes),
      floor_(floor.microseconds(layer.host().weight.info.packed_bytes(), rotation_bytes)),
      dense_weight_(device.allocate(layer.host().weight.info.dense_bytes())) {
  device.upload(dense_weight_.get(), unpack_weight(layer.host().weight));
}

Measurement LinearBenchmark::measure(Dispatcher& dispatcher, int64_t m) const {
  const LinearWorkload workload(operands_, m);
  const WeightInfo& info = operands_.layer.host().weight.info;
  const PeerOperands operands{dense_weight_.get(), workload.x(),   workload.y(), m, info.n, info.k,
                              info.dtype,          rotation_bytes_};
  const auto cublas = make_cublas(operands_.device, operands);
  const auto cusparselt = info.pattern == two_of_four ? make_cusparselt(operands_.device, operands) : nullptr;
  Measurement result = race(dispatcher, workload, cublas.get(), cusparselt.get());
  result.floor = floor_;
  return result;
}

}  // namespace nmgen
