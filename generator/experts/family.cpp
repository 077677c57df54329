#include "generator/experts/family.hpp"

#include <cmath>

#include "generator/linear/families/warpgroup_shape.hpp"
#include "generator/linear/tensor_maps.hpp"

namespace nmgen {
namespace {

constexpr std::array segment_sizes = {1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256};
static_assert(segment_sizes.back() <= spare_rows);

/// Zero if it has none of that name.
int64_t constant_of(const Design& design, std::string_view name) {
  const auto found = std::ranges::find(design.constants, name, &Constants::value_type::first);
  return found == design.constants.end() ? 0 : found->second;
}

bool runs_on_tma(const LinearFamily& linear) { return linear.arguments == "WarpgroupArguments"; }

bool suits(const GroupedProblem& problem, const LinearFamily& linear, int tokens) {
  if (std::ranges::count(segment_sizes, tokens) == 0) return false;
  if (!problem.is_sorted()) return tokens == 1 && !runs_on_tma(linear);
  const int64_t mean = ceil_div(int64_t{problem.batch} * problem.counts.active, problem.counts.total);
  // A smaller tile saves the tensor cores nothing, and real routers give some experts far more than the mean.
  if (linear.access == Access::tensor && tokens < std::min(problem.batch, 8)) return false;
  if (runs_on_tma(linear) && tokens < std::min<int64_t>(mean / 3, 128)) return false;
  return tokens <= std::max<int64_t>(16, 4 * mean);
}

/// Each expert's last segment may be short, and none is empty.
int64_t most_segments(const kernels::Routes& routes, int experts, int tokens) {
  return std::min(routes.pairs, experts + routes.pairs / tokens);
}

GroupedProductLaunch grouped_warpgroup_launch(const GroupedProblem& problem, const WarpgroupShape& shape, int wave) {
  return [=](const kernels::GroupedArguments& grouped, const Launcher& launcher) {
    const kernels::LinearArguments& call = grouped.call;
    const int experts = problem.counts.experts;
    kernels::GroupedWarpgroupArguments arguments{{.call = call}, grouped.list};
    if (!shape.step.is_ragged())
      arguments.weights = boxed(weight_matrix(shape, call), launcher, problem.stack.bytes(experts));
    if (!shape.step.gathers_x) {
      TiledMatrix x = x_matrix(shape, call);
      x.rows += spare_rows;
      arguments.x.whole = arguments.x.last = map_of(x, launcher);
    }
    if (shape.boxes > 0) {
      TiledMatrix y = y_matrix(shape, problem.layout().spec(), call);
      y.columns = call.y_stride;
      arguments.y = map_of(y, launcher);
    }
    const int64_t tiles = shape.tiles(1) * most_segments(grouped.routes, experts, shape.tokens);
    launcher.launch(shape.is_persistent() ? std::min<int64_t>(tiles, wave) : tiles, arguments);
  };
}

}  // namespace

GroupedFamily::GroupedFamily(const LinearFamily& linear, const GroupedProblem& problem, int token_tile)
    : name(linear.name), linear_(&linear), problem_(&problem), tokens_(token_tile), tall_(problem.stack.layout(), 1) {
  constexpr int panel_tokens = 2048;
  const double segments = problem.expected_segments(tokens_);
  const bool shares_weights = problem.is_sorted() && segments > 1.2 * problem.expected_segments(problem.batch);
  panel_ = shares_weights ? std::clamp(panel_tokens / tokens_, 1, widest_panel) : 1;
  tall_.batch = tokens_;
  // A kernel that is not persistent may leave room for just one wave, which must then hold more than the average.
  const double most = static_cast<double>(problem.counts.experts * ceil_div(problem.batch, tokens_));
  const double planned =
      std::ceil(problem.is_sorted() && !runs_on_tma(linear) ? std::min(1.15 * segments, most) : segments);
  tall_.weight.n *= static_cast<int64_t>(planned);
  share_of_tall_ = segments / planned;
}

std::vector<Axis> GroupedFamily::axes(const GroupedProblem& problem, const Target& target) const {
  if (!suits(problem, *linear_, tokens_)) return {};
  std::vector<Axis> all = linear_->axes(tall_, target);
  if (all.empty()) return {};
  std::erase_if(all, [](const Axis& axis) { return axis.name == "token_peers"; });
  if (runs_on_tma(*linear_)) all.push_back({"token_peers", {1}, 1});
  const auto own = std::ranges::find(all, "token_tile", &Axis::name);
  if (own == all.end()) {
    all.push_back({"token_tile", {tokens_}});
  } else if (std::erase_if(own->values, [&](int tokens) { return tokens != tokens_; }); own->values.empty()) {
    return {};
  }
  return all;
}

std::optional<Design> GroupedFamily::design(const Target& target, const Tiling& tiling) const {
  std::optional<Design> design = linear_->design(tall_, target, tiling);
  if (!design || design->shared_bytes > target.shared_bytes()) return std::nullopt;
  if (constant_of(*design, "token_tile") != tokens_ || constant_of(*design, "skips") != 0) return std::nullopt;

  // Six warpgroups leave each thread 72 registers. Beside codes and a wider tile, the segment does not fit in them.
  const bool is_crowded = constant_of(*design, "warpgroups") * constant_of(*design, "turns") * design->resident >= 6;
  if (is_crowded && tokens_ > 16 && tall_.tensor_step().is_expanded()) return std::nullopt;

  Cost& cost = design->cost;
  const int64_t n = problem_->projection.weight.n;
  const int64_t rows = constant_of(*design, "row_tile") * std::max<int64_t>(constant_of(*design, "row_peers"), 1);
  if (problem_->is_sorted() && !runs_on_tma(*linear_)) {
    // The routes decide how full the last wave is, and a few blocks alone mostly wait. Each first waits for its
    // segment.
    constexpr double round_trip_cycles = 1100;
    const int64_t blocks = ceil_div(tall_.weight.n, rows) * design->cluster;
    const auto waves = static_cast<double>(ceil_div(blocks, int64_t{design->resident} * target.multiprocessors));
    cost.idle_cycles += cost.round_trips / waves * round_trip_cycles / 2;
    cost.round_trips += waves;
  }
  // Each segment rounds its own rows up to tiles, which the tall weight does just once.
  const double factor = share_of_tall_ * static_cast<double>(round_up(n, rows)) / static_cast<double>(n);
  for (double* term : {&cost.l2_bytes, &cost.cycles, &cost.round_trips, &cost.idle_cycles}) *term *= factor;
  return design;
}

int64_t GroupedFamily::row_tiles(const Design& design) const {
  return ceil_div(problem_->projection.weight.n, constant_of(design, "row_tile"));
}

Instantiation GroupedFamily::code(const Design& design, std::string_view activation) const {
  Instantiation code = product_code(*linear_, problem_->layout(), design, activation);
  code.name += "_experts";
  problem_->add_constants(code);
  code.constants.emplace_back("panel", panel_);
  if (runs_on_tma(*linear_)) {
    code.constants.emplace_back("expert_strips", problem_->stack.strips());
    code.includes.emplace_back("experts/warpgroup.cuh");
    code.arguments = "GroupedWarpgroupArguments";
  } else {
    code.constants.insert(code.constants.end(), {{"row_tiles", row_tiles(design)}, {"cluster", design.cluster}});
    wrap_in(code, "experts/grouped.cuh", "grouped", "GroupedArguments");
  }
  return code;
}

GroupedProductLaunch GroupedFamily::launch(const Design& design, const Tiling& tiling, const Target& target) const {
  if (runs_on_tma(*linear_)) {
    const WarpgroupShape shape(LinearProblem(problem_->stack.layout(), tokens_), tiling);
    return grouped_warpgroup_launch(*problem_, shape, shape.wave(target));
  }
  return [blocks = row_tiles(design) * design.cluster, experts = problem_->counts.experts, tokens = tokens_,
          panel = panel_](const kernels::GroupedArguments& arguments, const Launcher& launcher) {
    launcher.launch(blocks * round_up(most_segments(arguments.routes, experts, tokens), panel), arguments);
  };
}

std::vector<GroupedFamily> grouped_families(const GroupedProblem& problem) {
  std::vector<GroupedFamily> families;
  for (const LinearFamily& linear : linear_families()) {
    for (const int tokens : segment_sizes) {
      if (suits(problem, linear, tokens)) families.emplace_back(linear, problem, tokens);
    }
  }
  return families;
}

}  // namespace nmgen
