// The linear layer's launches.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "formats/weight/activation.hpp"
#include "generator/linear/expand_problem.hpp"
#include "python/binding/binding.hpp"
#include "python/binding/gpu_calls.hpp"
#include "runtime/planned_layer.hpp"

namespace nmgen::python {
namespace {

/// The kernels of all layers of one kind. It holds no weight.
class Kernels {
 public:
  Kernels(const WeightInfo& info, std::string_view activation, bool gated, bool exact_fp32, bool fast_fp32)
      : planned_({.weight = {.info = info}}, {.activation = parse_activation(activation),
                                              .gated = gated,
                                              .exact_fp32 = exact_fp32,
                                              .fast_fp32 = fast_fp32}),
        expand_(info) {}

  size_t workspace_bytes(int64_t m) const { return planned_.layer.problem(m).workspace_bytes(m); }

  void run(int gpu, uintptr_t stream, uintptr_t weights, uintptr_t bias, uintptr_t x, uintptr_t y, int64_t m,
           uintptr_t workspace, uintptr_t x_scales) {
    const OnGpu on_gpu(gpu);
    planned_.run({.weights = pointer(weights),
                  .x = pointer(x),
                  .y = pointer(y),
                  .m = m,
                  .bias = pointer(bias),
                  .workspace = pointer(workspace),
                  .workspace_bytes = workspace != 0 ? workspace_bytes(m) : 0,
                  .stream = pointer(stream),
                  .x_scales = pointer<const float>(x_scales)});
  }

  void expand(int gpu, uintptr_t stream, uintptr_t weights, uintptr_t dense) {
    const OnGpu on_gpu(gpu);
    planned_.dispatcher().resolve(expand_).plan.run(ExpandLaunch{{pointer(stream)}, pointer(weights), pointer(dense)});
  }

  void prepare(int gpu, int64_t max_m) {
    const OnGpu on_gpu(gpu);
    planned_.prepare(max_m);
  }

  void prepare_expand(int gpu) {
    const OnGpu on_gpu(gpu);
    planned_.dispatcher().resolve(expand_);
  }

  PlanFields plan(int gpu, int64_t m) {
    const OnGpu on_gpu(gpu);
    return fields_of(planned_.resolve(m).info);
  }

  void forget_plans(int gpu) {
    const OnGpu on_gpu(gpu);
    planned_.forget_plans();
  }

 private:
  PlannedLayer planned_;
  ExpandProblem expand_;
};

}  // namespace

void bind_kernels(nb::module_& module) {
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const WeightInfo&, std::string_view, bool, bool, bool>())
      .def("workspace_bytes", &Kernels::workspace_bytes)
      .def("run", &Kernels::run, WithoutGil())
      .def("expand", &Kernels::expand, WithoutGil())
      .def("prepare", &Kernels::prepare, WithoutGil())
      .def("prepare_expand", &Kernels::prepare_expand, WithoutGil())
      .def("plan", &Kernels::plan, WithoutGil())
      .def("forget_plans", &Kernels::forget_plans, WithoutGil());
  module.attr("LARGEST_BATCH_BUCKET") = batch_buckets.back();
}

}  // namespace nmgen::python
