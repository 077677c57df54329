// Attention and its gradients in float64, which kernels are checked against.
#pragma once

#include "formats/graph/host_graph.hpp"
#include "nmgen/attention.hpp"
#include "reference/verdict.hpp"

namespace nmgen {

/// As in nmgen/attention.hpp, with no gaps between nodes. Each value is exact in `dtype`. An empty operand is absent.
struct AttentionInputs {
  int heads = 1;
  int head_dim = 1;
  DType dtype = DType::fp32;
  float scale = 1;
  std::vector<float> q;
  std::vector<float> k;
  std::vector<float> v;
  std::vector<float> bias;
  std::vector<float> edge_key;
  std::vector<float> edge_value;
  std::vector<float> dropout_factors;  ///< [edges, heads], in fp32: zero, or 1 / (1 - p).
  bool fp32_bias = false;
  Score score = Score::dot;
  std::vector<float> att;
  float negative_slope = 0.2F;
  bool self_loops = false;
  bool weights = false;  ///< Whether they are a result.
  bool weights_after_dropout = false;
  int edge_dim = 0;  ///< The projection must be exact in bf16 operands and fp32 sums, or kernels may find other signs.

  DType bias_dtype() const { return fp32_bias ? DType::fp32 : dtype; }
};

struct ExpectedAttention {
  ExpectedTensor out;
  std::vector<float> statistics;  ///< For each row and head: the top score, and 1 / Σ exp(score - top), or 0 if empty.
  ExpectedTensor weights;
};

ExpectedAttention attention_reference(const HostGraph& graph, const AttentionInputs& inputs);

/// Those of absent operands are empty.
struct ExpectedGradients {
  ExpectedTensor q;
  ExpectedTensor k;
  ExpectedTensor v;
  ExpectedTensor bias;
  ExpectedTensor edge_key;
  ExpectedTensor edge_value;
  ExpectedTensor att;
};

/// What reaches the scores by another way than `out`. Any may be empty.
struct SoftmaxGradients {
  std::vector<float> weights;  ///< As the forward pass stored them.
  std::vector<float> of_weights;
  std::vector<float> of_log_sum_exp;
};

/// `out` is the forward result as it was stored: the backward pass takes Σ out_gradient · out from it.
ExpectedGradients attention_gradients_reference(const HostGraph& graph, const AttentionInputs& inputs,
                                                std::span<const float> out, std::span<const float> out_gradient,
                                                const SoftmaxGradients& others = {});

}  // namespace nmgen
