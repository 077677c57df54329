#include "generator/linear/staging_space.hpp"

#include "generator/linear/weight_layout.hpp"

namespace nmgen {

int64_t StagingSpace::padded_k() const { return round_up(weight_.k, alignment / operand_bytes(weight_)); }

/// Points each part at `place(its offset)`, and returns where the last one ends.
template <class Place>
size_t StagingSpace::divide(int64_t m, kernels::StagingArguments& arguments, Place place) const {
  size_t end = 0;
  const auto take = [&]<class T>(T*& part, int64_t bytes) {
    part = static_cast<T*>(place(end));
    end += round_up(bytes, alignment);
  };
  constexpr int word = 4;
  const bool may_align = (is_in_atoms(weight_) || has_tensor_records(weight_)) && x_form(weight_) == XForm::rows;
  if (may_align || permutes_columns(weight_) || weight_.quant.quantises_x()) {
    take(arguments.staged_x, m * padded_k() * operand_bytes(weight_));
  }
  if (weight_.quant.quantises_x()) take(arguments.x_scales, m * word);
  if (weight_.quant.outliers > 0) {
    const int64_t columns = round_up(weight_.k, kernels::warp_size);
    take(arguments.column_maxima, columns * word);
    take(arguments.outlier_mask, columns / 8);
    take(arguments.outlier_count, word);
    take(arguments.outlier_columns, int64_t{weight_.quant.outliers} * word);
    take(arguments.addend, m * round_up(weight_.n, 2) * word);
  }
  return end;
}

int64_t StagingSpace::arranged_stride(int64_t m) const {
  if (x_form(weight_) == XForm::spread) return spread_columns(weight_);
  constexpr int line_bytes = 128;
  return round_up(m, (m > 64 ? line_bytes : alignment) / operand_bytes(weight_));
}

int64_t StagingSpace::arranged_offset(int64_t m) const {
  kernels::StagingArguments unused{};
  return static_cast<int64_t>(divide(m, unused, [](size_t /*offset*/) -> void* { return nullptr; }));
}

size_t StagingSpace::bytes(int64_t m) const {
  const XForm form = x_form(weight_);
  if (form == XForm::rows) return arranged_offset(m);
  const int64_t arranged_rows = form == XForm::spread ? m : weight_.k;
  const int value_bytes = form == XForm::spread ? 2 : operand_bytes(weight_);
  return arranged_offset(m) + arranged_rows * arranged_stride(m) * value_bytes;
}

kernels::StagingArguments StagingSpace::arguments(const LinearLaunch& call) const {
  const kernels::LinearArguments& given = call.arguments;
  kernels::StagingArguments staged{.weights = given.weights,
                                   .x = given.x,
                                   .m = given.m,
                                   .x_stride = given.x_stride,
                                   .constant_weights = given.constant_weights};
  divide(given.m, staged, [&](size_t offset) -> void* { return call.workspace.data() + offset; });
  return staged;
}

}  // namespace nmgen
