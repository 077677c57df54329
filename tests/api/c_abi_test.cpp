// Programs that were built with a released <nmgen/nmgen.h> rely on all of this, so it is only ever added to.
#include "nmgen/nmgen.h"

#define AT(field, offset) (offsetof(decltype(of), field) == (offset))

static_assert([](nmgen_plan of) { return AT(family, 8) && AT(tiling, 16) && AT(sibling, 24) && AT(source, 32); }({}));
static_assert([](nmgen_host_weight of) {
  return AT(values, 8) && AT(bias, 16) && AT(n, 24) && AT(k, 32) && AT(pattern, 40) && AT(quant, 48) && AT(dtype, 56) &&
         AT(input_scale, 60);
}({}));
static_assert([](nmgen_layer_info of) {
  return AT(in_features, 8) && AT(out_features, 16) && AT(device_bytes, 24) && AT(pattern, 32) && AT(quant, 40) &&
         AT(dtype, 48);
}({}));
static_assert([](nmgen_linear_options of) {
  return AT(database, 8) && AT(activation, 16) && AT(gated, 20) && AT(exact_fp32, 24) && AT(fast_fp32, 28) &&
         AT(writes_codes, 32);
}({}));
static_assert([](nmgen_linear_call of) {
  return AT(weights, 8) && AT(x, 16) && AT(y, 24) && AT(m, 32) && AT(bias, 40) && AT(residual, 48) &&
         AT(x_stride, 56) && AT(y_stride, 64) && AT(residual_stride, 72) && AT(workspace, 80) &&
         AT(workspace_bytes, 88) && AT(stream, 96) && AT(x_scales, 104) && AT(y_scale, 112) &&
         AT(constant_weights, 120);
}({}));
static_assert([](nmgen_experts_options of) {
  return AT(database, 8) && AT(active, 16) && AT(first_expert, 20) && AT(total_experts, 24) && AT(activation, 28) &&
         AT(gated, 32) && AT(squared, 36) && AT(alpha, 40) && AT(limit, 44) && AT(up_offset, 48);
}({}));
static_assert([](nmgen_experts_call of) {
  return AT(weights, 8) && AT(x, 16) && AT(ids, 24) && AT(routing_weights, 32) && AT(y, 40) && AT(m, 48) &&
         AT(x_stride, 56) && AT(y_stride, 64) && AT(workspace, 72) && AT(workspace_bytes, 80) && AT(stream, 88) &&
         AT(has_64_bit_ids, 96) && AT(routing_weights_have_dtype, 100);
}({}));
static_assert([](nmgen_edges of) {
  return AT(rows, 8) && AT(columns, 16) && AT(edges, 24) && AT(row_offsets, 32) && AT(row_ids, 40) &&
         AT(column_ids, 48) && AT(has_64_bit_ids, 56) && AT(stream, 64) && AT(database, 72) && AT(allocate, 80) &&
         AT(release, 88) && AT(user, 96);
}({}));
static_assert([](nmgen_graph_sizes of) {
  return AT(rows, 8) && AT(columns, 16) && AT(edges, 24) && AT(device_bytes, 32);
}({}));
static_assert([](nmgen_attention_options of) {
  return AT(database, 8) && AT(heads, 16) && AT(head_dim, 20) && AT(dtype, 24) && AT(bias, 28) && AT(fp32_bias, 32) &&
         AT(edge_key, 36) && AT(edge_value, 40) && AT(dropout, 44) && AT(score, 48) && AT(self_loops, 52) &&
         AT(weights, 56) && AT(edge_dim, 60);
}({}));
static_assert([](nmgen_attention_call of) {
  return AT(q, 8) && AT(k, 16) && AT(v, 24) && AT(out, 32) && AT(statistics, 40) && AT(bias, 48) && AT(edge_key, 56) &&
         AT(edge_value, 64) && AT(seed, 72) && AT(q_stride, 80) && AT(k_stride, 88) && AT(v_stride, 96) &&
         AT(workspace, 104) && AT(workspace_bytes, 112) && AT(stream, 120) && AT(att, 128) && AT(weights, 136) &&
         AT(weights_after_dropout, 144) && AT(dropout, 148) && AT(scale, 152) && AT(has_scale, 156) &&
         AT(negative_slope, 160) && AT(has_negative_slope, 164);
}({}));
static_assert([](nmgen_attention_gradients of) {
  return AT(out, 8) && AT(q, 16) && AT(k, 24) && AT(v, 32) && AT(bias, 40) && AT(edge_key, 48) && AT(edge_value, 56) &&
         AT(att, 64) && AT(weights, 72) && AT(log_sum_exp, 80);
}({}));

#undef AT

static_assert(NMGEN_OK == 0 && NMGEN_ERROR == 1 && NMGEN_MISUSE == 2 && NMGEN_DEVICE_FAULT == 3 &&
              NMGEN_OUT_OF_HOST_MEMORY == 4);
static_assert(NMGEN_FP32 == 0 && NMGEN_FP16 == 1 && NMGEN_BF16 == 2);
static_assert(NMGEN_NO_ACTIVATION == 0 && NMGEN_RELU == 1 && NMGEN_GELU == 2 && NMGEN_GELU_TANH == 3 &&
              NMGEN_SILU == 4);
static_assert(NMGEN_GATE_UP == 0 && NMGEN_DOWN == 1);
static_assert(NMGEN_DOT == 0 && NMGEN_GAT == 1 && NMGEN_GATV2 == 2);
static_assert(NMGEN_FORWARD == 0 && NMGEN_BACKWARD == 1);
static_assert(NMGEN_USER_DATABASE == 0 && NMGEN_SHIPPED_DATABASE == 1 && NMGEN_COST_MODEL == 2 && NMGEN_SIBLING == 3);
