#include "generator/attention/problem.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <span>

#include "formats/graph/host_graph.hpp"
#include "formats/weight/linear_spec.hpp"
#include "generator/attention/family.hpp"
#include "generator/problem.hpp"
#include "graph/window_jobs.cuh"
#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using kernels::Tile;
using kernels::window_rows;

/// The first of `least`, `least` · `ratio`, ... `most` that reaches `value`.
int bucket(int64_t value, int least, int ratio, int most) {
  while (least < value && least < most) least *= ratio;
  return least;
}

struct HostCsr {
  explicit HostCsr(const HostGraph& graph) {
    const EdgeGroups groups(graph.targets, graph.rows);
    columns.reserve(graph.edges());
    for (int64_t row = 0; row < graph.rows; ++row) {
      for (const int32_t edge : groups.of(row)) columns.push_back(graph.sources[edge]);
      offsets.push_back(static_cast<int>(columns.size()));
    }
  }

  int64_t distinct_columns(std::span<const int> rows) const {
    std::vector<int> used;
    for (const int row : rows)
      used.insert(used.end(), columns.begin() + offsets[row], columns.begin() + offsets[row + 1]);
    std::ranges::sort(used);
    return std::unique(used.begin(), used.end()) - used.begin();
  }

  int64_t tiles(std::span<const int> order) const {
    int64_t count = 0;
    for (size_t first = 0; first < order.size(); first += window_rows) {
      count += ceil_div(distinct_columns(order.subspan(first, std::min<size_t>(window_rows, order.size() - first))),
                        Tile::width);
    }
    return count;
  }

  std::vector<int> offsets = {0};
  std::vector<int> columns;
};

GraphKind kind_of(const HostGraph& graph, bool with_windows) {
  const bool has_tiles = with_windows && may_gain_from_windows(graph.rows, graph.edges());
  return GraphKind::of(graph.rows, graph.edges(), has_tiles ? count_tiles(graph) : 0);
}

}  // namespace

GraphKind GraphKind::of(int64_t rows, int64_t edges, int64_t tiles) {
  constexpr uint64_t most_reuse = 32;
  return {.edges = bucket(edges, 1 << 15, 8, 1 << 24),
          .degree = bucket(ceil_div(edges, std::max<int64_t>(rows, 1)), 4, 4, 256),
          .reuse = tiles == 0 ? 0
                              : static_cast<int>(
                                    std::min(std::bit_floor<uint64_t>(edges / (tiles * Tile::width)), most_reuse))};
}

std::vector<GraphKind> GraphKind::all() {
  constexpr int64_t beyond_the_limits = int64_t{1} << 26;
  std::set<GraphKind> kinds;
  for (int64_t edges = 1; edges <= beyond_the_limits; edges *= 2) {
    for (int64_t rows = 1; rows <= edges; rows *= 2) {
      for (int64_t tiles = edges / Tile::width; tiles > 0; tiles /= 2) kinds.insert(of(rows, edges, tiles));
      kinds.insert(of(rows, edges, 0));
    }
  }
  return {kinds.begin(), kinds.end()};
}

bool may_gain_from_windows(int64_t rows, int64_t edges) { return edges > 1 << 15 && edges >= 8 * rows; }

bool tiles_pay(int64_t edges, int64_t tiles) { return tiles > 0 && 2 * edges >= 3 * tiles * Tile::width; }

int64_t count_tiles(const HostGraph& graph) {
  const HostCsr csr(graph);
  std::vector<int> order(graph.rows);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int> signatures(graph.rows);
  const kernels::SignRows sign{
      .offsets = csr.offsets.data(), .columns = csr.columns.data(), .signatures = signatures.data()};
  for (const int& row : order) {
    if (csr.distinct_columns({&row, 1}) < csr.offsets[row + 1] - csr.offsets[row]) return 0;
    sign(row);
  }
  const int64_t in_order = csr.tiles(order);
  std::ranges::stable_sort(order, {}, [&](int row) { return signatures[row]; });
  const int64_t sorted = csr.tiles(order);
  const int64_t tiles = sorting_rows_pays(in_order, sorted) ? sorted : in_order;
  return tiles_pay(graph.edges(), tiles) ? tiles : 0;
}

Score parse_score(std::string_view text) {
  for (const Score score : {Score::dot, Score::gat, Score::gatv2}) {
    if (text == name_of(score)) return score;
  }
  fail("'{}' is not a score: use dot, gat or gatv2", text);
}

void require_valid_options(const AttentionOptions& options) {
  if (options.heads < 1 || options.heads > most_heads) {
    fail("there are {} heads, but there must be from 1 to {}", options.heads, most_heads);
  }
  if (options.head_dim < 1 || options.head_dim > most_head_features) {
    fail("a head has {} features, but it must have from 1 to {}", options.head_dim, most_head_features);
  }
  if (options.score != Score::dot && options.edge_value) {
    fail("the score {} takes the keys for the values, and so no edge_value", name_of(options.score));
  }
  if (const int most = (1 << 30) / options.heads / options.head_dim; options.edge_dim < 0 || options.edge_dim > most) {
    fail("edge_dim is {}, but with these heads it must be from 0 to {}", options.edge_dim, most);
  }
  if (options.edge_dim > 0 && (options.score != Score::gatv2 || !options.edge_key)) {
    fail("edge_dim is only for the score gatv2, with edge features");
  }
}

int feature_vector(const AttentionOptions& options) { return std::gcd(options.head_dim, 16 / size_of(options.dtype)); }

DType bias_dtype(const AttentionOptions& options) {
  return options.bias && options.fp32_bias ? DType::fp32 : options.dtype;
}

bool can_use_windows(const AttentionOptions& options, Pass pass) {
  const bool is_plain = !options.bias && !options.edge_key && !options.edge_value && !options.dropout &&
                        options.score == Score::dot && !options.self_loops && !options.weights;
  return pass == Pass::forward && is_plain && options.dtype != DType::fp32 && options.head_dim % 8 == 0;
}

AttentionProblem::AttentionProblem(const AttentionOptions& given, Pass given_pass, GraphKind kind)
    : options(given), pass(given_pass), graph(kind) {
  require_valid_options(options);
}

AttentionProblem::AttentionProblem(const AttentionOptions& given, Pass given_pass, const HostGraph& host)
    : AttentionProblem(given, given_pass, kind_of(host, can_use_windows(given, given_pass))) {}

std::string AttentionProblem::key() const {
  return fmt::format("attention{} heads={} d={} dtype={}{}{}{} edges={} degree={}{}",
                     pass == Pass::backward ? "-backward" : "", options.heads, options.head_dim, name_of(options.dtype),
                     options.score != Score::dot ? fmt::format(" score={}", name_of(options.score)) : "",
                     options.edge_key || options.edge_value ? " edge_features=1" : "",
                     options.edge_dim > 0 ? fmt::format(" edge_dim={}", options.edge_dim) : "", graph.edges,
                     graph.degree, graph.reuse > 0 ? fmt::format(" reuse={}", graph.reuse) : "");
}

std::optional<AttentionProblem> AttentionProblem::of_key(std::string_view key) try {
  const auto number = [&](std::string_view name) { return static_cast<int>(key_number(key, name)); };
  AttentionOptions options{number("heads"), number("d"), parse_dtype(key_field(key, "dtype"))};
  if (const auto score = key_field(key, "score"); !score.empty()) options.score = parse_score(score);
  options.edge_key = number("edge_features") == 1;
  options.edge_value = options.edge_key && options.score == Score::dot;
  options.edge_dim = number("edge_dim");
  const AttentionProblem problem(options, key.starts_with("attention-backward") ? Pass::backward : Pass::forward,
                                 GraphKind{number("edges"), number("degree"), number("reuse")});
  return problem.key() == key && problem.graph.degree > 0 ? std::optional(problem) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

std::string AttentionProblem::variant() const {
  return fmt::format("{:d}{:d}{:d}{:d}{:d}{:d} {}", options.bias, options.edge_key, options.edge_value, options.dropout,
                     options.self_loops, options.weights, name_of(bias_dtype(options)));
}

std::vector<Candidate> AttentionProblem::candidates(const Target& target) const {
  return all_candidates(attention_families(), *this, target, design_cost(*this, target));
}

std::optional<Candidate> AttentionProblem::find(std::string_view family, std::string_view tiling,
                                                const Target& target) const {
  return find_candidate(family_named(attention_families(), family), tiling, *this, target, design_cost(*this, target));
}

Recipe AttentionProblem::recipe(const Candidate& candidate, const Target& target) const {
  const AttentionFamily& family = *family_named(attention_families(), candidate.family);
  return recipe_of(family.design(*this, target, candidate.tiling).value().sweeps, *this, target);
}

}  // namespace nmgen
