// Graphs on a GPU, and attention's launches.
//
// The library may allocate, which takes the GIL, while it holds a lock. So no call enters it with the GIL held.
#include "nmgen/attention.hpp"

#include <array>

#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "formats/numbers/number_format.hpp"
#include "generator/attention/problem.hpp"
#include "python/binding/binding.hpp"
#include "python/binding/gpu_calls.hpp"
#include "python/binding/tensor_allocator.hpp"

namespace nmgen::python {
namespace {

using AddressAndWidth = std::pair<uintptr_t, bool>;
using AddressAndStride = std::pair<uintptr_t, int64_t>;

Ids ids_at(AddressAndWidth ids) {
  const auto [address, is_wide] = ids;
  return is_wide ? Ids(pointer<int64_t>(address)) : Ids(pointer<int32_t>(address));
}

struct GraphOnGpu {
  int gpu;
  Graph graph;
};

void construct_graph(GraphOnGpu* place, int gpu, uintptr_t stream, const NewTensor& new_tensor,
                     std::array<int64_t, 3> sizes, AddressAndWidth row_ids, AddressAndWidth column_ids, bool is_csr) {
  const OnGpu on_gpu(gpu);
  const auto [rows, columns, edges] = sizes;
  const GraphOptions options{.stream = pointer(stream), .allocate = tensor_allocator(new_tensor)};
  const Graph graph = is_csr ? Graph(Csr{rows, columns, edges, ids_at(row_ids), ids_at(column_ids)}, options)
                             : Graph(EdgeList{rows, columns, edges, ids_at(column_ids), ids_at(row_ids)}, options);
  new (place) GraphOnGpu{gpu, graph};
}

void construct_call(AttentionCall* place, AddressAndStride q, AddressAndStride k, AddressAndStride v, uintptr_t out,
                    uintptr_t statistics, uintptr_t bias, uintptr_t edge_key, uintptr_t edge_value,
                    std::optional<float> scale, float dropout, uintptr_t seed, uintptr_t workspace,
                    size_t workspace_bytes, uintptr_t stream, uintptr_t att, float negative_slope, uintptr_t weights,
                    bool weights_after_dropout) {
  new (place) AttentionCall{.q = pointer(q.first),
                            .k = pointer(k.first),
                            .v = pointer(v.first),
                            .out = pointer(out),
                            .statistics = pointer<float>(statistics),
                            .bias = pointer(bias),
                            .edge_key = pointer(edge_key),
                            .edge_value = pointer(edge_value),
                            .scale = scale,
                            .dropout = dropout,
                            .seed = pointer<uint64_t>(seed),
                            .q_stride = q.second,
                            .k_stride = k.second,
                            .v_stride = v.second,
                            .workspace = pointer(workspace),
                            .workspace_bytes = workspace_bytes,
                            .stream = pointer(stream),
                            .att = pointer<float>(att),
                            .negative_slope = negative_slope,
                            .weights = pointer<float>(weights),
                            .weights_after_dropout = weights_after_dropout};
}

void construct_kernels(Attention* place, int heads, int d, std::string_view dtype, bool bias, bool edge_key,
                       bool edge_value, bool dropout, bool fp32_bias, std::string_view score, bool self_loops,
                       bool weights, int edge_dim) {
  new (place) Attention({.heads = heads,
                         .head_dim = d,
                         .dtype = parse_dtype(dtype),
                         .bias = bias,
                         .edge_key = edge_key,
                         .edge_value = edge_value,
                         .dropout = dropout,
                         .fp32_bias = fp32_bias,
                         .score = parse_score(score),
                         .self_loops = self_loops,
                         .weights = weights,
                         .edge_dim = edge_dim});
}

size_t prepare(const Attention& attention, const GraphOnGpu& placed, bool is_backward, uintptr_t stream) {
  const OnGpu on_gpu(placed.gpu);
  return attention.prepare(placed.graph, pass_of(is_backward), pointer(stream));
}

void warm_up(const Attention& attention, int gpu, bool is_backward) {
  const OnGpu on_gpu(gpu);
  attention.warm_up(pass_of(is_backward));
}

void forget_plans(const Attention& attention, int gpu) {
  const OnGpu on_gpu(gpu);
  attention.forget_plans();
}

void run(const Attention& attention, const GraphOnGpu& placed, const AttentionCall& call) {
  const OnGpu on_gpu(placed.gpu);
  attention.run(placed.graph, call);
}

void backward(const Attention& attention, const GraphOnGpu& placed, const AttentionCall& call,
              const std::array<uintptr_t, 3>& given, const std::array<uintptr_t, 7>& gradients) {
  const OnGpu on_gpu(placed.gpu);
  const auto [out, weights, log_sum_exp] = given;
  const auto [q, k, v, bias, edge_key, edge_value, att] = gradients;
  attention.backward(placed.graph, call,
                     {.out = pointer(out),
                      .q = pointer(q),
                      .k = pointer(k),
                      .v = pointer(v),
                      .bias = pointer(bias),
                      .edge_key = pointer(edge_key),
                      .edge_value = pointer(edge_value),
                      .att = pointer<float>(att),
                      .weights = pointer<float>(weights),
                      .log_sum_exp = pointer<float>(log_sum_exp)});
}

PlanFields plan(const Attention& attention, const GraphOnGpu& placed, bool is_backward) {
  const OnGpu on_gpu(placed.gpu);
  return fields_of(attention.plan(placed.graph, pass_of(is_backward)));
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<GraphOnGpu>(module, "DeviceGraph").def("__init__", construct_graph, WithoutGil());
  nb::class_<AttentionCall>(module, "AttentionCall").def("__init__", construct_call);
  nb::class_<Attention>(module, "AttentionKernels")
      .def("__init__", construct_kernels)
      .def("prepare", prepare, WithoutGil())
      .def("warm_up", warm_up, WithoutGil())
      .def("forget_plans", forget_plans, WithoutGil())
      .def("run", run, WithoutGil())
      .def("backward", backward, WithoutGil())
      .def("plan", plan, WithoutGil());
}

}  // namespace nmgen::python
