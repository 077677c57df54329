// What `tune`, `compile` and `bench` work on when they are given a graph.
#pragma once

#include <string>
#include <vector>

#include "generator/attention/attention_problem.hpp"

namespace nmgen {

struct GraphChoice {
  bool undirected = false;
  int heads = 1;
  int head_dim = 128;
  bool bias = false;
  bool edge_features = false;
  bool dropout = false;
  std::vector<Pass> passes = {Pass::forward, Pass::backward};
};

struct GraphProblems {
  GraphProblems(const std::filesystem::path& path, const GraphChoice& choice, DType dtype);

  HostGraph graph;
  std::vector<AttentionProblem> problems;  ///< One for each pass.
};

std::string_view name_of(Pass pass);

/// As in `forward 8x16 fp16`.
std::string attention_text(const AttentionProblem& problem);

}  // namespace nmgen
