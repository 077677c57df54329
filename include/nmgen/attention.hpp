// Attention over the edges of a graph. For each row i and head, with e its edges and j their columns:
//
//   out[i] = Σ dropout(softmax(score[e])) · (v[j] + edge_value[e])
//
// A row with no edge gives zeros.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "nmgen/graph.hpp"
#include "nmgen/plan_info.hpp"
#include "nmgen/types.hpp"

namespace nmgen {

/// How an edge is scored, with key = k[j] + edge_key[e]. GAT and GATv2 take k for v, and have no scale.
enum class Score {
  dot,    ///< scale · q[i] · key + bias[e]
  gat,    ///< leaky_relu(att[0] · q[i] + att[1] · key + bias[e])
  gatv2,  ///< att[0] · leaky_relu(q[i] + key) + bias[e]
};

/// The length of `att`, in its first dimension, but for a projection of `edge_dim` more.
constexpr int att_parts(Score score) { return score == Score::gat ? 2 : score == Score::gatv2 ? 1 : 0; }

/// What kernels are specialised on.
struct AttentionOptions {
  int heads = 1;
  int head_dim = 0;  ///< d, from 1 to 256.
  DType dtype = DType::fp32;

  // Each call must have exactly these.
  bool bias = false;
  bool edge_key = false;
  bool edge_value = false;
  bool dropout = false;

  /// The tuning database. If empty it is $NMGEN_DB, or else a file in the user's cache folder.
  std::filesystem::path database = {};

  bool fp32_bias = false;  ///< The bias and its gradient are fp32, whatever the dtype.
  Score score = Score::dot;

  /// Gives each node that is both a row and a column one edge from itself, and ignores those that the graph has. The
  /// arrays for edges then end with these loops, in the order of the nodes.
  bool self_loops = false;

  bool weights = false;  ///< `run` writes the attention weights, and `backward` takes their gradient.

  /// For GATv2 with `edge_key`. Unless it is zero, that operand and its gradient are [edges, edge_dim], aligned to 16
  /// bytes, and the kernels project it: a key gains Σ edge_key[e][c] · att[1 + c], with att as accurate as the dtype.
  int edge_dim = 0;
};

/// The operands of one call, all on the device and of the options' dtype. Each head's d values must start at a multiple
/// of gcd(16, their size) bytes. A stride is the number of elements from one node to the next; zero means heads · d.
struct AttentionCall {
  const void* q = nullptr;  ///< [rows, heads, d]
  const void* k = nullptr;  ///< [columns, heads, d]
  const void* v = nullptr;  ///< [columns, heads, d]. Null for GAT and GATv2.
  void* out = nullptr;      ///< [rows, heads, d]. It must overlap no input.
  /// [rows, heads, 2], which `run` writes: the top score, and 1 / Σ exp(score - top), or 0 for a row with no edge. So
  /// the log-sum-exp is the first less the logarithm of the second. Only `backward` and the weights need it.
  float* statistics = nullptr;
  const void* bias = nullptr;        ///< [edges, heads]
  const void* edge_key = nullptr;    ///< [edges, heads, d]
  const void* edge_value = nullptr;  ///< [edges, heads, d]
  std::optional<float> scale = {};   ///< 1 / √d if absent.
  float dropout = 0;                 ///< The chance that an edge is dropped from a head, from 0 to 1.
  const uint64_t* seed = nullptr;    ///< Decides what is dropped. It is on the device so that a replay can change it.
  int64_t q_stride = 0;
  int64_t k_stride = 0;
  int64_t v_stride = 0;
  void* workspace = nullptr;  ///< Aligned to 16 bytes. Calls that may run at the same time each need their own.
  size_t workspace_bytes = 0;
  void* stream = nullptr;  ///< A `CUstream` or `cudaStream_t`.

  const float* att = nullptr;  ///< [att_parts + edge_dim, heads, d], aligned to 16 bytes.
  float negative_slope = 0.2F;
  float* weights = nullptr;  ///< [edges, heads], which `run` writes: the softmax.
  bool weights_after_dropout = false;
};

/// Each has its operand's shape, with no gaps between nodes, and is overwritten.
struct AttentionGradients {
  const void* out = nullptr;  ///< The one that is given.
  void* q = nullptr;
  void* k = nullptr;
  void* v = nullptr;  ///< Null for GAT and GATv2.

  // Null if not wanted. Where the last two are the same, that gets their sum.
  void* bias = nullptr;
  void* edge_key = nullptr;
  void* edge_value = nullptr;

  float* att = nullptr;  ///< For GAT and GATv2.

  // These are given, like `out`.
  const float* weights = nullptr;
  const float* log_sum_exp = nullptr;  ///< [rows, heads], or null for zeros.
};

enum class Pass { forward, backward };

/// It owns nothing on a device, and serves any graph. It uses the calling thread's current CUDA context, is cheap to
/// copy, and is safe to use from several threads and streams at once. The same call gives the same bits.
class Attention {
 public:
  explicit Attention(const AttentionOptions& options);

  /// Compiles what the pass needs, and adds its indices to the graph, waiting for `stream` if any is new. Returns the
  /// bytes of workspace that a call needs. After it, calls neither allocate nor wait, so a CUDA graph can capture them.
  size_t prepare(const Graph& graph, Pass pass = Pass::forward, void* stream = nullptr) const;

  /// Compiles and loads what making a graph and running the pass can need, whatever the graph.
  void warm_up(Pass pass = Pass::forward) const;

  /// Makes later calls ask the database again, after `nmgen tune` has changed it.
  void forget_plans() const;

  void run(const Graph& graph, const AttentionCall& call) const;

  /// `call` is the one that was run, with what it wrote, but with a workspace for this pass.
  void backward(const Graph& graph, const AttentionCall& call, const AttentionGradients& gradients) const;

  /// Before `prepare`, this may compile, and wait for the default stream.
  PlanInfo plan(const Graph& graph, Pass pass = Pass::forward) const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace nmgen
