// Every attention problem, forward and backward, on the CUDA cores.
#include <algorithm>
#include <bit>
#include <cmath>

#include "formats/numbers/number_format.hpp"
#include "generator/attention/family.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using Over = IndexRequest::Over;

constexpr int threads = 128;

int vectors_in_head(const AttentionOptions& options) { return options.head_dim / feature_vector(options); }

int most_lanes(const AttentionOptions& options) {
  return std::min<int>(std::bit_ceil<unsigned>(vectors_in_head(options)), kernels::warp_size);
}

/// `frugal` lets the compiler trade loads in flight for resident warps. `half_waves` and `uncut` say how finely rows
/// are cut.
std::vector<Axis> axes(const AttentionProblem& problem, const Target& /*target*/) {
  const int widest = most_lanes(problem.options);
  return {{"lanes", widest > 1 ? std::vector{widest, widest / 2} : std::vector{1}},
          {"batch", {2, 4, 8}},
          {"frugal", {0, 1}},
          {"half_waves", {1, 2, 4}},
          {"uncut", problem.graph.edges <= 1 << 18 ? std::vector{16, 8, 4} : std::vector{16}, 16}};
}

std::optional<AttentionDesign> design(const AttentionProblem& problem, const Target& target, const Tiling& tiling) {
  const AttentionOptions& options = problem.options;
  const int lanes = tiling["lanes"];
  const int batch = tiling["batch"];
  if (tiling["uncut"] < batch) return std::nullopt;  // Pieces are whole batches.
  const int vector = feature_vector(options);
  const int chunks = static_cast<int>(ceil_div(vectors_in_head(options), lanes));
  const int passes = problem.pass == Pass::forward ? 1 : 2;
  const int gathered = (options.score == Score::dot ? 2 : 1) * (options.edge_key || options.edge_value ? 2 : 1);
  const int held = passes + 1 + (options.score == Score::gatv2 ? passes : 0);  // Vectors of floats.
  const int slice_words = chunks * static_cast<int>(ceil_div(vector * size_of(options.dtype), 4));
  const int registers = 20 + batch * (gathered * slice_words + 4) + held * chunks * vector;
  if (registers > 160 && (batch > 2 || lanes < most_lanes(options))) return std::nullopt;

  const int64_t pieces = ceil_div(tiling["half_waves"] * target.multiprocessors * 512, options.heads * lanes);
  const auto sweep = [&](std::string_view function, Over over) {
    return Sweep{.function = function,
                 .index = {over, static_cast<int>(pieces), tiling["uncut"], batch},
                 .constants = {{"lanes", lanes}, {"vector", vector}, {"batch", batch}, {"frugal", tiling["frugal"]}},
                 .threads = threads,
                 .piece_threads = lanes,
                 .resident = 1 - tiling["frugal"]};
  };

  // The terms that differ between kernels are in proportion to the edges, so untuned graphs all get the same one.
  const double edge_heads = passes * problem.graph.typical_edges() * options.heads / target.multiprocessors;
  const double warp_edges = edge_heads * lanes / kernels::warp_size;
  const double resident_warps = std::min(64, 2048 / registers);
  const Cost cost{.l2_bytes = 1.3 * edge_heads * gathered * std::max(options.head_dim * size_of(options.dtype), 8),
                  .cycles = warp_edges * (20 + 4 * chunks * vector + 2 * std::log2(lanes)) / 4,
                  .round_trips = warp_edges / std::min(batch, 4) / resident_warps,
                  .idle_cycles = 4000.0 + 100 * std::abs(tiling["half_waves"] - 2 * lanes / most_lanes(options)) +
                                 100 * std::abs(tiling["uncut"] - (problem.graph.edges <= 1 << 15 ? 8 : 16)) +
                                 100 * tiling["frugal"]};
  if (problem.pass == Pass::forward) return AttentionDesign{{sweep("csr_forward", Over::rows)}, cost};
  return AttentionDesign{{sweep("csr_row_gradients", Over::rows), sweep("csr_column_gradients", Over::columns)}, cost};
}

}  // namespace

AttentionFamily csr_family() { return {"csr", axes, design}; }

}  // namespace nmgen
