// The launches that train a layer's kept values.
#include <nanobind/stl/string_view.h>

#include "python/binding/binding.hpp"
#include "python/binding/gpu_calls.hpp"
#include "runtime/linear/kept_gradient_op.hpp"
#include "runtime/linear/scatter_op.hpp"

namespace nmgen::python {
namespace {

/// A KeptGradientOp, on the GPU that each call names.
class KeptGradientKernel {
 public:
  KeptGradientKernel(int64_t n, int64_t k, std::string_view dtype, std::string_view result_dtype)
      : op_({{n, k}, parse_dtype(dtype), parse_dtype(result_dtype)}) {}

  void prepare(int gpu) { op_.plan(OnGpu(gpu).device()); }

  void run(int gpu, uintptr_t stream, uintptr_t dy, uintptr_t x, uintptr_t places, uintptr_t result, int64_t m,
           int64_t dy_stride, int64_t x_stride) {
    op_.run(OnGpu(gpu).device(),
            {pointer(dy), pointer(x), pointer<kernels::KeptPlaces>(places), pointer(result), m, dy_stride, x_stride},
            pointer(stream));
  }

 private:
  KeptGradientOp op_;
};

/// A ScatterOp, likewise.
class ScatterKernel {
 public:
  ScatterKernel(std::string_view dtype, std::string_view values_dtype, int piece, bool has_wide_slots)
      : op_({parse_dtype(dtype), parse_dtype(values_dtype), piece, has_wide_slots}) {}

  void run(int gpu, uintptr_t stream, uintptr_t values, uintptr_t slots, uintptr_t layout, int64_t pieces) {
    op_.run(OnGpu(gpu).device(), {pointer(values), pointer(slots), pointer(layout), pieces}, pointer(stream));
  }

 private:
  ScatterOp op_;
};

}  // namespace

void bind_kept_values(nb::module_& module) {
  nb::class_<KeptGradientKernel>(module, "KeptGradientKernel")
      .def(nb::init<int64_t, int64_t, std::string_view, std::string_view>())
      .def("prepare", &KeptGradientKernel::prepare, WithoutGil())
      .def("run", &KeptGradientKernel::run, WithoutGil());
  nb::class_<ScatterKernel>(module, "ScatterKernel")
      .def(nb::init<std::string_view, std::string_view, int, bool>())
      .def("run", &ScatterKernel::run, WithoutGil());
}

}  // namespace nmgen::python
