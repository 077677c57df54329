#include "generator/attention/attention_problem.hpp"

#include <numeric>

#include "formats/numbers/number_format.hpp"
#include "generator/attention/sweep_steps.hpp"
#include "generator/family_search.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

auto cost_finder(const AttentionProblem& problem, const Target& target) {
  return [&](const AttentionFamily& family, const Tiling& tiling) {
    const std::optional<AttentionDesign> design = family.design(problem, target, tiling);
    return design ? std::optional(design->cost) : std::nullopt;
  };
}

GraphKind kind_of(const HostGraph& graph, bool with_windows) {
  const bool has_tiles = with_windows && may_gain_from_windows(graph.rows, graph.edges());
  return GraphKind::of(graph.rows, graph.edges(), has_tiles ? count_tiles(graph) : 0);
}

}  // namespace

void require_valid_options(const AttentionOptions& options) {
  if (options.heads < 1 || options.heads > most_heads) {
    fail("there are {} heads, but there must be from 1 to {}", options.heads, most_heads);
  }
  if (options.head_dim < 1 || options.head_dim > most_head_features) {
    fail("a head has {} features, but it must have from 1 to {}", options.head_dim, most_head_features);
  }
}

int feature_vector(const AttentionOptions& options) { return std::gcd(options.head_dim, 16 / size_of(options.dtype)); }

DType bias_dtype(const AttentionOptions& options) {
  return options.bias && options.fp32_bias ? DType::fp32 : options.dtype;
}

bool can_use_windows(const AttentionOptions& options, Pass pass) {
  const bool is_plain = !options.bias && !options.edge_key && !options.edge_value && !options.dropout;
  return pass == Pass::forward && is_plain && options.dtype != DType::fp32 && options.head_dim % 8 == 0;
}

AttentionProblem::AttentionProblem(const AttentionOptions& given, Pass given_pass, GraphKind kind)
    : options(given), pass(given_pass), graph(kind) {
  require_valid_options(options);
}

AttentionProblem::AttentionProblem(const AttentionOptions& given, Pass given_pass, const HostGraph& host)
    : AttentionProblem(given, given_pass, kind_of(host, can_use_windows(given, given_pass))) {}

std::string AttentionProblem::key() const {
  return fmt::format("attention{} heads={} d={} dtype={}{} edges={} degree={}{}",
                     pass == Pass::backward ? "-backward" : "", options.heads, options.head_dim, name_of(options.dtype),
                     options.edge_key || options.edge_value ? " edge_features=1" : "", graph.edges, graph.degree,
                     graph.reuse > 0 ? fmt::format(" reuse={}", graph.reuse) : "");
}

std::string AttentionProblem::variant() const {
  return fmt::format("{:d}{:d}{:d}{:d} {}", options.bias, options.edge_key, options.edge_value, options.dropout,
                     name_of(bias_dtype(options)));
}

std::vector<Candidate> AttentionProblem::candidates(const Target& target) const {
  return all_candidates(attention_families(), *this, target, cost_finder(*this, target));
}

std::optional<Candidate> AttentionProblem::find(std::string_view family, std::string_view tiling,
                                                const Target& target) const {
  return find_candidate(family_named(attention_families(), family), tiling, *this, target, cost_finder(*this, target));
}

Recipe AttentionProblem::recipe(const Candidate& candidate, const Target& target) const {
  const AttentionFamily& family = *family_named(attention_families(), candidate.family);
  return recipe_of(family.design(*this, target, candidate.tiling).value().sweeps, *this, target);
}

}  // namespace nmgen
