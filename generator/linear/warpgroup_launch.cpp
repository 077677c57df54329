#include "generator/linear/warpgroup_launch.hpp"

#include <algorithm>
#include <bit>

#include "linear/arguments.cuh"

namespace nmgen {
namespace {

using kernels::LinearArguments;

/// A row is a strip of atoms, or part of a large atom.
TiledMatrix weight_matrix(const WarpgroupShape& shape, const LinearArguments& call) {
  constexpr int word_bytes = 8;
  const TensorStep& step = shape.step;
  const int64_t strips = ceil_div(shape.n, TensorStep::rows);
  const bool is_large = step.atom_bytes > kernels::widest_box_bytes;
  const int box_strips =
      shape.skips() ? WarpgroupShape::slab_rows / TensorStep::rows : shape.strips() / shape.token_peers;
  const int box_row_bytes = is_large ? step.atom_bytes / kernels::large_atom_rows : step.atom_bytes;
  const int64_t row_bytes = is_large ? box_row_bytes : int64_t{step.steps} * step.atom_bytes;
  return {.data = call.weights,
          .element_bytes = word_bytes,
          .rows = is_large ? strips * step.steps * kernels::large_atom_rows : strips,
          .columns = row_bytes / word_bytes,
          .row_bytes = row_bytes,
          .box_rows = is_large ? kernels::large_atom_rows : box_strips,
          .box_columns = box_row_bytes / word_bytes};
}

TiledMatrix x_matrix(const WarpgroupShape& shape, const LinearArguments& call) {
  const int size = shape.step.operand_bytes;
  return {.data = call.x,
          .element_bytes = size,
          .rows = call.m,
          .columns = shape.step.x_columns,
          .row_bytes = size * call.x_stride,
          .box_rows = shape.tokens / shape.row_peers,
          .box_columns = TensorStep::x_tile_bytes / size,
          .swizzle_bytes = TensorStep::x_tile_bytes};
}

TiledMatrix y_matrix(const WarpgroupShape& shape, const LinearProblem& problem, const LinearArguments& call) {
  constexpr int size = 2;
  const int box_columns = problem.gated ? WarpgroupShape::slab_rows / 2 : WarpgroupShape::slab_rows;
  return {.data = call.y,
          .element_bytes = size,
          .rows = call.m,
          .columns = problem.output_columns(),
          .row_bytes = size * call.y_stride,
          .box_rows = shape.box_tokens(),
          .box_columns = box_columns,
          .swizzle_bytes = size * box_columns};
}

bool has_aligned_y(const LinearProblem& problem, const LinearArguments& call) {
  return reinterpret_cast<uintptr_t>(call.y) % 16 == 0 && call.y_stride % 8 == 0 && problem.output_columns() % 8 == 0;
}

kernels::TensorMap map_of(const TiledMatrix& matrix, const Launcher& launcher) {
  return std::bit_cast<kernels::TensorMap>(launcher.encode(matrix));
}

kernels::TmaOperand boxed(TiledMatrix matrix, const Launcher& launcher) {
  const kernels::TensorMap whole = map_of(matrix, launcher);
  matrix.box_rows = static_cast<int>(matrix.rows % matrix.box_rows);
  return {whole, matrix.box_rows == 0 ? whole : map_of(matrix, launcher)};
}

}  // namespace

ProductLaunch warpgroup_launch(const WarpgroupShape& shape, const LinearProblem& problem, const Target& target) {
  const int64_t wave = shape.wave(target);
  return [=](const LinearArguments& call, const Launcher& launcher) {
    kernels::WarpgroupArguments arguments{.weights = boxed(weight_matrix(shape, call), launcher),
                                          .call = call,
                                          .has_y_map = shape.boxes > 0 && has_aligned_y(problem, call)};
    if (!shape.step.gathers_x) arguments.x = boxed(x_matrix(shape, call), launcher);
    if (arguments.has_y_map) arguments.y = map_of(y_matrix(shape, problem, call), launcher);
    const int64_t tiles = shape.tiles(call.m);
    launcher.launch(shape.is_persistent() ? std::min(tiles, wave) : tiles, arguments);
  };
}

}  // namespace nmgen
