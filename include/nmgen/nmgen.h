/* nmgen for C99, and for any language that can call it. Each function and field is like its namesake in the C++
 * headers, which describe it in full.
 *
 * The ABI is stable: later releases only add functions, constants, and fields in place of `reserved` or at the end of
 * structs. So start each struct as zeros, which are the defaults, and set `size` to its sizeof. No struct has padding.
 * Options may be null. A flag is 0 or 1. No struct or text that you pass need outlast the function.
 */
#ifndef NMGEN_NMGEN_H
#define NMGEN_NMGEN_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of the library that is loaded, as in "0.2.0". */
const char* nmgen_version(void);

/* ---- Failures ---- */

/* Treat one that you do not know as NMGEN_ERROR. */
typedef int32_t nmgen_status;
enum {
  NMGEN_OK = 0,
  NMGEN_ERROR = 1,        /* The call was refused or failed, and later ones may succeed. */
  NMGEN_MISUSE = 2,       /* A null handle or struct, a wrong `size`, or an unknown constant. */
  NMGEN_DEVICE_FAULT = 3, /* Nothing more can run on the GPU in this process. */
  NMGEN_OUT_OF_HOST_MEMORY = 4
};

/* The cause of this thread's last failure, valid until its next. A function that fails gives a null handle. */
const char* nmgen_last_error(void);

/* The handler may be called from any thread, and must not call the library. Null drops warnings. */
nmgen_status nmgen_set_warning_handler(void (*handler)(const char* message, void* user), void* user);

/* ---- Constants and plans ---- */

enum { NMGEN_FP32 = 0, NMGEN_FP16 = 1, NMGEN_BF16 = 2 };
enum { NMGEN_NO_ACTIVATION = 0, NMGEN_RELU = 1, NMGEN_GELU = 2, NMGEN_GELU_TANH = 3, NMGEN_SILU = 4 };
enum { NMGEN_GATE_UP = 0, NMGEN_DOWN = 1 };
enum { NMGEN_DOT = 0, NMGEN_GAT = 1, NMGEN_GATV2 = 2 };
enum { NMGEN_FORWARD = 0, NMGEN_BACKWARD = 1 };
enum { NMGEN_USER_DATABASE = 0, NMGEN_SHIPPED_DATABASE = 1, NMGEN_COST_MODEL = 2, NMGEN_SIBLING = 3 };

/* Its texts last as long as the process. */
typedef struct nmgen_plan {
  size_t size;
  const char* family;
  const char* tiling;
  const char* sibling;
  int32_t source;
  int32_t reserved;
} nmgen_plan;

/* ---- A context and device memory, for programs with no CUDA of their own ----
 * Every `destroy` takes null too. */

typedef struct nmgen_context nmgen_context;
typedef struct nmgen_buffer nmgen_buffer;

/* Current on this thread until it is destroyed, on the same thread. */
nmgen_status nmgen_context_create(int32_t ordinal, nmgen_context** context);
void nmgen_context_destroy(nmgen_context* context);

/* `values` are on the host, or null to leave it uninitialised. */
nmgen_status nmgen_buffer_create(const void* values, size_t bytes, nmgen_buffer** buffer);
void* nmgen_buffer_data(nmgen_buffer* buffer);
nmgen_status nmgen_buffer_upload(nmgen_buffer* buffer, const void* from, size_t bytes);
nmgen_status nmgen_buffer_download(const nmgen_buffer* buffer, void* to, size_t bytes);
void nmgen_buffer_destroy(nmgen_buffer* buffer);

/* ---- Weights ---- */

/* What `nmgen pack` wrote. Layers may outlast it. */
typedef struct nmgen_model nmgen_model;

nmgen_status nmgen_model_open(const char* path, nmgen_model** model);
/* Null past the last layer. Valid as long as the model. */
const char* nmgen_model_layer_name(const nmgen_model* model, size_t index);
void nmgen_model_destroy(nmgen_model* model);

typedef struct nmgen_host_weight {
  size_t size;
  const void* values; /* Row-major [n, k], zeros and all. */
  const void* bias;   /* [n], or null. */
  int64_t n;
  int64_t k;
  const char* pattern; /* Such as "2:4". Detected if null. */
  const char* quant;   /* Such as "w4a16,group=64", or null. */
  int32_t dtype;
  float input_scale; /* For a `static` quant. */
} nmgen_host_weight;

/* What a layer is. Its texts last as long as the process, and are null for experts. */
typedef struct nmgen_layer_info {
  size_t size;
  int64_t in_features;
  int64_t out_features;
  size_t device_bytes; /* That `load` fills. */
  const char* pattern;
  const char* quant;
  int32_t dtype;
  int32_t reserved;
} nmgen_layer_info;

/* ---- Linear layers: y = activation(x W^T + bias) + residual ---- */

typedef struct nmgen_linear nmgen_linear;

typedef struct nmgen_linear_options {
  size_t size;
  const char* database; /* Null for $NMGEN_DB, or else a file in the user's cache folder. */
  int32_t activation;
  int32_t gated;
  int32_t exact_fp32;
  int32_t fast_fp32;
  int32_t writes_codes;
  int32_t reserved;
} nmgen_linear_options;

typedef struct nmgen_linear_call {
  size_t size;
  const void* weights;
  const void* x;
  void* y;
  int64_t m;
  const void* bias;
  const void* residual;
  int64_t x_stride;
  int64_t y_stride;
  int64_t residual_stride;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  const float* x_scales;
  const float* y_scale;
  int32_t constant_weights;
  int32_t reserved;
} nmgen_linear_call;

nmgen_status nmgen_linear_create(const nmgen_host_weight* weight, const nmgen_linear_options* options,
                                 nmgen_linear** layer);
/* With an `up`, `name` is the gate of a gated layer. */
nmgen_status nmgen_linear_from_model(const nmgen_model* model, const char* name, const char* up,
                                     const nmgen_linear_options* options, nmgen_linear** layer);
nmgen_status nmgen_linear_join(nmgen_linear* const* layers, size_t count, nmgen_linear** joined);
nmgen_status nmgen_linear_slice_outputs(const nmgen_linear* layer, int64_t start, int64_t stop, nmgen_linear** slice);
nmgen_status nmgen_linear_slice_inputs(const nmgen_linear* layer, int64_t start, int64_t stop, nmgen_linear** slice);
nmgen_status nmgen_linear_info(const nmgen_linear* layer, nmgen_layer_info* info);
nmgen_status nmgen_linear_workspace_bytes(const nmgen_linear* layer, int64_t m, size_t* bytes);
nmgen_status nmgen_linear_load(const nmgen_linear* layer, void* weights);
nmgen_status nmgen_linear_prepare(const nmgen_linear* layer, int64_t max_m);
nmgen_status nmgen_linear_run(const nmgen_linear* layer, const nmgen_linear_call* call);
nmgen_status nmgen_linear_plan(const nmgen_linear* layer, int64_t m, nmgen_plan* plan);
void nmgen_linear_destroy(nmgen_linear* layer);

/* ---- Experts: y = the sum of weight * down(activation(gate_up(x))) over each token's experts ---- */

typedef struct nmgen_experts nmgen_experts;

typedef struct nmgen_experts_options {
  size_t size;
  const char* database;
  int32_t active;
  int32_t first_expert;
  int32_t total_experts;
  int32_t activation; /* As in a linear layer, the default is none, and no gate. */
  int32_t gated;
  int32_t squared;
  float alpha; /* Zero for 1. */
  float limit; /* Zero for none. */
  float up_offset;
  int32_t reserved;
} nmgen_experts_options;

typedef struct nmgen_experts_call {
  size_t size;
  const void* weights;
  const void* x;
  const void* ids;
  const void* routing_weights;
  void* y;
  int64_t m;
  int64_t x_stride;
  int64_t y_stride;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  int32_t has_64_bit_ids;
  int32_t routing_weights_have_dtype; /* That of the layer. Otherwise they are fp32. */
} nmgen_experts_call;

/* `gate_up` and `down` are arrays of `count`. */
nmgen_status nmgen_experts_create(const nmgen_host_weight* gate_up, const nmgen_host_weight* down, size_t count,
                                  const nmgen_experts_options* options, nmgen_experts** layer);
/* Each array has `count` names. `gates` make it gated, or are null if `ups` have all of gate_up's rows. */
nmgen_status nmgen_experts_from_model(const nmgen_model* model, const char* const* gates, const char* const* ups,
                                      const char* const* downs, size_t count, const nmgen_experts_options* options,
                                      nmgen_experts** layer);
nmgen_status nmgen_experts_info(const nmgen_experts* layer, nmgen_layer_info* info);
nmgen_status nmgen_experts_workspace_bytes(const nmgen_experts* layer, int64_t m, size_t* bytes);
nmgen_status nmgen_experts_load(const nmgen_experts* layer, void* weights);
nmgen_status nmgen_experts_prepare(const nmgen_experts* layer, int64_t max_m);
nmgen_status nmgen_experts_run(const nmgen_experts* layer, const nmgen_experts_call* call);
/* `projection` is NMGEN_GATE_UP or NMGEN_DOWN. */
nmgen_status nmgen_experts_plan(const nmgen_experts* layer, int64_t m, int32_t projection, nmgen_plan* plan);
void nmgen_experts_destroy(nmgen_experts* layer);

/* ---- Attention over the edges of a graph ---- */

typedef struct nmgen_graph nmgen_graph;
typedef struct nmgen_attention nmgen_attention;

/* The ids are on the device. Give `row_offsets` for CSR, or else `row_ids`. */
typedef struct nmgen_edges {
  size_t size;
  int64_t rows;
  int64_t columns;
  int64_t edges;
  const void* row_offsets; /* [rows + 1] */
  const void* row_ids;     /* [edges], the targets. */
  const void* column_ids;  /* [edges], the sources. */
  int32_t has_64_bit_ids;
  int32_t reserved;
  void* stream;
  const char* database;

  /* Both or neither. They give and take back the graph's device memory, which is otherwise the driver's, and are called
   * until it is destroyed. `allocate` gives memory that is aligned to 16 bytes, or null. `release` gets the stream that
   * `allocate` did, where work may still be using the memory. */
  void* (*allocate)(size_t bytes, void* stream, void* user);
  void (*release)(void* memory, void* stream, void* user);
  void* user;
} nmgen_edges;

typedef struct nmgen_graph_sizes {
  size_t size;
  int64_t rows;
  int64_t columns;
  int64_t edges;
  size_t device_bytes; /* That it holds now. */
} nmgen_graph_sizes;

nmgen_status nmgen_graph_create(const nmgen_edges* edges, nmgen_graph** graph);
nmgen_status nmgen_graph_info(const nmgen_graph* graph, nmgen_graph_sizes* info);
/* Only once the GPU has finished with it. */
void nmgen_graph_destroy(nmgen_graph* graph);

typedef struct nmgen_attention_options {
  size_t size;
  const char* database;
  int32_t heads; /* Zero for 1. */
  int32_t head_dim;
  int32_t dtype;
  int32_t bias;
  int32_t fp32_bias;
  int32_t edge_key;
  int32_t edge_value;
  int32_t dropout;
  int32_t score;
  int32_t self_loops;
  int32_t weights;
  int32_t edge_dim;
} nmgen_attention_options;

typedef struct nmgen_attention_call {
  size_t size;
  const void* q;
  const void* k;
  const void* v;
  void* out;
  float* statistics; /* [rows, heads, 2]. The log-sum-exp is the first less the logarithm of the second. */
  const void* bias;
  const void* edge_key;
  const void* edge_value;
  const uint64_t* seed;
  int64_t q_stride;
  int64_t k_stride;
  int64_t v_stride;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  const float* att;
  float* weights;
  int32_t weights_after_dropout;
  float dropout;
  float scale; /* Zero for 1 / sqrt(head_dim), unless `has_scale`. */
  int32_t has_scale;
  float negative_slope; /* Zero for 0.2, unless `has_negative_slope`. */
  int32_t has_negative_slope;
} nmgen_attention_call;

typedef struct nmgen_attention_gradients {
  size_t size;
  const void* out;
  void* q;
  void* k;
  void* v;
  void* bias;
  void* edge_key;
  void* edge_value;
  float* att;
  const float* weights;
  const float* log_sum_exp;
} nmgen_attention_gradients;

nmgen_status nmgen_attention_create(const nmgen_attention_options* options, nmgen_attention** attention);
nmgen_status nmgen_attention_prepare(const nmgen_attention* attention, const nmgen_graph* graph, int32_t pass,
                                     void* stream, size_t* workspace_bytes);
nmgen_status nmgen_attention_warm_up(const nmgen_attention* attention, int32_t pass);
nmgen_status nmgen_attention_forget_plans(const nmgen_attention* attention);
nmgen_status nmgen_attention_run(const nmgen_attention* attention, const nmgen_graph* graph,
                                 const nmgen_attention_call* call);
nmgen_status nmgen_attention_backward(const nmgen_attention* attention, const nmgen_graph* graph,
                                      const nmgen_attention_call* call, const nmgen_attention_gradients* gradients);
nmgen_status nmgen_attention_plan(const nmgen_attention* attention, const nmgen_graph* graph, int32_t pass,
                                  nmgen_plan* plan);
void nmgen_attention_destroy(nmgen_attention* attention);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
