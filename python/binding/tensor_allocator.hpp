#pragma once

#include <functional>

#include "nmgen/graph.hpp"
#include "python/binding/binding.hpp"

namespace nmgen::python {

using NewTensor = std::function<nb::object(size_t bytes)>;

/// An allocator for one graph or weight, whose memory is that of PyTorch's tensors. It takes the GIL, and must be
/// called without it. PyTorch allocates on its current stream, which is that of every call.
Allocator tensor_allocator(NewTensor new_tensor);

}  // namespace nmgen::python
