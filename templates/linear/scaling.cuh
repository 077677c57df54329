// Reads layouts/scales.cuh. A weight is its row's scale, which the epilogue applies, times an operand, which mainloops
// multiply.
#pragma once

#include "layouts/scales.cuh"
#include "linear/decoders.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"

namespace kernels {

/// `Code` is what is stored, and `Operand` is the type of x as mainloops see it. `GroupScale` is the inner of any two
/// levels.
template <class CodeType, class OperandType, class GroupScale, ScaleLayout Layout>
struct Scaling {
  using Code = CodeType;
  using Operand = OperandType;

  static constexpr bool has_row_scales = Layout.has_row_scales;
  static constexpr bool has_group_scales = Layout.group_scale_bytes > 0;
  static constexpr bool has_two_levels = !is_same<Code, Operand> && sizeof(Operand) == 1;

  /// A further factor, which the largest row scales would have no room for.
  static constexpr float operand_unit = !Layout.is_normalised ? 1 : is_same<GroupScale, fp8> ? 128 : 64;

  static constexpr ScaleLayout layout() { return Layout; }

  static float row_scale(const u8* weights, int row) {
    return has_row_scales ? reinterpret_cast<const float*>(weights + layout().row_scales_offset())[row] : 1;
  }

  /// The weight that an operand of a row stands for.
  static float weight_of(float operand, float row_scale) { return operand * operand_unit * row_scale; }

  static float group_scale(const u8* weights, int row, int group) {
    if constexpr (has_group_scales) {
      const GroupScale scale =
          reinterpret_cast<const GroupScale*>(weights + layout().group_scales_offset())[layout().place(group, row)];
      if constexpr (sizeof(GroupScale) == 1) {
        return Number<GroupScale>::in_word(scale.bits, 0);
      } else {
        return ptx::to_float(scale);
      }
    }
    return 1;
  }

  static int zero_point(const u8* weights, int row, int group) {
    return Layout.has_zero_points
               ? reinterpret_cast<const int8*>(weights + layout().zero_points_offset())[layout().place(group, row)]
               : 0;
  }

  static int column_entry(const u8* weights, int column) {
    return reinterpret_cast<const int*>(weights + layout().columns_offset())[column];
  }

  /// Of a code less its zero point.
  static float operand(float code, float scale) {
    if constexpr (has_two_levels && is_same<Operand, fp8>) {
      return ptx::to_float(fp8{static_cast<u8>(ptx::round_to_fp8_pair(code * scale, 0))});
    } else {
      return code * scale;
    }
  }
};

template <class T>
using Unscaled = Scaling<T, T, float, ScaleLayout{.rows = 2, .k = 1, .group_columns = 1}>;

/// The column of x that the layout's `column` meets. They differ if the weight is permuted, or is in atoms with group
/// ids.
template <class Config>
int source_column(const u8* weights, int column) {
  if constexpr (Config::permutes) {
    return ptx::read_index(reinterpret_cast<const int*>(weights + Config::columns_offset) + column);
  } else {
    return column;
  }
}

}  // namespace kernels
