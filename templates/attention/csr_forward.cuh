// Attention on the CUDA cores. A team of lanes owns one head of one piece of a row (csr/team.cuh), and keeps `batch`
// edges in flight.
#pragma once

#include "attention/csr/incoming.cuh"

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

}  // namespace kernels
