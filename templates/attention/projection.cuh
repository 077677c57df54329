// GATv2 whose edge_key is a projection of each edge's `edge_dim` features, and is never stored:
//
//   edge_key[e] = Σ features[e][c] · att[1 + c]
//
// Each pass begins by scoring the edges on the tensor cores, and notes which inputs of the leaky ReLU are positive.
// Given those bits the score is linear, so no gradient needs the projection again.
#pragma once

#include "attention/csr/team.cuh"
#include "attention/csr/walk.cuh"
#include "attention/projection/operands.cuh"
#include "attention/projection/warp_product.cuh"

namespace kernels {

/// A thread lists the edges of one piece, so that the kernels below can share out edges whatever their rows.
template <class Config>
void projection_edge_ends(const AttentionArguments& arguments) {
  const Team<Config> team(arguments.index);
  EdgeWalk<Config, true> walk(arguments, team.piece);
  ptx::wait_for_previous_kernel();

  walk.for_each_batch([&](const Edge* edges) {
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      if (edges[i].id >= 0) arguments.edge_ends[edges[i].place] = {team.piece.row, edges[i].column, edges[i].id};
    }
  });
}

/// A thread's place in the grid, and in its warp's product.
template <class Config>
struct ProductLane {
  i64 warp = (i64{ptx::block_index()} * Config::threads + ptx::thread_index()) / warp_size;
  int g = ptx::thread_index() % warp_size / 4;
  int t = ptx::thread_index() % 4;

  /// Where a warp owns 32 edges, as its product's rows.
  void load_edges(const AttentionArguments& arguments, PlacedEdge<Config> (&edges)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) edges[i] = PlacedEdge<Config>::at(arguments, warp * warp_size + 4 * g + i);
  }
};

/// The edges' keys at four octets, from `first_octet` on.
template <class Config>
auto projected_keys(const AttentionOperands& operands, const PlacedEdge<Config> (&edges)[4], int first_octet) {
  const ProductLane<Config> lane;
  const Octet<Config> octet = {first_octet + lane.g / 2};
  WarpProduct<typename Config::Value> keys;
#pragma unroll 1
  for (int done = 0; done < Config::edge_dim; done += warp_size) {
    const int first = done + 8 * lane.t;
    Run<typename Config::Value, 8, Config::edge_dim> features[4];
    Run<fp32, 4, Config::d> weights[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) features[i] = edges[i].template features<8>(operands, first);
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[i] = octet.template weights<4>(operands.att, first + i, lane.g % 2 * 4);
    keys.add([&](int row, int term) { return features[row][term]; },
             [&](int column, int term) { return weights[term][column]; });
  }
  return keys;
}

/// Writes `edge_scores`, short of the bias, and `positive_inputs`.
template <class Config>
void projection_scores(const AttentionArguments& arguments) {
  using T = typename Config::Value;
  const AttentionOperands& operands = arguments.operands;
  const ProductLane<Config> lane;
  ptx::wait_for_previous_kernel();

  PlacedEdge<Config> edges[4];
  lane.load_edges(arguments, edges);
  float scores[4] = {};
#pragma unroll 1
  for (int first_octet = 0; first_octet < Octet<Config>::count; first_octet += 4) {
    const auto keys = projected_keys(operands, edges, first_octet);
    const Octet<Config> own = {first_octet + lane.t};
    const auto att = own.template load<fp32>(operands.att);
    Run<T, 8, Config::d> queries[4], sources[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      if (!edges[row].exists()) continue;
      queries[row] = own.template load<T>(operands.q.of(edges[row].row));
      sources[row] = own.template load<T>(operands.k.of(edges[row].column));
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      float sum = 0;
      u32 positive = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float input = queries[row][i] + (sources[row][i] + keys(row, i));
        if (input > 0) positive |= 1 << i;
        if (Config::d % 8 == 0 || own.first() + i < Config::d)
          sum += att[i] * (input > 0 ? input : operands.negative_slope * input);
      }

      // A head may end at any lane's octet, so all four add them in turn.
      float score = 0;
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        scores[row] += ptx::as_float(ptx::shuffle(ptx::as_bits(sum), 4 * lane.g + t));
        if (t == lane.t) score = scores[row];
        if (Octet<Config>{first_octet + t}.ends_head()) scores[row] = 0;
      }
      if (!edges[row].exists() || !own.exists()) continue;
      arguments.positive_inputs[edges[row].place * own.count + own.index] = static_cast<u8>(positive);
      if (own.ends_head()) arguments.edge_scores[edges[row].place * Config::heads + own.head()] = score;
    }
  }
}

/// The gradient of the edges' features, 32 of them at a time.
template <class Config>
void projection_edge_gradients(const AttentionArguments& arguments) {
  using T = typename Config::Value;
  const AttentionOperands& operands = arguments.operands;
  const ProductLane<Config> lane;
  ptx::wait_for_previous_kernel();

  PlacedEdge<Config> edges[4];
  lane.load_edges(arguments, edges);
#pragma unroll 1
  for (int first = 0; first < Config::edge_dim; first += warp_size) {
    WarpProduct<T> sums;
#pragma unroll 1
    for (int first_octet = 0; first_octet < Octet<Config>::count; first_octet += 4) {
      const Octet<Config> octet = {first_octet + lane.t};
      const auto att = octet.template load<fp32>(operands.att);
      InputGradients of_inputs[4];
      Run<fp32, 8, Config::d> weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        of_inputs[i] = edges[i].input_gradients(arguments, octet);
        weights[i] = octet.weights(operands.att, first + 4 * lane.g + i);
      }
      sums.add([&](int row, int term) { return of_inputs[row][term] * att[term]; },
               [&](int column, int term) { return weights[column][term]; });
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      if (edges[row].id < 0) continue;
      T* to = static_cast<T*>(operands.edge_key_gradient) + i64{edges[row].id} * Config::edge_dim;
      sums.template store<Config::edge_dim>(row, to, first + 8 * lane.t);
    }
  }
}

/// The projection's gradient, short of the factor att[0], in `att_blocks` parts for att.cuh to add. A warp owns 32 of
/// an edge's features by four octets, in one part. The parts take turns at the edges.
template <class Config>
void projection_att_gradient(const AttentionArguments& arguments) {
  using T = typename Config::Value;
  constexpr int tiles_across = ceil_div(Octet<Config>::count, 4);
  constexpr int tiles = ceil_div(Config::edge_dim, warp_size) * tiles_across;
  const AttentionOperands& operands = arguments.operands;
  const ProductLane<Config> lane;
  const i64 part = lane.warp / tiles;
  const int tile = lane.warp % tiles;
  const int first_feature = tile / tiles_across * warp_size + 4 * lane.g, first_octet = tile % tiles_across * 4;
  ptx::wait_for_previous_kernel();
  if (part >= arguments.att_blocks) return;

  WarpProduct<T> sums;
#pragma unroll 1
  for (i64 first = part * warp_size; first < operands.loops.end(); first += arguments.att_blocks * warp_size) {
    Run<T, 4, Config::edge_dim> features[8];
    InputGradients of_inputs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto edge = PlacedEdge<Config>::at(arguments, first + 4 * i + lane.t);
      features[i] = edge.template features<4>(operands, first_feature);
      of_inputs[i] = edge.input_gradients(arguments, {first_octet + lane.g / 2});
    }
    sums.add([&](int row, int term) { return features[term][row]; },
             [&](int column, int term) { return of_inputs[term][lane.g % 2 * 4 + column]; });
  }

  const Octet<Config> own = {first_octet + lane.t};
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    if (!own.exists() || first_feature + row >= Config::edge_dim) continue;
    const i64 place = (part * Config::heads + own.head()) * Config::edge_dim + first_feature + row;
    sums.template store<Config::d>(row, arguments.partial_att + place * Config::d, own.first());
  }
}

/// Supplies that factor, and adds the keys' share of att[0]'s gradient, which the sweep over rows could not see. A
/// thread owns one feature of one head.
template <class Config>
void projection_finish_att(const AttentionArguments& arguments) {
  constexpr int width = Config::heads * Config::d;
  constexpr int batch = 16;
  const int own = ptx::block_index() * Config::threads + ptx::thread_index();
  ptx::wait_for_previous_kernel();
  if (own >= width) return;

  const float* att = arguments.operands.att + own;
  float* gradient = arguments.operands.att_gradient + own;
  float sum = 0;
#pragma unroll 1
  for (int first = 1; first <= Config::edge_dim; first += batch) {
    float weights[batch], of_weights[batch];  // All loads come first, since a store might alias the next.
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      weights[i] = first + i <= Config::edge_dim ? att[(first + i) * width] : 0;
      of_weights[i] = first + i <= Config::edge_dim ? gradient[(first + i) * width] : 0;
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      sum += weights[i] * of_weights[i];
      if (first + i <= Config::edge_dim) gradient[(first + i) * width] = *att * of_weights[i];
    }
  }
  *gradient += sum;
}

}  // namespace kernels
