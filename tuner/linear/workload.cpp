#include "tuner/linear/workload.hpp"

#include <algorithm>
#include <cmath>

#include "formats/weight/codes.hpp"
#include "reference/random_weight.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

/// Every row has the same outlier columns, and no more than the quant keeps, so any batch of them chooses alike.
std::vector<std::byte> random_rows(const WeightInfo& info, LinearOperands::Signs signs) {
  std::vector<float> x = random_rounded(LinearOperands::distinct_rows * info.k, info.dtype, 2);
  if (signs == LinearOperands::Signs::positive)
    std::ranges::transform(x, x.begin(), [](float value) { return std::abs(value); });
  const int64_t outliers = std::min<int64_t>(info.quant.outliers, info.k / 2);
  for (int64_t first = 0; first < std::ssize(x); first += info.k) {
    for (int64_t i = 0; i < outliers; ++i) {
      float& value = x[first + (2 * i + 1) * info.k / (2 * outliers)];
      value += std::copysign(2 * outlier_threshold, value);
    }
  }
  return from_floats(x, info.dtype);
}

std::shared_ptr<std::byte> uploaded_in_order(Device& device, std::span<const std::byte> rows,
                                             std::span<const int> order) {
  const size_t row_bytes = rows.size() / LinearOperands::distinct_rows;
  std::vector<std::byte> bytes;
  bytes.reserve(order.size() * row_bytes);
  for (const int index : order) {
    const std::byte* row = rows.data() + index * row_bytes;
    bytes.insert(bytes.end(), row, row + row_bytes);
  }
  return uploaded(device, bytes);
}

}  // namespace

LinearOperands::LinearOperands(Device& on, const LinearSpec& its_spec, int64_t rotation_bytes)
    : LinearOperands(on, its_spec, {random_weight(its_spec.weight, 1)}, rotation_bytes) {}

LinearOperands::LinearOperands(Device& on, const LinearSpec& its_spec, const PackedLayer& layer, int64_t rotation_bytes,
                               Signs signs)
    : device(on),
      spec(its_spec),
      layout(Layout::of(spec)),
      weight(signs == Signs::positive ? without_signs(layer.weight) : layer.weight),
      copies(copies_for(layout->bytes(), rotation_bytes)),
      copy_bytes(round_up(layout->bytes(), 256)),
      weights(device.allocate(copies * copy_bytes)) {
  device.upload(weights.get(), layout->write(weight));
  repeat(device, weights.get(), 1, copies, copy_bytes);

  const DType dtype = spec.weight.dtype;
  const std::vector<std::byte> random_bias = random_values(spec.weight.n, dtype, 1);
  const auto bias_values = layer.bias.bytes.empty() ? std::span(random_bias) : layer.bias.bytes;
  bias = uploaded(device, bias_values);
  x_rows = random_rows(spec.weight, signs);
  const Quant& quant = spec.weight.quant;
  if (quant.quantises_x()) {
    quantised_rows = quantise_activations(to_floats(x_rows, dtype), spec.weight.k, quant, input_scale_of(weight));
  }
  reference = linear_reference(weight, {.x = to_floats(x_rows, dtype),
                                        .bias = to_floats(bias_values, dtype),
                                        .activation = spec.activation,
                                        .gated = spec.gated,
                                        .fp32 = spec.fp32});
  if (signs == Signs::as_given && (quant.activations == numbers::fp8 || (dtype == DType::fp32 && quant.is_none()))) {
    one_signed = std::make_unique<LinearOperands>(device, spec, layer, 0, Signs::positive);
  }
}

LinearWorkload::LinearWorkload(const LinearOperands& operands, int64_t m)
    : operands_(operands), problem_(operands.layout, m), m_(m), row_order_(round_up(m + 1, 16)) {
  Random random(3);
  for (size_t i = 0; i < row_order_.size(); ++i) {
    // The first rows are all different, so that a small batch cannot confuse two of them unnoticed.
    row_order_[i] =
        i < LinearOperands::distinct_rows ? static_cast<int>(i) : random.below(LinearOperands::distinct_rows);
  }
  x_ = uploaded_in_order(operands.device, operands.x_rows, row_order_);
  if (const QuantisedActivations& quantised = operands.quantised_rows; !quantised.codes.empty()) {
    x_codes_ = uploaded_in_order(operands.device, quantised.codes, row_order_);
    x_scales_ = uploaded_in_order(operands.device, std::as_bytes(std::span(quantised.scales)), row_order_);
  }
  y_ = operands.device.allocate(row_order_.size() * problem_.weight.n * size_of(problem_.weight.dtype));
  workspace_ = operands.device.allocate(problem_.workspace_bytes(m));
}

std::shared_ptr<std::byte> LinearWorkload::x_rounded_to(const NumberFormat* codes) const {
  const std::vector<float> rows = to_floats(operands_.x_rows, problem_.weight.dtype);
  return uploaded_in_order(operands_.device,
                           quantise_activations(rows, problem_.weight.k, {.activations = codes}).codes, row_order_);
}

bool LinearWorkload::takes_codes() const { return x_codes_ != nullptr && problem_.weight.quant.outliers == 0; }

LinearCall LinearWorkload::call(int copy, bool on_codes) const {
  return {.weights = operands_.weights.get() + copy * operands_.copy_bytes,
          .x = on_codes ? x_codes() : x(),
          .y = y(),
          .m = m_,
          .workspace = workspace_.get(),
          .workspace_bytes = problem_.workspace_bytes(m_),
          .x_scales = on_codes ? reinterpret_cast<const float*>(x_scales_.get()) : nullptr};
}

Contestant LinearWorkload::timed(const Plan& plan, bool on_codes) const {
  return {operands_.copies, [this, &plan, on_codes](int copy, Stream stream) {
            LinearLaunch launch = bind(problem_, call(copy, on_codes));
            launch.stream = stream;
            plan.run(launch);
          }};
}

Verdict LinearWorkload::check(const Plan& plan) const {
  if (const int64_t fewest = fewest_in_bucket(m_); fewest < m_) {
    if (Verdict ragged = check(plan, fewest, false); !ragged.fault.empty()) return ragged;
  }
  if (takes_codes()) {
    if (Verdict on_codes = check(plan, m_, true); !on_codes.fault.empty()) return on_codes;
  }
  if (operands_.one_signed != nullptr) {
    const int64_t rows = std::min<int64_t>(m_, LinearOperands::distinct_rows);
    const Verdict positive = LinearWorkload(*operands_.one_signed, m_).check(plan, rows, false);
    if (!positive.fault.empty()) return {positive.relative_error, "on operands of one sign, " + positive.fault};
  }
  return check(plan, m_, false);
}

Verdict LinearWorkload::check(const Plan& plan, int64_t m, bool on_codes) const {
  Device& device = operands_.device;
  const size_t row_bytes = problem_.output_columns() * size_of(problem_.weight.dtype);
  std::vector<std::byte> result((m + 1) * row_bytes);
  device.fill(y(), poison, result.size());

  LinearCall checked = call(0, on_codes);
  checked.m = m;
  checked.bias = operands_.bias.get();
  plan.run(bind(problem_, checked));
  device.download(result, y());

  if (!is_poison(std::span(result).last(row_bytes))) {
    return {.fault = "it wrote past the last row of y"};
  }
  return compare(operands_.reference, std::span(row_order_).first(m), std::span(result).first(m * row_bytes),
                 problem_.output_columns());
}

Job LinearJobs::job(const LinearSpec& spec, int m) const {
  const auto make_workload = [device = device_, operands = operands_, spec, m] {
    // The last layer's are freed first, since there may be no room for both.
    if (!*operands || (*operands)->spec != spec) operands->emplace(*device, spec, cold_rotation_bytes(*device));
    return std::make_unique<LinearWorkload>(**operands, m);
  };
  const LinearProblem problem(spec, m);
  Job job{std::make_shared<LinearProblem>(problem), make_workload};
  const size_t bucket = bucket_index(problem.batch);
  for (const size_t beside : {bucket - 1, bucket + 1}) {
    if (beside >= batch_buckets.size()) continue;
    LinearProblem neighbour = problem;
    neighbour.batch = batch_buckets[beside];
    job.neighbours.push_back(neighbour.key());
  }
  return job;
}

}  // namespace nmgen
