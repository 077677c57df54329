// Attention on the CUDA cores, forward and backward. A team of lanes owns one head of one piece of a row
// (csr/team.cuh), and keeps `batch` edges in flight.
#pragma once

#include "attention/csr/incoming.cuh"
#include "attention/csr/team.cuh"

namespace kernels {

template <class Config>
void csr_forward(const AttentionArguments& arguments) {
  const AttentionOperands& operands = arguments.operands;
  const Team<Config> team(arguments.index);
  RowWalk<Config> walk(arguments.index, team.piece);
  ptx::wait_for_previous_kernel();

  const auto query = team.scaled(operands.scale, team.load(operands.q, team.piece.row));
  const DropoutFactors<Config> dropout(operands.dropout, team);
  Softmax softmax;
  typename Team<Config>::Floats sum;
  walk.for_each_batch([&](const Edge* edges) {
    Incoming<Config> incoming[Config::batch];
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) incoming[i].load(operands, team, edges[i]);

    float scores[Config::batch];
    float top = no_score();
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      scores[i] = incoming[i].score(query, edges[i]);
      top = ptx::larger(top, scores[i]);
    }
    sum.scale(softmax.raise_to(top));
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) sum.add(softmax.add(scores[i]) * dropout[edges[i]], incoming[i].value);
  });

  if (team.piece.row < 0) return;
  const auto destination = team.destination(arguments);
  team.store(destination, 0, sum, destination.finish(softmax, team.lane == 0));
}

/// The first half of the backward pass, over rows, with teams as in the forward pass. It finds each probability again,
/// writes the gradients of q and of the edges' operands, and leaves two factors for each edge to csr_column_gradients.
template <class Config, class Floats = typename Team<Config>::Floats>
void store_edge_gradients(const AttentionOperands& operands, const Team<Config>& team, int edge, float score_gradient,
                          const Floats& query, float weight, const Floats& gradient) {
  using Bias = typename Config::Bias;
  if (Config::bias && operands.bias_gradient != nullptr && team.lane == 0) {
    static_cast<Bias*>(operands.bias_gradient)[team.place(edge)] = round_to<Bias>(score_gradient);
  }
  const bool is_shared = Config::edge_value && operands.edge_key_gradient == operands.edge_value_gradient;
  if (Config::edge_key && operands.edge_key_gradient != nullptr) {
    Floats of_key = team.scaled(score_gradient, query);
    if (is_shared) of_key.add(weight, gradient);
    team.store_for_edge(operands.edge_key_gradient, edge, of_key);
  }
  if (Config::edge_value && operands.edge_value_gradient != nullptr && !is_shared) {
    team.store_for_edge(operands.edge_value_gradient, edge, team.scaled(weight, gradient));
  }
}

template <class Config>
void csr_row_gradients(const AttentionArguments& arguments) {
  const AttentionOperands& operands = arguments.operands;
  const Team<Config> team(arguments.index);
  RowWalk<Config> walk(arguments.index, team.piece);
  ptx::wait_for_previous_kernel();

  // A row with no edge reads nothing, since a NaN in its own operands is no part of any result.
  const int row = team.piece.begin < team.piece.end ? team.piece.row : -1;
  const SoftmaxTotals statistics = row >= 0 ? operands.statistics[team.place(row)] : SoftmaxTotals{};
  const auto query = team.scaled(operands.scale, team.load(operands.q, row));
  const auto gradient = team.scaled(1, team.load(operands.out_gradient, row));
  const float mean = team.dot(gradient, team.load(operands.out, row));  // Of the probabilities' gradients.
  const DropoutFactors<Config> dropout(operands.dropout, team);
  typename Team<Config>::Floats sum;
  walk.for_each_batch([&](const Edge* edges) {
    Incoming<Config> incoming[Config::batch];
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) incoming[i].load(operands, team, edges[i]);

    float weights[Config::batch];
    float score_gradients[Config::batch];
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      const float probability = probability_of(incoming[i].score(query, edges[i]), statistics);
      const float kept = dropout[edges[i]];
      weights[i] = probability * kept;
      score_gradients[i] = probability * (kept * team.dot(gradient, incoming[i].value) - mean);
      sum.add(score_gradients[i], incoming[i].key);
    }
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      if (!edges[i].exists()) continue;
      if (team.lane == 0) {
        arguments.edge_factors[team.place(edges[i].place)] = {score_gradients[i] * operands.scale, weights[i]};
      }
      store_edge_gradients(operands, team, edges[i].id, score_gradients[i], query, weights[i], gradient);
    }
  });

  if (team.piece.row >= 0) team.store(team.destination(arguments), 0, sum, operands.scale);
}

/// The second half of the backward pass, over the transpose. A team owns one head of one piece of a column, and sums
/// the gradients of its k and v. No two teams add to one value, so the result is the same every time.
template <class Config>
void csr_column_gradients(const AttentionArguments& arguments) {
  const Team<Config> team(arguments.index);
  EdgeWalk<Config, true> walk(arguments.index, team.piece);
  ptx::wait_for_previous_kernel();

  typename Team<Config>::Floats of_key;
  typename Team<Config>::Floats of_value;
  walk.for_each_batch([&](const Edge* edges) {
    typename Team<Config>::Slice queries[Config::batch];
    typename Team<Config>::Slice gradients[Config::batch];
    EdgeFactors factors[Config::batch] = {};
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      if (edges[i].exists()) factors[i] = arguments.edge_factors[team.place(edges[i].id)];
      queries[i] = team.load(arguments.operands.q, edges[i].column);
      gradients[i] = team.load(arguments.operands.out_gradient, edges[i].column);
    }
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      of_key.add(factors[i].of_query, queries[i]);
      of_value.add(factors[i].of_gradient, gradients[i]);
    }
  });

  if (team.piece.row < 0) return;
  const auto destination = team.destination(arguments);
  team.store(destination, 0, of_key, 1);
  team.store(destination, 1, of_value, 1);
}

}  // namespace kernels
