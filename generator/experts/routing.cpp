#include "generator/experts/routing.hpp"

#include <fmt/core.h>

namespace nmgen {

std::string SortProblem::key() const { return fmt::format("sort_pairs experts={}", experts_); }

Recipe SortProblem::recipe(const Candidate& /*candidate*/, const Target& target) const {
  constexpr int threads = 512;
  constexpr int block_pairs = 8 * threads;
  const int shared_bytes = 3 * (experts_ + 1) * static_cast<int>(sizeof(int));
  const Instantiation code{.name = fmt::format("nmgen_sort_pairs_{}", experts_),
                           .function = "sort_pairs",
                           .arguments = "SortArguments",
                           .includes = {"experts/sort.cuh"},
                           .threads = threads,
                           .constants = {{"experts", experts_}, {"shared_bytes", shared_bytes}}};
  const auto issue = [most_blocks = target.multiprocessors](const Call& call, const Launcher& launcher) {
    const kernels::SortArguments& arguments = static_cast<const SortLaunch&>(call).arguments;
    launcher.launch(std::min<int64_t>(ceil_div(arguments.routes.pairs, block_pairs), most_blocks), arguments);
  };
  return {.steps = {{code.kernel(shared_bytes, 1, target.has_pdl()), issue}}};
}

std::string CombineProblem::key() const {
  return fmt::format("combine n={} dtype={} experts={} active={} sorted={:d}", spec_.down.n, name_of(spec_.down.dtype),
                     spec_.counts.experts, spec_.counts.active, is_sorted_);
}

Recipe CombineProblem::recipe(const Candidate& /*candidate*/, const Target& target) const {
  const int threads = is_sorted_ ? 128 : kernels::warp_size;  // A few tokens are spread over more multiprocessors.
  const int active = spec_.counts.active;
  const Instantiation code{.name = fmt::format("nmgen_combine_{}", spec_.down.n),
                           .function = "combine",
                           .arguments = "CombineArguments",
                           .includes = {"experts/combine.cuh"},
                           .threads = threads,
                           .constants = {{"n", spec_.down.n},
                                         {"experts", spec_.counts.experts},
                                         {"active", active},
                                         {"is_sorted", is_sorted_}},
                           .members = {fmt::format("using Value = {};", name_of(spec_.down.dtype))}};
  const int64_t runs = ceil_div(spec_.down.n, int64_t{row_piece_columns} * threads);
  const auto issue = [runs, active](const Call& call, const Launcher& launcher) {
    const kernels::CombineArguments& arguments = static_cast<const CombineLaunch&>(call).arguments;
    launcher.launch(arguments.routes.pairs / active * runs, arguments);
  };
  return {.steps = {{code.kernel(0, 1, target.has_pdl()), issue}}};
}

}  // namespace nmgen
