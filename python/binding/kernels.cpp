// The linear layer's launches.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "python/binding/binding.hpp"
#include "python/binding/gpu_calls.hpp"
#include "runtime/linear/gradient_op.hpp"
#include "runtime/linear/linear_op.hpp"

namespace nmgen::python {
namespace {

/// A LinearOp and its GradientOp, on the GPU that each call names.
class Kernels {
 public:
  Kernels(const WeightInfo& info, std::string_view activation, bool gated, bool exact_fp32, bool fast_fp32,
          bool constant_weights, bool writes_codes)
      : op_({info, parse_activation(activation), gated, fp32_products(exact_fp32, fast_fp32), writes_codes}),
        gradient_(op_.layout().spec().weight),
        constant_weights_(constant_weights) {}

  bool may_feed_codes() const { return op_.layout().spec().may_feed_codes(); }

  size_t workspace_bytes(int64_t m) const { return op_.workspace_bytes(m); }

  void run(int gpu, uintptr_t stream, uintptr_t weights, uintptr_t bias, uintptr_t x, uintptr_t y, int64_t m,
           uintptr_t workspace, uintptr_t x_scales, uintptr_t y_scale) {
    op_.run(OnGpu(gpu).device(), {.weights = pointer(weights),
                                  .x = pointer(x),
                                  .y = pointer(y),
                                  .m = m,
                                  .bias = pointer(bias),
                                  .workspace = pointer(workspace),
                                  .workspace_bytes = workspace != 0 ? workspace_bytes(m) : 0,
                                  .stream = pointer(stream),
                                  .x_scales = pointer<const float>(x_scales),
                                  .constant_weights = constant_weights_,
                                  .y_scale = pointer<const float>(y_scale)});
  }

  void expand(int gpu, uintptr_t stream, uintptr_t weights, uintptr_t dense, int64_t rows, int first_row,
              int row_step) {
    op_.expansion(OnGpu(gpu).device())
        .run(ExpandLaunch{{pointer(stream)}, pointer(weights), pointer(dense), rows, first_row, row_step});
  }

  void gradient(int gpu, uintptr_t stream, uintptr_t weights, uintptr_t dy, uintptr_t dx, int64_t m, int64_t dy_columns,
                int64_t dy_stride, int64_t first_row, int row_step) {
    gradient_.run(OnGpu(gpu).device(), {pointer(weights), pointer(dy), pointer(dx), m, dy_columns, dy_stride, first_row,
                                        row_step, pointer(stream)});
  }

  void prepare(int gpu, int64_t max_m) { op_.prepare(OnGpu(gpu).device(), max_m); }

  void prepare_expand(int gpu) { op_.expansion(OnGpu(gpu).device()); }

  void prepare_gradient(int gpu, int64_t max_m, bool gated) { gradient_.prepare(OnGpu(gpu).device(), max_m, gated); }

  PlanFields plan(int gpu, int64_t m) { return fields_of(op_.resolve(OnGpu(gpu).device(), m).info); }

  void forget_plans(int gpu) { op_.forget_plans(OnGpu(gpu).device()); }

 private:
  LinearOp op_;
  GradientOp gradient_;
  bool constant_weights_;
};

}  // namespace

void bind_kernels(nb::module_& module) {
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const WeightInfo&, std::string_view, bool, bool, bool, bool, bool>())
      .def_prop_ro("may_feed_codes", &Kernels::may_feed_codes)
      .def("workspace_bytes", &Kernels::workspace_bytes)
      .def("run", &Kernels::run, WithoutGil())
      .def("expand", &Kernels::expand, WithoutGil())
      .def("gradient", &Kernels::gradient, WithoutGil())
      .def("prepare", &Kernels::prepare, WithoutGil())
      .def("prepare_expand", &Kernels::prepare_expand, WithoutGil())
      .def("prepare_gradient", &Kernels::prepare_gradient, WithoutGil())
      .def("plan", &Kernels::plan, WithoutGil())
      .def("forget_plans", &Kernels::forget_plans, WithoutGil());
  module.attr("LARGEST_BATCH_BUCKET") = batch_buckets.back();
}

}  // namespace nmgen::python
