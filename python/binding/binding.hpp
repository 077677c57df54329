// The parts of the extension nmgen._core, whose types are in python/nmgen/_core.pyi.
#pragma once

#include <nanobind/nanobind.h>

namespace nmgen::python {

namespace nb = nanobind;

/// For work that takes long, or that may warn while it holds a lock.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_weights(nb::module_& module);
void bind_device_weights(nb::module_& module);
void bind_codebook(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_kept_values(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_times(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_masks(nb::module_& module);
void bind_top_k(nb::module_& module);
void bind_models(nb::module_& module);
void bind_checkpoints(nb::module_& module);

}  // namespace nmgen::python
