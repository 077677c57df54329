#include "generator/linear/staging.hpp"

#include "generator/linear/staging_kernels.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr int alignment = StagingSpace::alignment;

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % alignment == 0; }

}  // namespace

Staging::Staging(const LinearProblem& problem, bool for_tensor_cores)
    : weight_(problem.weight),
      split_parts_(problem.split_parts()),
      space_(weight_),
      form_(for_tensor_cores ? x_form(weight_) : XForm::rows),
      needs_aligned_x_(for_tensor_cores && form_ == XForm::rows),
      permutes_(permutes_columns(weight_)) {}

std::vector<Step> Staging::steps(bool overlap) const {
  std::vector<Step> steps;
  const auto add = [&](Work work, const StagingKernel& staging) {
    const auto issue = [*this, work, blocks = staging.blocks](const Call& any_call, const Launcher& launcher) {
      const auto& call = static_cast<const LinearLaunch&>(any_call);
      if (work_for(call) != work) return;
      require_workspace(call, work);
      launcher.launch(blocks(call.arguments.m), space_.arguments(call));
    };
    steps.push_back({staging.kernel, issue});
  };

  if (weight_.quant.outliers > 0) {
    add(Work::quantise, column_maxima_kernel(weight_));
    add(Work::quantise, choose_outliers_kernel(weight_));
    add(Work::quantise, outlier_products_kernel(weight_));
  } else if (needs_aligned_x_ || permutes_) {
    add(Work::copy, stage_x_kernel(weight_));
  }
  if (weight_.quant.quantises_x()) add(Work::quantise, quantise_x_kernel(weight_));
  if (form_ != XForm::rows) {
    const StagingKernel arranging =
        form_ == XForm::spread ? spread_x_kernel(weight_, split_parts_) : transpose_x_kernel(weight_);
    steps.push_back(
        {arranging.kernel, [*this, blocks = arranging.blocks](const Call& any_call, const Launcher& launcher) {
           const auto& call = static_cast<const LinearLaunch&>(any_call);
           launcher.launch(blocks(call.arguments.m), arranging_arguments(call));
         }});
  }
  for (Step& step : steps) step.kernel.overlap = overlap;
  return steps;
}

kernels::LinearArguments Staging::product_arguments(const LinearLaunch& call) const {
  kernels::LinearArguments arguments = staged_arguments(call);
  // A staging kernel releases the product only when all earlier ones have ended, and writes no weights itself.
  if (form_ != XForm::rows || work_for(call) != Work::none) arguments.constant_weights = true;
  if (form_ == XForm::rows) return arguments;
  const kernels::StagingArguments arranged = arranging_arguments(call);
  arguments.x = arranged.staged_x;
  arguments.x_stride = arranged.staged_stride;
  return arguments;
}

kernels::StagingArguments Staging::arranging_arguments(const LinearLaunch& call) const {
  const kernels::LinearArguments staged = staged_arguments(call);
  require_workspace(call, Work::arrange);
  return {.x = staged.x,
          .m = staged.m,
          .x_stride = staged.x_stride,
          .staged_x = call.workspace.data() + space_.arranged_offset(staged.m),
          .staged_stride = space_.arranged_stride(staged.m)};
}

kernels::LinearArguments Staging::staged_arguments(const LinearLaunch& call) const {
  kernels::LinearArguments arguments = call.arguments;
  const Work work = work_for(call);
  // A lone row's stride means nothing, but a tensor map checks it.
  if (work != Work::none || arguments.m == 1) arguments.x_stride = space_.padded_k();
  if (work == Work::none) return arguments;

  require_workspace(call, work);
  const kernels::StagingArguments staged = space_.arguments(call);
  arguments.x = staged.staged_x;
  if (work == Work::quantise) {
    arguments.x_scales = staged.x_scales;
    arguments.x_scale_stride = 1;
    arguments.addend = staged.addend;
  }
  return arguments;
}

Staging::Work Staging::work_for(const LinearLaunch& call) const {
  const kernels::LinearArguments& given = call.arguments;
  if (weight_.quant.quantises_x() && given.x_scales == nullptr) return Work::quantise;
  const bool starts_aligned =
      is_aligned(given.x) && (given.m == 1 || given.x_stride * operand_bytes(weight_) % alignment == 0);
  const bool ends_aligned = weight_.k == space_.padded_k();
  return permutes_ || (needs_aligned_x_ && !(starts_aligned && ends_aligned)) ? Work::copy : Work::none;
}

void Staging::require_workspace(const LinearLaunch& call, Work work) const {
  const size_t needed = space_.bytes(call.arguments.m);
  if (call.workspace.size() >= needed && is_aligned(call.workspace.data())) return;
  const std::string cause = work == Work::quantise  ? "the layer quantises x"
                            : work == Work::arrange ? "the layer rearranges x for the tensor cores"
                            : permutes_
                                ? "the layer's permutation or group ids reorder x"
                                : fmt::format("the rows of x do not start and end at multiples of {} bytes", alignment);
  fail("{}, so this call needs a workspace of {} bytes, aligned to {}; it has {}", cause, needed, alignment,
       call.workspace.size());
}

}  // namespace nmgen
