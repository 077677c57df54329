// The C API's graphs and attention.
#include "nmgen/attention.hpp"

#include "runtime/c/boundary.hpp"

// NOLINTBEGIN(readability-identifier-naming): C's names.
struct nmgen_graph {
  static constexpr std::string_view noun = "graph";
  nmgen::Graph value;
};

struct nmgen_attention {
  static constexpr std::string_view noun = "attention";
  nmgen::Attention value;
};
// NOLINTEND(readability-identifier-naming)

namespace nmgen::c {
namespace {

static_assert(NMGEN_GAT == static_cast<int>(Score::gat) && NMGEN_GATV2 == static_cast<int>(Score::gatv2));

/// Zero stands for the default, unless the caller says that it is meant.
std::optional<float> if_given(float value, int32_t is_meant) {
  return value != 0 || is_meant != 0 ? std::optional(value) : std::nullopt;
}

Pass pass_of(int32_t value) { return constant(value, Pass::backward, "pass"); }

Allocator allocator_of(const nmgen_edges& given) {
  if ((given.allocate == nullptr) != (given.release == nullptr))
    throw Misuse("give both allocate and release, or neither");
  if (given.allocate == nullptr) return {};
  return [given](size_t bytes, void* stream) -> std::shared_ptr<void> {
    if (bytes == 0) return nullptr;
    void* memory = given.allocate(bytes, stream, given.user);
    if (memory == nullptr) fail("the graph's allocator has no {} bytes to give", bytes);
    return {memory, [=, release = given.release, user = given.user](void* used) { release(used, stream, user); }};
  };
}

Graph graph_of(const nmgen_edges& given) {
  const auto ids = [&](const void* data) {
    return given.has_64_bit_ids != 0 ? Ids(static_cast<const int64_t*>(data)) : Ids(static_cast<const int32_t*>(data));
  };
  const GraphOptions options{given.stream, allocator_of(given), or_empty(given.database)};
  if (given.row_offsets == nullptr) {
    return Graph(EdgeList{given.rows, given.columns, given.edges, ids(given.column_ids), ids(given.row_ids)}, options);
  }
  if (given.row_ids != nullptr) throw Misuse("give row_offsets or row_ids, not both");
  return Graph(Csr{given.rows, given.columns, given.edges, ids(given.row_offsets), ids(given.column_ids)}, options);
}

AttentionCall call_of(const nmgen_attention_call* call) {
  const nmgen_attention_call given = read(call, "call");
  return {.q = given.q,
          .k = given.k,
          .v = given.v,
          .out = given.out,
          .statistics = given.statistics,
          .bias = given.bias,
          .edge_key = given.edge_key,
          .edge_value = given.edge_value,
          .scale = if_given(given.scale, given.has_scale),
          .dropout = given.dropout,
          .seed = given.seed,
          .q_stride = given.q_stride,
          .k_stride = given.k_stride,
          .v_stride = given.v_stride,
          .workspace = given.workspace,
          .workspace_bytes = given.workspace_bytes,
          .stream = given.stream,
          .att = given.att,
          .negative_slope =
              if_given(given.negative_slope, given.has_negative_slope).value_or(AttentionCall().negative_slope),
          .weights = given.weights,
          .weights_after_dropout = given.weights_after_dropout != 0};
}

}  // namespace

extern "C" {

nmgen_status nmgen_graph_create(const nmgen_edges* edges, nmgen_graph** graph) {
  return create(graph, [&] { return graph_of(read(edges, "edges")); });
}

nmgen_status nmgen_graph_info(const nmgen_graph* graph, nmgen_graph_sizes* info) {
  return attempt([&] {
    const Graph& own = object(graph);
    write({0, own.rows(), own.columns(), own.edges(), own.device_bytes()}, info, "info");
  });
}

void nmgen_graph_destroy(nmgen_graph* graph) { delete graph; }

nmgen_status nmgen_attention_create(const nmgen_attention_options* options, nmgen_attention** attention) {
  return create(attention, [&] {
    const nmgen_attention_options given = read_options(options);
    return Attention({.heads = given.heads != 0 ? given.heads : 1,
                      .head_dim = given.head_dim,
                      .dtype = dtype_of(given.dtype),
                      .bias = given.bias != 0,
                      .edge_key = given.edge_key != 0,
                      .edge_value = given.edge_value != 0,
                      .dropout = given.dropout != 0,
                      .database = or_empty(given.database),
                      .fp32_bias = given.fp32_bias != 0,
                      .score = constant(given.score, Score::gatv2, "score"),
                      .self_loops = given.self_loops != 0,
                      .weights = given.weights != 0,
                      .edge_dim = given.edge_dim});
  });
}

nmgen_status nmgen_attention_prepare(const nmgen_attention* attention, const nmgen_graph* graph, int32_t pass,
                                     void* stream, size_t* workspace_bytes) {
  return attempt([&] {
    *present(workspace_bytes, "workspace_bytes") = object(attention).prepare(object(graph), pass_of(pass), stream);
  });
}

nmgen_status nmgen_attention_warm_up(const nmgen_attention* attention, int32_t pass) {
  return attempt([&] { object(attention).warm_up(pass_of(pass)); });
}

nmgen_status nmgen_attention_forget_plans(const nmgen_attention* attention) {
  return attempt([&] { object(attention).forget_plans(); });
}

nmgen_status nmgen_attention_run(const nmgen_attention* attention, const nmgen_graph* graph,
                                 const nmgen_attention_call* call) {
  return attempt([&] { object(attention).run(object(graph), call_of(call)); });
}

nmgen_status nmgen_attention_backward(const nmgen_attention* attention, const nmgen_graph* graph,
                                      const nmgen_attention_call* call, const nmgen_attention_gradients* gradients) {
  return attempt([&] {
    const nmgen_attention_gradients given = read(gradients, "gradients");
    object(attention).backward(object(graph), call_of(call),
                               {.out = given.out,
                                .q = given.q,
                                .k = given.k,
                                .v = given.v,
                                .bias = given.bias,
                                .edge_key = given.edge_key,
                                .edge_value = given.edge_value,
                                .att = given.att,
                                .weights = given.weights,
                                .log_sum_exp = given.log_sum_exp});
  });
}

nmgen_status nmgen_attention_plan(const nmgen_attention* attention, const nmgen_graph* graph, int32_t pass,
                                  nmgen_plan* plan) {
  return attempt([&] { write_plan(object(attention).plan(object(graph), pass_of(pass)), plan); });
}

void nmgen_attention_destroy(nmgen_attention* attention) { delete attention; }

}  // extern "C"
}  // namespace nmgen::c
