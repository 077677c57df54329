// GATv2's edge_key as a projection of each edge's `edge_dim` features, so that nothing of edges × d is stored:
//
//   edge_key[e] = Σ features[e][c] · att[1 + c]
//
// Every kernel forms it again. They all add in the order of c, and so find the same signs in the leaky ReLU.
#pragma once

#include "attention/csr/team.cuh"

namespace kernels {

/// Takes a gradient back through a leaky ReLU.
struct LeakyGradient {
  float above_zero;
  float otherwise;

  LeakyGradient(float gradient, float negative_slope) : above_zero(gradient), otherwise(gradient * negative_slope) {}

  float at(float input) const { return input > 0 ? above_zero : otherwise; }
};

/// An edge's features, a run at a time.
template <class Config>
struct EdgeFeatures {
  static constexpr int run = Config::edge_dim % 4 == 0 ? 4 : 2 - Config::edge_dim % 2;
  using Run = Packed<typename Config::Value, run>;

  /// Zeros if `edge` is negative.
  static Run load(const AttentionOperands& operands, int edge, int first) {
    return edge < 0 ? Run{} : reinterpret_cast<const Run*>(operands.edge_key.of(edge))[first / run];
  }

  static void load_all(const AttentionOperands& operands, int edge, float* to) {
#pragma unroll
    for (int first = 0; first < Config::edge_dim; first += run) {
      const Run features = load(operands, edge, first);
#pragma unroll
      for (int i = 0; i < run; ++i) to[first + i] = features[i];
    }
  }
};

/// Zeros until `project_batch`.
template <class Config>
struct ProjectedKey : Team<Config>::Floats {
  int edge;
};

/// A lane's part of an edge_key.
template <class Config>
using EdgeKey = typename Conditional<Config::edge_dim == 0, typename Team<Config>::Slice, ProjectedKey<Config>>::Type;

template <class Config>
EdgeKey<Config> load_edge_key(const AttentionOperands& operands, const Team<Config>& team, int edge) {
  if constexpr (Config::edge_dim == 0) {
    return team.load(operands.edge_key, edge);
  } else {
    return {{}, edge};
  }
}

/// `key(i)` is the ProjectedKey of a batch's edge. They share each load of the projection.
template <class Config, class Key>
void project_batch(const AttentionOperands& operands, const Team<Config>& team, Key key) {
  using Features = EdgeFeatures<Config>;
#pragma unroll 1
  for (int first = 0; first < Config::edge_dim; first += Features::run) {
    typename Features::Run features[Config::batch];
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) features[i] = Features::load(operands, key(i).edge, first);
#pragma unroll
    for (int c = 0; c < Features::run; ++c) {
      const auto weights = team.load_att(operands.att, 1 + first + c);
#pragma unroll
      for (int i = 0; i < Config::batch; ++i) key(i).add(features[i][c], weights);
    }
  }
}

/// The derivative of an edge's leaky ReLU in one feature of its head, times `of_sum`.
template <class Config>
float input_gradient(const AttentionOperands& operands, float of_sum, float query, float key, const float* features,
                     const float* weights) {
  float edge_key = 0;
#pragma unroll
  for (int c = 0; c < Config::edge_dim; ++c) edge_key += features[c] * weights[c];
  return LeakyGradient(of_sum, operands.negative_slope).at(query + (key + edge_key));
}

/// The gradient of the edges' features. A thread owns an edge, and goes through all its heads.
template <class Config>
void projection_edge_gradients(const AttentionArguments& arguments) {
  using T = typename Config::Value;
  using Run = Packed<T, Config::vector>;
  using FloatRun = Packed<fp32, Config::vector>;
  constexpr int width = Config::heads * Config::d;
  const AttentionOperands& operands = arguments.operands;
  const i64 place = i64{ptx::block_index()} * Config::threads + ptx::thread_index();
  ptx::wait_for_previous_kernel();
  if (place >= operands.loops.end()) return;

  const EdgeEnds edge = arguments.edge_ends[place];
  float features[Config::edge_dim];
  EdgeFeatures<Config>::load_all(operands, edge.id, features);
  float sums[Config::edge_dim] = {};
#pragma unroll 1
  for (int first = 0; first < (edge.column < 0 ? 0 : width); first += Config::vector) {
    const float of_sum = arguments.edge_factors[place * Config::heads + first / Config::d].of_sum;
    const Run query = reinterpret_cast<const Run*>(operands.q.of(edge.row))[first / Config::vector];
    const Run key = reinterpret_cast<const Run*>(operands.k.of(edge.column))[first / Config::vector];
    FloatRun att[1 + Config::edge_dim];
#pragma unroll
    for (int part = 0; part <= Config::edge_dim; ++part)
      att[part] = *reinterpret_cast<const FloatRun*>(operands.att + part * width + first);
#pragma unroll
    for (int i = 0; i < Config::vector; ++i) {
      float weights[Config::edge_dim];
#pragma unroll
      for (int c = 0; c < Config::edge_dim; ++c) weights[c] = att[1 + c][i];
      const float gradient = att[0][i] * input_gradient<Config>(operands, of_sum, query[i], key[i], features, weights);
#pragma unroll
      for (int c = 0; c < Config::edge_dim; ++c) sums[c] += gradient * weights[c];
    }
  }
  T* to = static_cast<T*>(operands.edge_key_gradient) + i64{edge.id} * Config::edge_dim;
#pragma unroll
  for (int c = 0; c < Config::edge_dim; ++c) to[c] = round_to<T>(sums[c]);
}

/// The projection's gradient, in `att_blocks` parts for att.cuh to add. A thread owns one feature of one head. The
/// parts take turns at stages of edges, of which each thread loads one.
template <class Config>
void projection_att_gradient(const AttentionArguments& arguments) {
  using T = typename Config::Value;
  struct StagedEdge {
    EdgeEnds ends;
    float features[Config::edge_dim];
  };
  constexpr int width = Config::heads * Config::d;
  constexpr int batch = 8;
  static_assert(sizeof(StagedEdge) * Config::threads <= Config::shared_bytes);
  auto& staged = ptx::shared_memory<StagedEdge[Config::threads]>();
  const AttentionOperands& operands = arguments.operands;
  const i64 part = ptx::block_index() / ceil_div(width, Config::threads);
  const int own = ptx::block_index() % ceil_div(width, Config::threads) * Config::threads + ptx::thread_index();
  const int feature = smaller(own, width - 1), head = feature / Config::d;
  ptx::wait_for_previous_kernel();

  float weights[Config::edge_dim];
#pragma unroll
  for (int c = 0; c < Config::edge_dim; ++c) weights[c] = operands.att[(1 + c) * width + feature];
  float sums[Config::edge_dim] = {};
#pragma unroll 1
  for (i64 stage = part * Config::threads; stage < operands.loops.end();
       stage += arguments.att_blocks * Config::threads) {
    const i64 place = stage + ptx::thread_index();
    const EdgeEnds ends = place < operands.loops.end() ? arguments.edge_ends[place] : EdgeEnds{-1, -1, -1};
    ptx::sync_block();
    staged[ptx::thread_index()].ends = ends;
    EdgeFeatures<Config>::load_all(operands, ends.column < 0 ? -1 : ends.id, staged[ptx::thread_index()].features);
    ptx::sync_block();
#pragma unroll 1
    for (int first = 0; first < Config::threads; first += batch) {
      float of_sums[batch] = {};
      T queries[batch] = {}, keys[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const EdgeEnds edge = staged[first + i].ends;
        if (edge.column < 0) continue;
        of_sums[i] = arguments.edge_factors[(stage + first + i) * Config::heads + head].of_sum;
        queries[i] = reinterpret_cast<const T*>(operands.q.of(edge.row))[feature];
        keys[i] = reinterpret_cast<const T*>(operands.k.of(edge.column))[feature];
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const float* features = staged[first + i].features;
        const float gradient = input_gradient<Config>(operands, of_sums[i], ptx::to_float(queries[i]),
                                                      ptx::to_float(keys[i]), features, weights);
#pragma unroll
        for (int c = 0; c < Config::edge_dim; ++c) sums[c] += gradient * features[c];
      }
    }
  }
  if (own >= width) return;
  float* to = arguments.partial_att + (part * Config::heads + head) * Config::edge_dim * Config::d + own % Config::d;
#pragma unroll
  for (int c = 0; c < Config::edge_dim; ++c) to[c * Config::d] = operands.att[own] * sums[c];
}

}  // namespace kernels
