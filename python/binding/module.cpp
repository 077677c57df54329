#include <string>

#include <nanobind/stl/string.h>

#include "generator/compiler/nvidia_library.hpp"
#include "nmgen/error.hpp"
#include "python/binding/binding.hpp"

namespace nmgen::python {
namespace {

void warn_in_python(std::string_view message) {
  const nb::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_UserWarning, std::string(message).c_str(), 1) != 0) throw nb::python_error();
}

void bind(nb::module_& module) {
  module.attr("__version__") = NMGEN_VERSION;
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  error.attr("__module__") = "nmgen";
  error.attr("__doc__") = "What nmgen raises. The message names the cause and, where there is one, the fix.";
  set_warning_handler(warn_in_python);
  module.def("add_library_folder", NvidiaLibrary::add_folder);
  bind_weights(module);
  bind_device_weights(module);
  bind_codebook(module);
  bind_kernels(module);
  bind_kept_values(module);
  bind_experts(module);
  bind_times(module);
  bind_norm(module);
  bind_attention(module);
  bind_masks(module);
  bind_top_k(module);
  bind_models(module);
  bind_checkpoints(module);
  nb::set_leak_warnings(false);  // PyTorch's caches hold layers until the process ends.
}

}  // namespace
}  // namespace nmgen::python

NB_MODULE(_core, module) { nmgen::python::bind(module); }  // NOLINT(performance-unnecessary-value-param)
