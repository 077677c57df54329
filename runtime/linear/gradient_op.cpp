#include "runtime/linear/gradient_op.hpp"

namespace nmgen {

GradientLaunch bind(const WeightInfo& weight, const GradientCall& call) {
  constexpr int alignment = 16;
  require_batch(call.m);
  require_present(call.weights, alignment, "weights");
  require_present(call.dy, alignment, "dy");
  require_present(call.dx, alignment, "dx");
  const int64_t stride = stride_of(call.dy_stride, call.dy_columns, "dy_stride");
  if (stride * size_of(weight.dtype) % alignment != 0) fail("the rows of dy are not aligned to {} bytes", alignment);

  const int64_t parity = call.first_row % TensorStep::rows;
  const int64_t last_row = call.first_row + (call.dy_columns - 1) * call.row_step;
  if ((call.row_step != 1 && call.row_step != 2) || call.first_row < 0 || parity >= call.row_step ||
      call.dy_columns < 1 || last_row >= weight.n) {
    fail("no gradient kernel takes {} of a weight's {} rows, from row {} in steps of {}", call.dy_columns, weight.n,
         call.first_row, call.row_step);
  }
  return {{call.stream},
          {.weights = static_cast<const kernels::u8*>(call.weights),
           .dy = call.dy,
           .dx = call.dx,
           .m = call.m,
           .dy_stride = stride,
           .dy_columns = static_cast<int>(call.dy_columns),
           .first_row = static_cast<int>(call.first_row - parity),
           .end_row = static_cast<int>(last_row + 1)}};
}

void GradientOp::prepare(Device& device, int64_t max_m, bool gated) {
  plans_.prepare(device, GradientProblem::all(weight_, gated, buckets_up_to(max_m)));
}

void GradientOp::run(Device& device, const GradientCall& call) {
  if (call.m == 0) return;  // Empty operands may well be null.
  const GradientLaunch launch = bind(weight_, call);
  const GradientRows rows = call.row_step == 1        ? GradientRows::all
                            : call.first_row % 2 == 0 ? GradientRows::even
                                                      : GradientRows::odd;
  const auto make_problem = [&] { return GradientProblem(weight_, rows, call.m); };
  plans_.resolve(device, {rows, bucket_index(call.m)}, make_problem).plan.run(launch);
}

}  // namespace nmgen
