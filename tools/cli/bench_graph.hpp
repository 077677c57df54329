#pragma once

#include "tools/cli/bench.hpp"

namespace nmgen {

/// Times each pass of attention over a graph file.
void bench_graph(const BenchOptions& options);

}  // namespace nmgen
