#include "tuner/linear_workload.hpp"

#include <algorithm>

#include "tuner/operands.hpp"

namespace nmgen {

LinearOperands::LinearOperands(Device& on, const LinearLayer& given, int64_t rotation_bytes)
    : device(on),
      layer({given.host().weight}, given.problem(1).activation, given.problem(1).gated),
      copies(copies_for(static_cast<int64_t>(layer.device_bytes()), rotation_bytes)),
      copy_bytes(round_up(static_cast<int64_t>(layer.device_bytes()), 256)),
      weights(device.allocate(copies * copy_bytes)) {
  layer.load(device, weights.get());
  for (int done = 1; done < copies; done *= 2) {
    device.copy(weights.get() + done * copy_bytes, weights.get(), std::min(done, copies - done) * copy_bytes);
  }

  const LinearProblem problem = layer.problem(1);
  const DType dtype = problem.weight.dtype;
  const std::vector<std::byte> random_bias = random_values(problem.weight.n, dtype, 1);
  const auto bias_values = given.host().bias.bytes.empty() ? std::span(random_bias) : given.host().bias.bytes;
  bias = uploaded(device, bias_values);
  x_rows = random_values(distinct_rows * problem.weight.k, dtype, 2);
  reference = linear_reference(layer.host().weight, {.x = to_floats(x_rows, dtype),
                                                     .bias = to_floats(bias_values, dtype),
                                                     .activation = problem.activation,
                                                     .gated = problem.gated});
}

LinearWorkload::LinearWorkload(const LinearOperands& operands, int64_t m)
    : operands_(operands), problem_(operands.layer.problem(m)), m_(m), row_order_(round_up(m + 1, 16)) {
  const size_t row_bytes = operands.x_rows.size() / LinearOperands::distinct_rows;
  std::vector<std::byte> x;
  x.reserve(row_order_.size() * row_bytes);
  Random random(3);
  for (size_t i = 0; i < row_order_.size(); ++i) {
    // The first rows are all different, so that a small batch cannot confuse two of them unnoticed.
    row_order_[i] =
        i < LinearOperands::distinct_rows ? static_cast<int>(i) : random.below(LinearOperands::distinct_rows);
    const std::byte* row = operands.x_rows.data() + row_order_[i] * row_bytes;
    x.insert(x.end(), row, row + row_bytes);
  }
  x_ = uploaded(operands.device, x);
  y_ = operands.device.allocate(row_order_.size() * problem_.weight.n * size_of(problem_.weight.dtype));
  workspace_ = operands.device.allocate(problem_.workspace_bytes(m));
}

LinearCall LinearWorkload::call(int copy) const {
  return {.weights = operands_.weights.get() + copy * operands_.copy_bytes,
          .x = x(),
          .y = y(),
          .m = m_,
          .workspace = workspace_.get(),
          .workspace_bytes = problem_.workspace_bytes(m_)};
}

Contestant LinearWorkload::contestant(const Plan& plan) const {
  return {operands_.copies, [this, &plan](int copy, Stream stream) {
            LinearLaunch launch = operands_.layer.bind(call(copy));
            launch.stream = stream;
            plan.run(launch);
          }};
}

Verdict LinearWorkload::check(const Plan& plan) const {
  const size_t bucket = bucket_index(m_);
  const int64_t fewest = bucket == 0 ? 1 : batch_buckets[bucket - 1] + 1;
  if (fewest < m_) {
    if (Verdict ragged = check(plan, fewest); !ragged.fault.empty()) return ragged;
  }
  return check(plan, m_);
}

Verdict LinearWorkload::check(const Plan& plan, int64_t m) const {
  Device& device = operands_.device;
  const size_t row_bytes = problem_.output_columns() * size_of(problem_.weight.dtype);
  std::vector<std::byte> result((m + 1) * row_bytes);
  device.fill(y(), poison, result.size());

  LinearCall checked = call(0);
  checked.m = m;
  checked.bias = operands_.bias.get();
  plan.run(operands_.layer.bind(checked));
  device.download(result, y());

  if (!is_poison(std::span(result).last(row_bytes))) {
    return {.fault = "it wrote past the last row of y"};
  }
  return compare(operands_.reference, std::span(row_order_).first(m), std::span(result).first(m * row_bytes),
                 problem_.output_columns());
}

}  // namespace nmgen
