#include "generator/linear/staging_kernels.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "compress/activations.hpp"
#include "generator/linear/decoder.hpp"
#include "generator/linear/staging_space.hpp"
#include "generator/linear/weight_layout.hpp"

namespace nmgen {
namespace {

using kernels::warp_size;

constexpr int word_bytes = 4;
constexpr int piece_columns = 8;

/// `value` is the type of the x that it reads.
Instantiation instantiate(std::string_view function, const WeightInfo& weight, std::string_view value, int threads,
                          Constants constants) {
  constants.emplace(constants.begin(), "k", weight.k);
  return {.name = fmt::format("nmgen_{}_{}", function, weight.k),
          .function = function,
          .arguments = "StagingArguments",
          .includes = {fmt::format("linear/staging/{}.cuh", function == "quantise_x"   ? function
                                                            : function.ends_with("_x") ? "arrange_x"
                                                                                       : "outliers")},
          .threads = threads,
          .constants = std::move(constants),
          .members = {fmt::format("using Value = {};", value)}};
}

auto column_blocks(const WeightInfo& weight) {
  return [blocks = ceil_div(weight.k, warp_size)](int64_t /*m*/) { return blocks; };
}

}  // namespace

StagingKernel stage_x_kernel(const WeightInfo& weight) {
  constexpr int threads = 256;
  constexpr int run_columns = 8 * threads;
  const std::string_view value = weight.quant.quantises_x() ? "u8" : name_of(weight.dtype);
  Instantiation code = instantiate("stage_x", weight, value, threads,
                                   {{"padded_k", StagingSpace(weight).padded_k()}, {"run_columns", run_columns}});
  describe_column_order(weight, code);
  return {code.kernel(), [runs = ceil_div(weight.k, run_columns)](int64_t m) { return m * runs; }};
}

StagingKernel spread_x_kernel(const WeightInfo& weight, int parts) {
  constexpr int threads = 128;
  const kernels::RecordLayout layout = record_layout(weight);
  const int64_t spans = int64_t{layout.atoms()} * layout.atom_spans();
  const Instantiation code = instantiate("spread_x", weight, weight.dtype == DType::fp32 ? "fp32" : "u16", threads,
                                         {{"record_columns", layout.columns()},
                                          {"record_spans", layout.spans()},
                                          {"spans", spans},
                                          {"parts", parts},
                                          {"split_span_columns", layout.split_span_columns(parts)}});
  const int64_t runs = ceil_div(spans * kernels::RecordLayout::span_columns / piece_columns, threads);
  return {code.kernel(), [runs](int64_t m) { return m * runs; }};
}

StagingKernel transpose_x_kernel(const WeightInfo& weight) {
  constexpr int side = 16;
  const int block_tokens = side * StagingSpace::alignment / operand_bytes(weight);
  const Instantiation code =
      instantiate("transpose_x", weight, operand_bytes(weight) == 2 ? "u16" : "u8", side * side, {{"side", side}});
  const int64_t column_blocks = ceil_div(weight.k, side * piece_columns);
  return {code.kernel(side * piece_columns * side * StagingSpace::alignment),
          [=](int64_t m) { return column_blocks * ceil_div(m, block_tokens); }};
}

StagingKernel quantise_x_kernel(const WeightInfo& weight) {
  // Two loads for each thread keep memory busy. A larger block would leave the product's no room to start beside it.
  constexpr int64_t most_threads = 512;
  constexpr int64_t most_pieces = 8;
  const int64_t padded_k = StagingSpace(weight).padded_k();
  const int64_t pieces = padded_k / piece_columns;
  const auto threads = static_cast<int>(std::min(round_up(pieces / 2, warp_size), most_threads));
  Instantiation code = instantiate("quantise_x", weight, name_of(weight.dtype), threads,
                                   {{"padded_k", padded_k},
                                    {"pieces", std::min(ceil_div(pieces, threads), most_pieces)},
                                    {"outliers", weight.quant.outliers}});
  code.resident = 2;
  describe_column_order(weight, code);
  code.members.push_back(fmt::format("using Code = {};", weight.quant.activations->device_type));
  code.members.push_back(fmt::format("static constexpr bool has_x_scale = {};", weight.quant.static_activations));
  if (weight.quant.static_activations) {
    code.members.push_back(
        fmt::format("static constexpr i64 x_scale_offset = {};", scale_layout(weight).x_scale_offset()));
  }
  return {code.kernel(warp_size * word_bytes), [](int64_t m) { return m; }};
}

StagingKernel column_maxima_kernel(const WeightInfo& weight) {
  constexpr int threads = 512;
  const Instantiation code = instantiate("column_maxima", weight, name_of(weight.dtype), threads, {});
  return {code.kernel(threads * word_bytes), column_blocks(weight)};
}

StagingKernel choose_outliers_kernel(const WeightInfo& weight) {
  constexpr int threads = 256;
  Instantiation code =
      instantiate("choose_outliers", weight, name_of(weight.dtype), threads, {{"outliers", weight.quant.outliers}});
  code.members.push_back(fmt::format("static constexpr float threshold = {};", outlier_threshold));
  return {code.kernel(warp_size * word_bytes), column_blocks(weight)};
}

StagingKernel outlier_products_kernel(const WeightInfo& weight) {
  constexpr int threads = 128;
  constexpr int token_tile = 128;
  static_assert(Quant::max_outliers <= threads);
  const auto places = static_cast<int>(std::max(std::bit_ceil(static_cast<unsigned>(weight.quant.outliers)), 4U));
  Instantiation code = instantiate("outlier_products", weight, name_of(weight.dtype), threads,
                                   {{"n", weight.n}, {"token_tile", token_tile}, {"places", places}});
  decoder_of(weight).add_to(code);
  return {code.kernel(token_tile * places * word_bytes),
          [row_tiles = ceil_div(weight.n, threads)](int64_t m) { return row_tiles * ceil_div(m, token_tile); }};
}

}  // namespace nmgen
