#include "generator/linear/family.hpp"

#include <algorithm>
#include <array>

#include "generator/target.hpp"

namespace nmgen {

// Each name has a function `<name>_family` in families/<name>.cpp.
#define NMGEN_LINEAR_FAMILIES(f) f(plain) f(decode) f(gather) f(grains) f(condensed) f(multistage) f(warpgroup)

#define NMGEN_DECLARE(name) LinearFamily name##_family();
NMGEN_LINEAR_FAMILIES(NMGEN_DECLARE)

std::span<const LinearFamily> linear_families() {
#define NMGEN_MAKE(name) name##_family(),
  static const std::array families{NMGEN_LINEAR_FAMILIES(NMGEN_MAKE)};
  return families;
}

Axis split_axis(const Target& target) {
  return {"split", target.has_clusters() ? std::vector{1, 2, 4} : std::vector{1}, 1};
}

std::optional<Design> SlicedTile::design(const LinearProblem& problem, const Target& target, Constants own) const {
  constexpr int registers_for_addresses = 32;
  constexpr int barrier_bytes = 16;
  const int threads = warps * kernels::warp_size;
  const int sums_bytes = row_tile * token_tile * static_cast<int>(sizeof(float));
  const int shared_bytes = warps * std::max(scratch_bytes, sums_bytes) + sums_bytes + barrier_bytes;
  const int resident = resident_blocks(target, threads, registers + registers_for_addresses, shared_bytes);

  const int64_t row_tiles = ceil_div(problem.weight.n, row_tile);
  const int64_t blocks = row_tiles * ceil_div(problem.batch, token_tile) * split;
  const int64_t turns = ceil_div(steps, warps * split);
  const bool splits_needlessly = split > 1 && (blocks > 8 * target.multiprocessors || warps * split > steps);
  if (resident == 0 || depth > turns || splits_needlessly) return std::nullopt;
  // More warps make each one's sum shorter, and every family has 16.
  if (problem.weight.dtype == DType::fp32 && turns * step_terms > longest_fp32_sum && warps < 16) return std::nullopt;

  const int multiprocessors = reachable_multiprocessors(target, split);
  const auto busiest = static_cast<double>(ceil_div(blocks, multiprocessors));
  const auto waves = static_cast<double>(ceil_div(blocks, resident * multiprocessors));
  const double warp_steps = busiest * steps / split;
  // A warp's turns follow one another, and with few warps there is nothing to do meanwhile but asynchronous copies.
  const double exposed_cycles =
      (scratch_bytes > 0 ? 0.3 : 2) * waves * static_cast<double>(turns) * (100 + step_cycles);
  const double trips = waves * static_cast<double>(ceil_div(turns, depth));
  const double adding_cycles =
      warps * (78 + sums_bytes / 96.0) + (split > 1 ? 630 * (split - 1) + sums_bytes / 2.9 : 0);
  const double exposed_waves = 1 + (waves - 1) * token_tile / 25;  // Other blocks hide a short sum.
  // A kernel with no scratch holds its weights in registers, and leaves shared memory to L1.
  const auto share = static_cast<int>(std::min<double>(resident, busiest));
  const int head_start = scratch_bytes > 0 ? head_start_stages(depth, int64_t{share} * warps * weight_bytes,
                                                               problem.tensor_step().is_expanded())
                                           : depth;
  const bool spreads = scratch_bytes > 0 && waves == 1;
  own.insert(own.begin(), {{"row_tile", row_tile},
                           {"token_tile", token_tile},
                           {"warps", warps},
                           {"split", split},
                           {"depth", depth},
                           {"head_start", head_start}});
  return Design{.constants = std::move(own),
                .threads = threads,
                .shared_bytes = std::max(shared_bytes, spreads ? spreading_bytes(target, share) : 0),
                .cluster = split,
                .resident = share,
                .cost = {.l2_bytes = warp_steps * step_bytes,
                         .cycles = warp_steps * step_cycles + exposed_cycles,
                         .round_trips = 0.64 * trips,
                         .idle_cycles = exposed_waves * adding_cycles + 256 * trips + exposed_cycles / 3 +
                                        warp_steps * step_bytes / 900 + share * warps * scratch_bytes / 2440.0},
                .launch = launch_per_token_tile(row_tiles * split, token_tile)};
}

}  // namespace nmgen
