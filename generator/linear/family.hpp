// What a linear family supplies. Each has one file in families/, and the template `linear/<name>.cuh`. The
// candidates of unsqueezing.hpp only wrap those of a family.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "generator/linear/problem.hpp"
#include "generator/source.hpp"
#include "support/integers.hpp"

namespace nmgen {

/// The most terms that an fp32 layer adds one after another. Their roundings come to about 6e-7 of the sum.
constexpr int longest_fp32_sum = 1024;

/// A second launch with smaller tiles, for the last rows of x when they would leave a wave of large ones nearly empty.
struct Tail {
  Tiling tiling;
  std::function<int64_t(int64_t m)> first_row;  ///< m, if it would not pay.
};

using ProductLaunch = std::function<void(const kernels::LinearArguments&, const Launcher&)>;

/// Launches `blocks` for each tile of `token_tile` tokens.
inline ProductLaunch launch_per_token_tile(int64_t blocks, int token_tile) {
  return [=](const kernels::LinearArguments& arguments, const Launcher& launcher) {
    launcher.launch(blocks * ceil_div(arguments.m, token_tile), arguments);
  };
}

/// All that follows from a tiling.
struct Design {
  Constants constants;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  int resident = 1;  ///< The compiler leaves registers for this many blocks on a multiprocessor.
  Cost cost;
  ProductLaunch launch;
  std::optional<Tail> tail;
};

struct LinearFamily {
  std::string_view name;

  /// It is asked only about layouts that give this. With `tensor`, it gets x in the step's `x_form`, in rows of whole,
  /// aligned pieces of 16 bytes.
  Access access;

  /// Its search space: none for a problem or GPU that it refuses.
  std::vector<Axis> (*own_axes)(const LinearProblem&, const Target&);

  /// Nothing for a tiling that does not fit, or that plainly cannot win.
  std::optional<Design> (*design)(const LinearProblem&, const Target&, const Tiling&);

  /// The type of its kernel's parameter.
  std::string_view arguments = "LinearArguments";

  std::vector<Axis> axes(const LinearProblem& problem, const Target& target) const {
    return problem.layout->decoder(access) != nullptr ? own_axes(problem, target) : std::vector<Axis>();
  }
};

/// Beside `wgmma`, an emulated `mma` pays for no more than two groups of tokens, or one if it is sparse.
inline bool suits_mma(const LinearProblem& problem, const Target& target) {
  return problem.weight.quant.activations != numbers::fp8 || !target.has_wgmma() ||
         problem.batch <= (problem.layout->held_pattern() == two_of_four ? 8 : 16);
}

/// How many of a pipeline's stages are filled with constant weights while the previous kernel ends. x must queue behind
/// them, and a kernel that expands its weights cannot catch up. `bytes` are those of a stage of each resident block.
inline int head_start_stages(int stages, int64_t bytes, bool is_expanded) {
  const int64_t head_start_bytes = (is_expanded ? 40 : 96) << 10;
  return static_cast<int>(std::clamp<int64_t>(head_start_bytes / bytes, 1, stages));
}

/// So much shared memory that a multiprocessor takes only its share of the blocks. Those that start while the previous
/// kernel ends would otherwise crowd onto the multiprocessors that it leaves first.
inline int spreading_bytes(const Target& target, int share) {
  return target.has_pdl() ? target.shared_bytes_for_each(share + 1) + 1 : 0;
}

std::span<const LinearFamily> linear_families();

/// `activation` is an expression in `x`.
Instantiation product_code(const LinearFamily& family, const Layout& layout, const Design& design,
                           std::string_view activation);

/// The host's side of templates/linear/sliced_tile.cuh.
struct SlicedTile {
  int row_tile;
  int token_tile;
  int warps;
  int split;
  int depth;

  int steps;
  int scratch_bytes = 0;  ///< For each warp.
  int weight_bytes = 0;   ///< Those of them that one step's weights take.
  int registers = 0;      ///< That each thread's mainloop holds data in.

  // Of one warp's step.
  double step_bytes = 0;
  double step_cycles = 0;  ///< As a share of its multiprocessor's.
  int step_terms = 0;      ///< That it adds to each sum on the CUDA cores.

  /// `own` are the mainloop's further constants.
  std::optional<Design> design(const LinearProblem& problem, const Target& target, Constants own = {}) const;
};

/// How many blocks of a cluster divide k.
Axis split_axis(const Target& target);

}  // namespace nmgen
