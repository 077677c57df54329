#include "tuner/bench/benchmark.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "base.cuh"
#include "formats/weight/packed_weight.hpp"
#include "formats/weight/packing.hpp"
#include "reference/random_weight.hpp"
#include "support/integers.hpp"
#include "support/random.hpp"
#include "tuner/bench/baseline.hpp"
#include "tuner/stopwatch.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

constexpr double lap_microseconds = 2000;
constexpr int laps = 31;

/// Something to time in turns with the plan, and where its time goes.
struct Rival {
  double* time;
  Contestant contestant;
  bool is_spaced = true;
};

/// Times what the runtime would run, with and without overlap, in turns with `rivals`.
void race(Dispatcher& dispatcher, const Workload& workload, const Spacer& spacer, std::vector<Rival> rivals,
          Measurement& result) {
  const ResolvedPlan& resolved = dispatcher.resolve(workload.problem());
  const Plan serial = dispatcher.without_pdl(workload.problem());
  result.plan = resolved.info;
  result.verdict = workload.check(resolved.plan);

  rivals.push_back({&result.nmgen, workload.contestant(resolved.plan)});
  rivals.push_back({&result.serial, workload.contestant(serial), false});
  rivals.push_back({&result.back_to_back, workload.contestant(resolved.plan), false});
  std::vector<std::pair<double*, Stopwatch>> entrants;
  entrants.reserve(rivals.size());
  for (const Rival& rival : rivals) {
    entrants.emplace_back(rival.time, Stopwatch(dispatcher.device(), rival.contestant, lap_microseconds,
                                                rival.is_spaced ? &spacer : nullptr));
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

FloorMeter::FloorMeter(Device& device) : device_(device) {
  constexpr int threads = 256;
  for (const int loads : {2, 4, 8}) readers_.push_back({load_reader(device, threads, loads), threads * loads});
}

double FloorMeter::microseconds(int64_t bytes, int64_t rotation_bytes) const {
  const int64_t copy_bytes = round_up(bytes, 256);
  const int copies = copies_for(copy_bytes, rotation_bytes);
  const auto memory = device_.allocate(copies * copy_bytes + sizeof(kernels::u32));
  std::vector<uint64_t> noise(copy_bytes / sizeof(uint64_t));
  std::ranges::generate(noise, [random = Random(1)]() mutable { return random.bits(); });
  for (int copy = 0; copy < copies; ++copy) {
    device_.upload(memory.get() + copy * copy_bytes, std::as_bytes(std::span(noise)));
  }

  double fastest = std::numeric_limits<double>::infinity();
  for (const Reader& reader : readers_) {
    const auto read = [&](int copy, Stream stream) {
      const kernels::ReadOnlyArguments arguments{
          reinterpret_cast<const kernels::Words4*>(memory.get() + copy * copy_bytes),
          ceil_div(bytes, sizeof(kernels::Words4)),
          reinterpret_cast<kernels::u32*>(memory.get() + copies * copy_bytes)};
      reader.function->launch(ceil_div(arguments.count, reader.loads_per_block),
                              std::as_bytes(std::span(&arguments, 1)), stream);
    };
    Stopwatch stopwatch(device_, {copies, read}, lap_microseconds, nullptr);
    for (int lap = 0; lap < 7; ++lap) stopwatch.lap();
    fastest = std::min(fastest, stopwatch.median_microseconds());
  }
  return fastest;
}

Measurement measure_alone(Dispatcher& dispatcher, const Workload& workload) {
  Measurement result;
  race(dispatcher, workload, Spacer(dispatcher.device()), {}, result);
  return result;
}

LinearBenchmark::LinearBenchmark(Device& device, const LinearSpec& spec, const FloorMeter& floor,
                                 int64_t rotation_bytes)
    : operands_(device, spec, rotation_bytes),
      spacer_(device),
      rotation_bytes_(rotation_bytes),
      floor_(floor.microseconds(spec.weight.packed_bytes(), rotation_bytes)) {
  const WeightInfo& info = spec.weight;
  // In the stored order of columns, since only that has the pattern.
  const std::vector<std::byte> dense = unpack_weight(with_permutation(operands_.weight, {}));
  dense_weight_ = uploaded(device, dense);
  const NumberFormat* codes = info.quant.activations;
  if (codes == nullptr) return;
  // The baselines take neither groups nor 4 bits, so each row is quantised again, as a token is. Its zeros stay zeros.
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
  const WeightInfo& info = operands_.spec.weight;
  const BaselineOperands plain{dense_weight_.get(), workload.x(),   workload.y(), m, info.n, info.k,
                               info.dtype,          rotation_bytes_};
  std::map<const NumberFormat*, std::shared_ptr<std::byte>> x_codes;
  const auto in_8_bits = [&](const std::shared_ptr<std::byte>& weight, const NumberFormat* codes) {
    if (!x_codes.contains(codes)) x_codes[codes] = workload.x_rounded_to(codes);
    BaselineOperands operands = plain;
    operands.dense_weight = weight.get();
    operands.x = x_codes[codes].get();
    operands.codes = codes;
    operands.scale = 1 / (codes->largest * codes->largest);
    return operands;
  };

  Measurement result{.floor = floor_};
  std::vector<Rival> rivals;
  const auto enter_baseline = [&](std::optional<double>& time, const std::shared_ptr<const Baseline>& baseline) {
    if (baseline == nullptr) return;
    rivals.push_back(
        {&time.emplace(), {baseline->copies(), [baseline](int copy, Stream stream) { baseline->run(copy, stream); }}});
  };
  enter_baseline(result.cublas, make_cublas(device, plain));
  if (const NumberFormat* codes = info.quant.activations; codes != nullptr) {
    enter_baseline(result.cublas_8bit, make_cublas(device, in_8_bits(weight_codes_, codes)));
    enter_baseline(result.cusparselt, make_cusparselt(device, in_8_bits(two_of_four_codes_, codes)));
  } else if (info.pattern == two_of_four) {
    enter_baseline(result.cusparselt, make_cusparselt(device, plain));
  }
  if (fp8_codes_ != nullptr && can_run(device.target(), {.activations = numbers::fp8})) {
    enter_baseline(result.cublas_fp8, make_cublas(device, in_8_bits(fp8_codes_, numbers::fp8)));
  }
  if (workload.takes_codes()) {
    rivals.push_back({&result.whole_call, workload.whole_call(dispatcher.resolve(workload.problem()).plan)});
  }
  race(dispatcher, workload, spacer_, std::move(rivals), result);
  if (!workload.takes_codes()) result.whole_call = result.nmgen;
  return result;
}

}  // namespace nmgen
