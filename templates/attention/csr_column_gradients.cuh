// The second half of the backward pass, over the transpose. A team owns one head of one piece of a column, and sums
// the gradients of its k and v. No two teams add to one value, so the result is the same every time.
#pragma once

#include "attention/csr/edge_walk.cuh"
#include "attention/csr/team.cuh"

namespace kernels {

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
