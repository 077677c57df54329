// Times the tilings of the input's gradient against a dense product in cuBLAS, and checks each result. A star marks the
// default. It takes the layers of Llama-3-8B in atoms, or one layer in each layout whose weights are scattered.
//
//     gradient_tilings [atoms|scattered [M]]
#include <cstring>
#include <iostream>
#include <list>

#include <nmgen/nmgen.hpp>

#include "formats/weight/packing.hpp"
#include "generator/compiler/nvrtc.hpp"
#include "generator/compiler/processes.hpp"
#include "reference/random_weight.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/linear/gradient_op.hpp"
#include "tuner/bench/baseline.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

constexpr int64_t distinct_tokens = 61;  // The rest repeat them, and must give the same bits.
constexpr int64_t checked_tokens = 2;

struct Sweep {
  std::string_view name;
  GradientProblem problem;
  int64_t dy_columns;
  std::vector<Candidate> candidates;
};

std::vector<Sweep> sweeps_of(bool scattered, int64_t m, const Target& target) {
  std::vector<Sweep> sweeps;
  const auto add = [&](std::string_view name, Shape shape, int64_t columns, GradientRows rows, std::string_view pattern,
                       std::string_view quant, size_t count, DType dtype = DType::bf16) {
    const GradientProblem problem({shape.n, shape.k, dtype, Pattern::parse(pattern), Quant::parse(quant, dtype)}, rows,
                                  m);
    std::vector<Candidate> candidates = problem.candidates(target);
    const auto on_mma = std::ranges::find(candidates, "multistage_gradient", &Candidate::family);
    const auto end = candidates.begin() + std::min(std::ssize(candidates), static_cast<int64_t>(count));
    candidates.erase(on_mma < end || on_mma == candidates.end() ? end : std::rotate(end, on_mma, on_mma + 1),
                     candidates.end());
    sweeps.push_back({name, problem, columns, candidates});
  };
  if (scattered) {
    for (const auto& [pattern, quant] : {std::pair{"4:32/32x1", "none"},
                                         {"16:32/128x1", "none"},
                                         {"8:32/64x64", "none"},
                                         {"4:8/32x16", "w8a8-int8"},
                                         {"4:8", "none"},
                                         {"2:5", "none"},
                                         {"4:8", "w4a16"},
                                         {"3:8", "w8a16-int8"},
                                         {"8:32/64x64", "w4a16"},
                                         {"50%", "none"},
                                         {"2:4/1x2", "none"},
                                         {"2:4", "w4a16,group-ids"}}) {
      add("q and o", {4096, 4096}, 4096, GradientRows::all, pattern, quant, 4);
    }
    add("gate", {8192, 4096}, 4096, GradientRows::even, "50%", "none", 1);
    add("fp32", {4096, 4096}, 4096, GradientRows::all, "2:4", "none", 1, DType::fp32);
    return sweeps;
  }
  for (const std::string_view quant : {"none", "w4a16"}) {
    const size_t count = quant == "none" ? 12 : 4;
    add("q and o", {4096, 4096}, 4096, GradientRows::all, "2:4", quant, count);
    add("k and v", {6144, 4096}, 1024, GradientRows::all, "2:4", quant, count);
    add("gate and up", {28672, 4096}, 14336, GradientRows::even, "2:4", quant, count);
    add("down", {4096, 14336}, 4096, GradientRows::all, "2:4", quant, count);
  }
  for (const auto& [pattern, quant] :
       {std::pair{"dense", "w4a16"}, {"2:4", "w8a8-int8"}, {"dense", "w8a8-fp8,block"}}) {
    add("q and o", {4096, 4096}, 4096, GradientRows::all, pattern, quant, 1);
  }
  return sweeps;
}

ExpectedTensor expected_rows(const Sweep& sweep, std::span<const std::byte> dense, std::span<const float> dy) {
  const WeightInfo& info = sweep.problem.weight();
  const DType dtype = info.dtype;
  std::vector<Estimate> sums(checked_tokens * info.k);
  for (int64_t column = 0; column < sweep.dy_columns; ++column) {
    const int64_t first_byte = column * sweep.problem.row_step() * info.dense_row_bytes();
    const std::vector<float> row = to_floats(dense.subspan(first_byte, info.dense_row_bytes()), dtype);
    for (int64_t token = 0; token < checked_tokens; ++token) {
      for (int64_t i = 0; i < info.k; ++i) {
        const double term = double{dy[token * sweep.dy_columns + column]} * row[i];
        sums[token * info.k + i].value += term;
        sums[token * info.k + i].slack += 1e-5 * std::abs(term);
      }
    }
  }
  ExpectedTensor expected = ExpectedTensor::zeros(dtype, checked_tokens, info.k);
  for (int64_t i = 0; i < std::ssize(sums); ++i) expected.set(i, sums[i].value, sums[i].slack);
  return expected;
}

std::string fault_in(std::span<const std::byte> dx, const ExpectedTensor& expected, int64_t row_bytes) {
  const size_t period = distinct_tokens * row_bytes;
  if (dx.size() > period && std::memcmp(dx.data(), &dx[period], dx.size() - period) != 0) return "equal tokens differ";
  return expected.compare("dx", dx.first(checked_tokens * row_bytes)).fault;
}

/// Whether every result was right.
bool measure(Device& device, const BinarySet& binaries, const Sweep& sweep, int64_t m) {
  const WeightInfo& info = sweep.problem.weight();
  const DType dtype = info.dtype;
  const PackedWeight weight = random_weight(info, 1);
  const std::vector<std::byte> dense = unpack_weight(weight);
  const std::vector<float> tokens = random_rounded(distinct_tokens * sweep.dy_columns, dtype, 2);
  const ExpectedTensor expected = expected_rows(sweep, dense, tokens);
  const std::vector<std::byte> period = from_floats(tokens, dtype);
  std::vector<std::byte> batch;
  for (int64_t token = 0; token < round_up(m, 16); token += distinct_tokens)
    batch.insert(batch.end(), period.begin(), period.end());

  const auto weights = uploaded(device, sweep.problem.layout->write(weight));
  const auto dense_weight = uploaded(device, random_values(info.k * sweep.dy_columns, dtype, 3));  // Zeros save power.
  const auto dy = uploaded(device, batch);
  const auto dx = device.allocate(round_up(m, 16) * info.dense_row_bytes());
  const auto cublas = make_cublas(device, {dense_weight.get(), dy.get(), dx.get(), m, info.k, sweep.dy_columns, dtype});
  if (!cublas) fail("cuBLAS was not found");

  constexpr double lap_microseconds = 4000;
  std::list<Plan> plans;
  std::vector<Stopwatch> watches;
  std::vector<std::string> faults;
  std::vector<std::byte> result(m * info.dense_row_bytes());
  for (const Candidate& candidate : sweep.candidates) {
    const Plan& plan = plans.emplace_back(
        device, sweep.problem.recipe(candidate, device.target()),
        [&](const Kernel& kernel) { return device.load(kernel, binaries.binary(binaries.key_of(kernel))); });
    const auto run = [&](int /*copy*/, Stream stream) {
      plan.run(
          bind(info, {weights.get(), dy.get(), dx.get(), m, sweep.dy_columns, 0, 0, sweep.problem.row_step(), stream}));
    };
    device.fill(dx.get(), poison, result.size());
    run(0, nullptr);
    device.download(result, dx.get());
    faults.push_back(fault_in(result, expected, info.dense_row_bytes()));
    watches.emplace_back(device, Contestant{1, run}, lap_microseconds, nullptr);
  }
  watches.emplace_back(device, Contestant{1, [&](int copy, Stream stream) { cublas->run(copy, stream); }},
                       lap_microseconds, nullptr);
  for (int lap = 0; lap < 7; ++lap) std::ranges::for_each(watches, &Stopwatch::lap);

  const double baseline = watches.back().median_microseconds();
  fmt::print("{}, {} {}: cuBLAS {:.0f} us\n", sweep.name, info.pattern.text(), info.quant.text(dtype), baseline);
  for (size_t i = 0; i < faults.size(); ++i) {
    const double time = watches[i].median_microseconds();
    fmt::print("  {} {:5.0f} us {:.2f}x  {} {} {}\n", i == 0 ? '*' : ' ', time, baseline / time,
               sweep.candidates[i].family, sweep.candidates[i].tiling.text(),
               faults[i].empty() ? "" : "WRONG: " + faults[i]);
  }
  std::fflush(stdout);
  return std::ranges::all_of(faults, &std::string::empty);
}

bool measure_all(bool scattered, int64_t m) {
  const Nvrtc& nvrtc = Nvrtc::newest(driver_version().major);
  nvrtc.load();
  const CompilerProcesses compiler(nvrtc);  // Before the context, which makes a fork slow.
  const Context context;
  Device& device = current_device();
  const std::vector<Sweep> sweeps = sweeps_of(scattered, m, device.target());
  OptionalCache cache(database_path({}), Database::Access::write, warn);
  BinarySet binaries(compiler, device.target());
  for (const Sweep& sweep : sweeps) {
    for (const Candidate& candidate : sweep.candidates)
      binaries.need(sweep.problem.recipe(candidate, device.target()), cache);
  }
  binaries.compile_missing();
  bool is_right = true;
  for (const Sweep& sweep : sweeps) is_right &= measure(device, binaries, sweep, m);
  return is_right;
}

}  // namespace
}  // namespace nmgen

int main(int argc, char** argv) {
  try {
    const std::string_view layouts = argc > 1 ? argv[1] : "atoms";
    const int64_t m = argc > 2 ? std::atoll(argv[2]) : 4096;
    if ((layouts != "atoms" && layouts != "scattered") || m < nmgen::checked_tokens || argc > 3) {
      nmgen::fail("usage: gradient_tilings [atoms|scattered [M]]");
    }
    return nmgen::measure_all(layouts == "scattered", m) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
