#include "tests/kernels/kernel_case.hpp"

#include <algorithm>
#include <cmath>

#include "cache/optional_cache.hpp"
#include "compress/activations.hpp"
#include "formats/weight/codes.hpp"
#include "formats/weight/linear_spec.hpp"
#include "runtime/linear/linear_op.hpp"
#include "runtime/plan.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

/// Tiny, a multiple of the tiles, just off one, or anything.
int64_t awkward_size(int limit, Random& random) {
  const int multiple = 64 * (1 + random.below(limit / 64));
  return one_of({1 + random.below(20), multiple, multiple, multiple + 8, multiple - 1, 1 + random.below(limit)},
                random);
}

Pattern any_pattern(Random& random) {
  const int group = 2 + random.below(63);
  const std::string drawn = fmt::format("{}:{}", 1 + random.below(group - 1), group);
  const auto known =
      one_of<const char*>({"1:2", "1:4", "2:8", "6:8", "3:32", "8:32", "16:32", "32:64", "2:64"}, random);
  const auto grained = one_of<const char*>(
      {"8:32/32x1", "2:4/4x4", "1:3/3x2", "2:4/1x2", "1:2/64x64", "3:32/64x1", "1:16/16x4"}, random);
  return Pattern::parse(one_of<std::string>({"2:4", "2:4", "dense", drawn, known, known, grained}, random));
}

/// The preset with any options that it takes. Nothing if a layer of `dtype` cannot have it.
std::optional<Quant> any_quant(std::string_view preset, DType dtype, Random& random) {
  if (preset == "none") return Quant{};
  for (int attempt = 0; attempt < 100; ++attempt) {
    std::string text(preset);
    text += one_of({"", "", "", ",tensor", ",channel", ",block", ",group=32", ",group=64", ",group=128"}, random);
    text += one_of({"", "", ",zero-points"}, random);
    text += one_of({"", "", "", ",group-ids"}, random);
    text += one_of({"", "", ",static"}, random);
    text += one_of({"", "", "", "", "", "", ",outliers=3", ",outliers"}, random);
    text += one_of({"", "", "", "", "", ",scales=fp32", ",scales=fp16", ",scales=bf16"}, random);
    try {
      return Quant::parse(text, dtype);
    } catch (const Error&) {
      continue;  // The parser knows which options go together.
    }
  }
  return std::nullopt;
}

/// Where the quant keeps outliers, there are a few or more than it keeps, depending on m.
std::vector<std::byte> random_x(const WeightInfo& info, int64_t m, bool one_signed) {
  std::vector<float> x = random_floats(m * info.k, 1);
  for (float& value : x) value = one_signed ? std::abs(value) : value;
  Random random(5);
  for (int64_t i = 0; info.quant.outliers > 0 && i < m + 2; ++i) {
    float& value = x[random.below(static_cast<int>(x.size()))];
    if (std::abs(value) < outlier_threshold) value *= 20;
  }
  return from_floats(x, info.dtype);
}

Placement any_placement(Random& random) {
  return one_of<Placement>({{0, 0}, {0, 0}, {0, 0}, {8, 8}, {16, 16}, {1, 0}, {0, 3}, {2, 2}}, random);
}

/// A matrix on the device with poison before and between its rows, and nothing after its last.
class PlacedMatrix {
 public:
  PlacedMatrix(Device& device, int64_t rows, int64_t columns, int element, Placement placement)
      : device_(device),
        element_(element),
        offset_(placement.offset * element_),
        row_bytes_(columns * element_),
        stride_(columns + placement.row_padding),
        size_(offset_ + (rows - 1) * stride_ * element_ + row_bytes_),
        memory_(device.allocate(size_)) {}

  std::byte* data() const { return memory_.get() + offset_; }
  std::span<const std::byte> memory() const { return {memory_.get(), size_}; }
  int64_t stride() const { return stride_; }

  void set(std::span<const std::byte> rows) const {
    std::vector<std::byte> image(size_, poison);
    for (size_t row = 0; row < rows.size() / row_bytes_; ++row) {
      std::ranges::copy(rows.subspan(row * row_bytes_, row_bytes_), &image[offset_ + row * stride_ * element_]);
    }
    device_.upload(memory_.get(), image);
  }

  /// The rows, end to end. Empty if the poison around them has changed.
  std::vector<std::byte> get() const {
    std::vector<std::byte> image(size_);
    device_.download(image, memory_.get());
    std::vector<std::byte> rows;
    for (size_t at = offset_; at < size_; at += stride_ * element_) {
      const auto row = std::span(image).subspan(at, row_bytes_);
      rows.insert(rows.end(), row.begin(), row.end());
      std::ranges::fill(row, poison);
    }
    return std::ranges::count(image, poison) == std::ssize(image) ? rows : std::vector<std::byte>();
  }

 private:
  Device& device_;
  size_t element_;
  size_t offset_;
  size_t row_bytes_;
  int64_t stride_;
  size_t size_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace

std::string KernelCase::text() const {
  return fmt::format(
      "{} {} on sm_{} x{}: {}, m={} {} bias={} residual={} x+{}/{} y+{}/{} codes={} constant={} one_signed={}",
      candidate.family, candidate.tiling.text(), target.arch, target.multiprocessors, problem.key(), m,
      name_of(problem.activation), bias, static_cast<int>(residual), x.offset, x.row_padding, y.offset, y.row_padding,
      passes_codes, constant_weights, one_signed);
}

std::optional<KernelCase> draw_case(std::string_view family, const Target& target, const Wanted& wanted,
                                    Random& random) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    const bool gated = random.below(4) == 0 && wanted.may_vary;
    const bool is_deep = random.below(2) == 0;  // Long enough in k to go round every pipeline.
    const DType dtype = wanted.dtype.value_or(one_of({DType::fp32, DType::fp16, DType::bf16}, random));
    const std::optional<Quant> quant =
        wanted.may_vary ? any_quant(wanted.preset, dtype, random) : Quant::parse(wanted.preset, dtype);
    if (!quant || !can_run(target, *quant)) continue;
    const WeightInfo weight{round_up(awkward_size(is_deep ? 128 : 640, random), gated ? 2 : 1),
                            awkward_size(is_deep ? 3072 : 384, random),
                            dtype,
                            wanted.pattern.value_or(any_pattern(random)),
                            *quant,
                            random.below(5) == 0 && !quant->group_ids && quant->outliers == 0};
    const int64_t m = 1 + random.below(one_of({1, 4, 16, 70, 300, 600}, random));
    const auto activation = one_of({Activation::none, Activation::none, Activation::relu, Activation::gelu,
                                    Activation::gelu_tanh, Activation::silu},
                                   random);
    const LinearProblem problem({weight, activation, gated, fp32_products(false, random.below(4) == 0)}, m);
    Target smaller = target;
    smaller.multiprocessors = one_of({target.multiprocessors, 4}, random);
    std::vector<Candidate> candidates = problem.candidates(smaller);
    std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.family != family; });
    if (candidates.empty()) continue;
    const Candidate& candidate = candidates[random.below(static_cast<int>(candidates.size()))];
    if (candidate.cost.cycles * smaller.multiprocessors > 3e6 && m > 16) continue;  // Too slow to emulate.
    return KernelCase{problem,
                      m,
                      smaller,
                      candidate,
                      random.below(2) == 0,
                      one_of({Residual::none, Residual::none, Residual::separate, Residual::in_place}, random),
                      any_placement(random),
                      any_placement(random),
                      quant->quantises_x() && quant->outliers == 0 && random.below(3) == 0,
                      random.below(3) == 0,
                      !quant->zero_points && random.below(4) == 0};
  }
  return std::nullopt;
}

KernelCase fixed_case(const LinearProblem& problem, int64_t m, const Target& target, std::string_view family,
                      const std::vector<std::pair<std::string_view, int>>& choices) {
  for (const Candidate& candidate : problem.candidates(target)) {
    const auto is_chosen = [&](const auto& choice) { return candidate.tiling[choice.first] == choice.second; };
    if (candidate.family == family && std::ranges::all_of(choices, is_chosen)) return {problem, m, target, candidate};
  }
  fail("{} has no such tiling for {}", family, problem.key());
}

CaseRunner::CaseRunner(Device& device, std::span<const KernelCase> cases)
    : device_(device), binaries_(device.compiler(), device.target()) {
  OptionalCache no_cache({}, Database::Access::read, warn);
  for (const KernelCase& tested : cases) binaries_.need(tested.recipe(), no_cache);
  binaries_.compile_missing();
}

std::vector<std::byte> CaseRunner::run(const KernelCase& tested, const PackedLayer& host,
                                       std::span<const std::byte> x_values,
                                       std::span<const std::byte> residual_values) const {
  const WeightInfo& info = tested.problem.weight;
  const int64_t columns = tested.problem.output_columns();
  const LinearLayer layer(host, {.gated = tested.problem.gated});
  const auto weights = device_.allocate(layer.device_bytes());
  const auto workspace = device_.allocate(tested.problem.workspace_bytes(tested.m));
  const int element = size_of(info.dtype);
  const PlacedMatrix x(device_, tested.m, info.k, tested.passes_codes ? 1 : element, tested.x);
  const PlacedMatrix y(device_, tested.m, columns, tested.problem.output_bytes(), tested.y);
  const PlacedMatrix separate(device_, tested.m, columns, element, tested.x);
  const PlacedMatrix& residual = tested.residual == Residual::in_place ? y : separate;
  layer.load(device_, weights.get());
  const auto y_scale = uploaded(device_, std::as_bytes(std::span(&tested.y_scale, tested.problem.writes_codes)));
  std::shared_ptr<std::byte> x_scales;
  if (tested.passes_codes) {
    const QuantisedActivations quantised =
        quantise_activations(to_floats(x_values, info.dtype), info.k, info.quant, input_scale_of(host.weight));
    x.set(quantised.codes);
    const auto scales = std::span(quantised.scales).first(info.quant.static_activations ? 1 : tested.m);
    x_scales = uploaded(device_, std::as_bytes(scales));
  } else {
    x.set(x_values);
  }

  const Plan plan(device_, tested.recipe(), [&](const Kernel& kernel) -> std::shared_ptr<const Function> {
    return device_.load(kernel, binaries_.binary(binaries_.key_of(kernel)));
  });
  y.set({});
  residual.set(residual_values);
  if (auto* emulated = dynamic_cast<emulator::EmulatedDevice*>(&device_)) {
    emulated->pending_writes = {x.memory(), {weights.get(), tested.constant_weights ? 0 : layer.device_bytes()}};
  }
  const LinearCall call{.weights = weights.get(),
                        .x = x.data(),
                        .y = y.data(),
                        .m = tested.m,
                        .residual = tested.residual == Residual::none ? nullptr : residual.data(),
                        .x_stride = x.stride(),
                        .y_stride = y.stride(),
                        .residual_stride = residual.stride(),
                        .workspace = workspace.get(),
                        .workspace_bytes = tested.problem.workspace_bytes(tested.m),
                        .x_scales = reinterpret_cast<const float*>(x_scales.get()),
                        .constant_weights = tested.constant_weights,
                        .y_scale = reinterpret_cast<const float*>(y_scale.get())};
  plan.run(bind(tested.problem, layer.with_bias(call)));
  return y.get();
}

std::string CaseRunner::fault(const KernelCase& tested) const {
  const WeightInfo& info = tested.problem.weight;
  const int64_t columns = tested.problem.output_columns();
  const auto values = [&](int64_t count, uint64_t seed) { return from_floats(random_floats(count, seed), info.dtype); };
  const auto x = random_x(info, tested.m, tested.one_signed);
  const auto bias = values(tested.bias ? info.n : 0, 2);
  const auto residual = values(tested.residual == Residual::none ? 0 : tested.m * columns, 3);
  const PackedWeight weight = random_weight(info, 4);
  const PackedLayer host{tested.one_signed ? without_signs(weight) : weight, SharedBytes::own(bias)};

  const std::vector<std::byte> y = run(tested, host, x, residual);
  if (y.empty()) return "it wrote outside the rows of y";
  if (run(tested, host, x, residual) != y) return "two runs gave different bits";
  const Reference reference = linear_reference(
      host.weight, {to_floats(x, info.dtype), to_floats(bias, info.dtype), to_floats(residual, info.dtype),
                    tested.problem.activation, tested.problem.gated, tested.problem.fp32});
  return compare(reference, indices_below(tested.m), y, columns).fault;
}

void check_cases(Device& device, std::span<const KernelCase> cases) {
  REQUIRE(!cases.empty());
  const CaseRunner runner(device, cases);
  for (const KernelCase& tested : cases) {
    INFO(tested.text());
    CHECK_THAT(runner.fault(tested), no_fault());
  }
}

}  // namespace nmgen
