// Attention on the CUDA cores, forward and backward. A team of lanes owns one head of one piece of a row
// (csr/team.cuh), and keeps `batch` edges in flight.
#pragma once

#include "attention/csr/scores.cuh"

namespace kernels {

template <class Config>
void csr_forward(const AttentionArguments& arguments) {
  const AttentionOperands& operands = arguments.operands;
  const Team<Config> team(arguments.index);
  RowWalk<Config> walk(arguments, team.piece);
  ptx::wait_for_previous_kernel();

  const RowScorer<Config> scorer(operands, team, team.piece.row);
  const DropoutFactors<Config> dropout(operands.dropout, team);
  Softmax softmax;
  typename Team<Config>::Floats sum;
  walk.for_each_batch([&](const Edge* edges) {
    Incoming<Config> incoming[Config::batch];
    Incoming<Config>::load_batch(arguments, team, edges, incoming);

    float scores[Config::batch];
    float top = no_score();
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      const float score = scorer.score(incoming[i]).value;
      scores[i] = edges[i].exists() ? score : no_score();
      if (Config::weights && edges[i].exists() && team.lane == 0) operands.weights[team.place(edges[i].id)] = score;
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

/// `of_key()` and `of_value()` form the gradients, and are called only if those are wanted.
template <class Config, class OfKey, class OfValue>
void store_edge_gradients(const AttentionOperands& operands, const Team<Config>& team, int edge, float of_bias,
                          OfKey of_key, OfValue of_value) {
  using Bias = typename Config::Bias;
  if (Config::bias && operands.bias_gradient != nullptr && team.lane == 0) {
    static_cast<Bias*>(operands.bias_gradient)[team.place(edge)] = round_to<Bias>(of_bias);
  }
  const bool is_shared = Config::edge_value && operands.edge_key_gradient == operands.edge_value_gradient;
  if (Config::edge_key && operands.edge_key_gradient != nullptr) {
    auto gradient = of_key();
    if (is_shared) gradient.add(1, of_value());
    team.store_for_edge(operands.edge_key_gradient, edge, gradient);
  }
  if (Config::edge_value && operands.edge_value_gradient != nullptr && !is_shared) {
    team.store_for_edge(operands.edge_value_gradient, edge, of_value());
  }
}

/// What the softmax takes from the gradient of each of a row's probabilities: their mean, less the log-sum-exp's.
template <class Config>
float softmax_offset(const AttentionArguments& arguments, const Team<Config>& team, int row,
                     const typename Team<Config>::Floats& gradient) {
  const AttentionOperands& operands = arguments.operands;
  float offset = team.dot(gradient, team.load(operands.out, row));
  if (Config::weights && row >= 0) offset += arguments.weight_sums[team.place(row)];
  if (operands.log_sum_exp_gradient != nullptr && row >= 0) offset -= operands.log_sum_exp_gradient[team.place(row)];
  return offset;
}

/// The first half of the backward pass, over rows, with teams as in the forward pass. It finds each probability again,
/// writes the gradients of q and of the edges' operands, and leaves two factors for each edge to csr_column_gradients.
template <class Config>
void csr_row_gradients(const AttentionArguments& arguments) {
  const AttentionOperands& operands = arguments.operands;
  const Team<Config> team(arguments.index);
  RowWalk<Config> walk(arguments, team.piece);
  ptx::wait_for_previous_kernel();

  // A row with no edge reads nothing, since a NaN in its own operands is no part of any result.
  const int row = walk.is_empty() ? -1 : team.piece.row;
  const SoftmaxTotals statistics = row >= 0 ? operands.statistics[team.place(row)] : SoftmaxTotals{};
  RowScorer<Config> scorer(operands, team, row);
  const auto gradient = team.scaled(1, team.load(operands.out_gradient, row));
  const float offset = softmax_offset(arguments, team, row, gradient);
  const DropoutFactors<Config> dropout(operands.dropout, team);
  walk.for_each_batch([&](const Edge* edges) {
    Incoming<Config> incoming[Config::batch];
    Incoming<Config>::load_batch(arguments, team, edges, incoming);

    float weights[Config::batch];
    float of_sums[Config::batch];
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      const EdgeScore score = scorer.score(incoming[i]);
      const float probability = probability_of(edges[i].exists() ? score.value : no_score(), statistics);
      const float kept = dropout[edges[i]];
      weights[i] = probability * kept;
      float of_score = probability * (kept * team.dot(gradient, incoming[i].value) - offset);
      if constexpr (Config::weights) of_score += weighted_gradient(operands, team, edges[i]);
      of_sums[i] = of_score * score.slope;
      scorer.add_gradient(of_sums[i], incoming[i]);
    }
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      if (edges[i].exists() && team.lane == 0) {
        arguments.edge_factors[team.place(edges[i].place)] = {of_sums[i] * operands.scale, weights[i]};
      }
      if (edges[i].id < 0) continue;
      store_edge_gradients(
          operands, team, edges[i].id, of_sums[i], [&] { return scorer.key_gradient(of_sums[i], incoming[i]); },
          [&] { return team.scaled(weights[i], gradient); });
    }
  });

  if (team.piece.row >= 0) team.store(team.destination(arguments), 0, scorer.query_gradient(operands, team), 1);
  if constexpr (Config::scoring != Scoring::dot) store_block_att<Config>(arguments.partial_att, team, scorer);
}

/// The second half of the backward pass, over the transpose. A team owns one head of one piece of a column, and sums
/// the gradients of its k and v. No two teams add to one value, so the result is the same every time.
template <class Config>
void csr_column_gradients(const AttentionArguments& arguments) {
  const Team<Config> team(arguments.index);
  EdgeWalk<Config, true> walk(arguments, team.piece);
  ptx::wait_for_previous_kernel();

  ColumnScorer<Config> scorer(arguments.operands, team);
  typename Team<Config>::Floats of_value;
  walk.for_each_batch([&](const Edge* edges) {
    typename ColumnScorer<Config>::Outgoing outgoing[Config::batch];
    typename Team<Config>::Slice gradients[Config::batch];
    EdgeFactors factors[Config::batch] = {};
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      if (edges[i].exists()) factors[i] = arguments.edge_factors[team.place(edges[i].id)];
      outgoing[i] = scorer.load(arguments, team, edges[i]);
      gradients[i] = team.load(arguments.operands.out_gradient, edges[i].column);
    }
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) {
      scorer.add_gradient(factors[i].of_sum, outgoing[i]);
      of_value.add(factors[i].weight, gradients[i]);
    }
  });

  if (team.piece.row < 0) return;
  const auto destination = team.destination(arguments);
  auto of_key = scorer.key_gradient(arguments.operands, team);
  if constexpr (Config::scoring == Scoring::dot) {
    team.store(destination, 1, of_value, 1);
  } else {
    of_key.add(1, of_value);  // The keys are the values.
  }
  team.store(destination, 0, of_key, 1);
}

}  // namespace kernels
