// The launches of a mixture of experts.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "python/binding/binding.hpp"
#include "python/binding/gpu_calls.hpp"
#include "runtime/experts/experts_op.hpp"

namespace nmgen::python {
namespace {

/// The members of an ExpertActivation, with the function by its name.
using ActivationFields = std::tuple<std::string_view, bool, float, float, float>;

ExpertActivation activation_of(const ActivationFields& fields) {
  const auto& [function, squared, alpha, limit, up_offset] = fields;
  return {parse_activation(function), squared, alpha, limit, up_offset};
}

/// An ExpertsOp, on the GPU that each call names.
class ExpertKernels {
 public:
  ExpertKernels(const WeightInfo& gate_up, const WeightInfo& down, std::array<int, 3> counts, bool gated,
                const ActivationFields& activation)
      : op_({gate_up, down, {counts[0], counts[1], counts[2]}, gated, activation_of(activation)}) {}

  size_t workspace_bytes(int64_t m) const { return op_.workspace_bytes(m); }

  void run(int gpu, uintptr_t stream, const std::array<uintptr_t, 9>& addresses, int64_t m, int first_expert,
           bool has_64_bit_ids, bool has_fp32_routing_weights) {
    const auto [gate_up, gate_up_bias, down, down_bias, x, ids, routing_weights, y, workspace] = addresses;
    op_.run(OnGpu(gpu).device(), {{{pointer(gate_up), pointer(gate_up_bias)}, {pointer(down), pointer(down_bias)}}},
            first_expert,
            {.x = pointer(x),
             .ids = pointer(ids),
             .routing_weights = pointer(routing_weights),
             .y = pointer(y),
             .m = m,
             .workspace = pointer(workspace),
             .workspace_bytes = workspace_bytes(m),
             .stream = pointer(stream),
             .has_64_bit_ids = has_64_bit_ids,
             .has_fp32_routing_weights = has_fp32_routing_weights});
  }

  void prepare(int gpu, int64_t max_m) { op_.prepare(OnGpu(gpu).device(), max_m); }

  std::tuple<PlanFields, PlanFields> plans(int gpu, int64_t m) {
    const OnGpu on_gpu(gpu);
    return {fields_of(op_.resolve(on_gpu.device(), m, 0).info), fields_of(op_.resolve(on_gpu.device(), m, 1).info)};
  }

  void forget_plans(int gpu) { op_.forget_plans(OnGpu(gpu).device()); }

 private:
  ExpertsOp op_;
};

}  // namespace

void bind_experts(nb::module_& module) {
  nb::class_<ExpertKernels>(module, "ExpertKernels")
      .def(nb::init<const WeightInfo&, const WeightInfo&, std::array<int, 3>, bool, const ActivationFields&>())
      .def("workspace_bytes", &ExpertKernels::workspace_bytes)
      .def("run", &ExpertKernels::run, WithoutGil())
      .def("prepare", &ExpertKernels::prepare, WithoutGil())
      .def("plans", &ExpertKernels::plans, WithoutGil())
      .def("forget_plans", &ExpertKernels::forget_plans, WithoutGil());
}

}  // namespace nmgen::python
