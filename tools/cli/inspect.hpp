#pragma once

#include "models/layers/selection.hpp"

namespace nmgen {

struct InspectOptions {
  ModelChoice model;
  bool undirected = false;  ///< For when the path is a graph's.
  bool json = false;
};

void run_inspect(const InspectOptions& options);

}  // namespace nmgen
