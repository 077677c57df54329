// What a linear family supplies. Each has one file in families/, and the template `linear/<name>.cuh`.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "generator/linear/linear_problem.hpp"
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

  /// Its search space: none for a problem or GPU that it refuses.
  std::vector<Axis> (*axes)(const LinearProblem&, const Target&);

  /// Nothing for a tiling that does not fit, or that plainly cannot win.
  std::optional<Design> (*design)(const LinearProblem&, const Target&, const Tiling&);

  /// It then gets the tensor decoder, and x in the weight's `x_form`, with rows of whole, aligned pieces of 16 bytes.
  bool uses_tensor_cores = false;

  /// The type of its kernel's parameter.
  std::string_view arguments = "LinearArguments";
};

std::span<const LinearFamily> linear_families();

}  // namespace nmgen
