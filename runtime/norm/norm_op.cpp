#include "runtime/norm/norm_op.hpp"

#include "runtime/cuda/cuda_device.hpp"

namespace nmgen {
namespace {

void check(const NormProblem& problem, const NormCall& call) {
  const int alignment = NormProblem::piece_columns * size_of(problem.dtype);
  require_batch(call.m);
  require_present(call.x, alignment, "x");
  require_aligned(call.weight, alignment, "weight");
  require_aligned(call.bias, alignment, "bias");
  require_aligned(call.residual, alignment, "residual");
  require_aligned(call.sum, alignment, "sum");
  if (problem.codes != nullptr) {
    require_aligned(call.y, alignment, "y");
    require_present(call.codes, NormProblem::piece_columns, "codes");
    if (call.y_scale == nullptr) require_present(call.scales, sizeof(float), "scales");
  } else {
    require_present(call.y, alignment, "y");
    if (call.codes != nullptr || call.scales != nullptr) fail("codes or scales are given, but the norm makes none");
  }
  require_aligned(call.y_scale, sizeof(float), "y_scale");
  if (call.y_scale != nullptr && (problem.codes != numbers::fp8 || call.scales != nullptr)) {
    fail("y_scale is only for fp8 codes, and takes the place of scales");
  }
  if (call.y != nullptr && call.y == call.sum) fail("y is sum, but they hold different values");
}

}  // namespace

const Plan& NormOp::plan(Device& device) {
  return plans_.resolve(device, 0, [&] { return problem_; }).plan;
}

void NormOp::run(Device& device, const NormCall& call) {
  if (call.m == 0) return;
  check(problem_, call);
  const kernels::NormArguments arguments{call.x,     call.residual, call.weight,  call.bias,        call.sum,    call.y,
                                         call.codes, call.scales,   call.epsilon, call.feeds_layer, call.y_scale};
  plan(device).run(NormLaunch{{call.stream}, arguments, call.m});
}

class Norm::State : public NormOp {
 public:
  using NormOp::NormOp;
};

Norm::Norm(const NormOptions& options) : state_(std::make_shared<State>(options)) {}

void Norm::prepare() const { state_->plan(current_device()); }

void Norm::run(const NormCall& call) const {
  if (call.m != 0) state_->run(current_device(), call);
}

}  // namespace nmgen
