#include "tools/cli/graph_problems.hpp"

#include <fmt/core.h>

#include "formats/graph/graph_file.hpp"
#include "formats/numbers/number_format.hpp"
#include "tools/cli/progress_bar.hpp"

namespace nmgen {

GraphProblems::GraphProblems(const std::filesystem::path& path, const GraphChoice& choice, DType dtype)
    : graph(read_graph(path, choice.undirected, ProgressBar().callback())) {
  const AttentionOptions options{choice.heads,         choice.head_dim,      dtype,         choice.bias,
                                 choice.edge_features, choice.edge_features, choice.dropout};
  for (const Pass pass : choice.passes) problems.emplace_back(options, pass, graph);
}

std::string_view name_of(Pass pass) { return pass == Pass::forward ? "forward" : "backward"; }

std::string attention_text(const AttentionProblem& problem) {
  return fmt::format("{} {}x{} {}", name_of(problem.pass), problem.options.heads, problem.options.head_dim,
                     name_of(problem.options.dtype));
}

}  // namespace nmgen
