// The kernels that check a graph and build its indices. They are the same for every graph.
#pragma once

#include <variant>

#include "generator/fixed_problem.hpp"
#include "graph/id_jobs.cuh"
#include "graph/sort_arguments.cuh"
#include "graph/window_jobs.cuh"

namespace nmgen {

// The jobs that are a function of one index, each with its header in templates/graph/.
// clang-format off
#define NMGEN_INDEXED_JOBS(f)                                                                                       \
  f(Clear, id_jobs) f(CopyIds, id_jobs) f(CountBelow, id_jobs) f(GatherIds, id_jobs) f(GatherPieces, id_jobs)       \
  f(InvertOrder, id_jobs) f(CountPieces, piece_jobs) f(WritePieces, piece_jobs) f(SignRows, window_jobs)            \
  f(MarkColumns, window_jobs) f(CountTiles, window_jobs) f(WriteColumns, window_jobs) f(WriteTileEdges, window_jobs)
// clang-format on

#define NMGEN_JOB_TYPE(name, header) kernels::name,
using GraphJob = std::variant<NMGEN_INDEXED_JOBS(NMGEN_JOB_TYPE) kernels::Scan, kernels::SortPass>;

struct GraphJobLaunch : Call {
  GraphJob job;
};

/// It has a step for each kind of job, and a GraphJobLaunch runs the one that it holds.
class GraphJobsProblem : public FixedProblem {
 public:
  std::string key() const override { return "graph jobs"; }
  Recipe recipe(const Candidate& candidate, const Target& target) const override;
};

}  // namespace nmgen
