#include "generator/linear/staging.hpp"

#include <algorithm>
#include <bit>

#include "compress/activations.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr int alignment = StagingSpace::alignment;

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % alignment == 0; }

using kernels::warp_size;

constexpr int word_bytes = 4;
constexpr int piece_columns = 8;

/// `value` is the type of the x that it reads.
Instantiation instantiate(std::string_view header, std::string_view function, const WeightInfo& weight,
                          std::string_view value, int threads, Constants constants) {
  constants.emplace(constants.begin(), "k", weight.k);
  return {.name = fmt::format("nmgen_{}_{}", function, weight.k),
          .function = function,
          .arguments = "StagingArguments",
          .includes = {fmt::format("linear/staging/{}.cuh", header)},
          .threads = threads,
          .constants = std::move(constants),
          .members = {fmt::format("using Value = {};", value)}};
}

auto column_blocks(const WeightInfo& weight) {
  return [blocks = ceil_div(weight.k, warp_size)](int64_t /*m*/) { return blocks; };
}

StagingKernel stage_x_kernel(const Layout& layout, bool permutes) {
  const WeightInfo& weight = layout.spec().weight;
  constexpr int threads = 256;
  constexpr int run_columns = 8 * threads;
  const std::string_view value = weight.quant.quantises_x() ? "u8" : name_of(weight.dtype);
  const bool needs_no_table = permutes && layout.decoder(Access::unstaged) != nullptr;
  Instantiation code =
      instantiate("arrange_x", needs_no_table ? "stage_evens_first" : "stage_x", weight, value, threads,
                  {{"padded_k", StagingSpace(layout).padded_k()}, {"run_columns", run_columns}});
  add_column_order(layout, code, permutes);
  return {code.kernel(), [runs = ceil_div(weight.k, run_columns)](int64_t m) { return m * runs; }};
}

StagingKernel transpose_x_kernel(const Layout& layout) {
  const WeightInfo& weight = layout.spec().weight;
  constexpr int side = 16;
  const int block_tokens = side * alignment / layout.spec().operand_bytes();
  const Instantiation code =
      instantiate("arrange_x", "transpose_x", weight, layout.spec().operand_bytes() == 2 ? "u16" : "u8", side * side,
                  {{"side", side}});
  const int64_t column_blocks = ceil_div(weight.k, side * piece_columns);
  return {code.kernel(side * piece_columns * side * alignment),
          [=](int64_t m) { return column_blocks * ceil_div(m, block_tokens); }};
}

StagingKernel quantise_x_kernel(const Layout& layout) {
  return {quantise_x_code(layout).kernel(warp_size * word_bytes), [](int64_t m) { return m; }};
}

StagingKernel column_maxima_kernel(const WeightInfo& weight) {
  constexpr int threads = 512;
  const Instantiation code = instantiate("outliers", "column_maxima", weight, name_of(weight.dtype), threads, {});
  return {code.kernel(threads * word_bytes), column_blocks(weight)};
}

StagingKernel choose_outliers_kernel(const WeightInfo& weight) {
  constexpr int threads = 256;
  Instantiation code = instantiate("outliers", "choose_outliers", weight, name_of(weight.dtype), threads,
                                   {{"outliers", weight.quant.outliers}});
  code.members.push_back(fmt::format("static constexpr float threshold = {};", outlier_threshold));
  return {code.kernel(warp_size * word_bytes), column_blocks(weight)};
}

StagingKernel outlier_products_kernel(const Layout& layout) {
  const WeightInfo& weight = layout.spec().weight;
  constexpr int threads = 128;
  constexpr int token_tile = 128;
  static_assert(Quant::max_outliers <= threads);
  const auto places = static_cast<int>(std::max(std::bit_ceil(static_cast<unsigned>(weight.quant.outliers)), 4U));
  Instantiation code = instantiate("outliers", "outlier_products", weight, name_of(weight.dtype), threads,
                                   {{"n", weight.n}, {"token_tile", token_tile}, {"places", places}});
  add_decoder(*layout.decoder(Access::scalar), code);
  return {code.kernel(token_tile * places * word_bytes),
          [row_tiles = ceil_div(weight.n, threads)](int64_t m) { return row_tiles * ceil_div(m, token_tile); }};
}

}  // namespace

StagingKernel spread_x_kernel(const Layout& layout) {
  const WeightInfo& weight = layout.spec().weight;
  constexpr int threads = 128;
  const kernels::RecordLayout& records = layout.decoder(Access::tensor)->records;
  const int parts = layout.spec().split_parts();
  const int64_t spans = int64_t{records.atoms()} * records.atom_spans();
  const Instantiation code =
      instantiate("arrange_x", "spread_x", weight, weight.dtype == DType::fp32 ? "fp32" : "u16", threads,
                  {{"record_columns", records.columns()},
                   {"record_spans", records.spans()},
                   {"spans", spans},
                   {"parts", parts},
                   {"split_span_columns", records.split_span_columns(parts)}});
  const int64_t runs = ceil_div(spans * kernels::RecordLayout::span_columns / piece_columns, threads);
  return {code.kernel(), [runs](int64_t m) { return m * runs; }};
}

Instantiation quantise_x_code(const Layout& layout) {
  const WeightInfo& weight = layout.spec().weight;
  // Two loads for each thread keep memory busy. A larger block would leave the product's no room to start beside it.
  constexpr int64_t most_threads = 512;
  constexpr int64_t most_pieces = 8;
  const int64_t padded_k = StagingSpace(layout).padded_k();
  const int64_t pieces = padded_k / piece_columns;
  const auto threads = static_cast<int>(std::min(round_up(pieces / 2, warp_size), most_threads));
  Instantiation code = instantiate("quantise_x", "quantise_x", weight, name_of(weight.dtype), threads,
                                   {{"padded_k", padded_k},
                                    {"pieces", std::min(ceil_div(pieces, threads), most_pieces)},
                                    {"outliers", weight.quant.outliers}});
  code.resident = 2;
  add_column_order(layout, code);
  code.members.push_back(fmt::format("using Code = {};", weight.quant.activations->device_type));
  code.members.push_back(fmt::format("static constexpr bool has_x_scale = {};", weight.quant.static_activations));
  if (weight.quant.static_activations) {
    code.members.push_back(fmt::format("static constexpr i64 x_scale_offset = {};", layout.scales().x_scale_offset()));
  }
  return code;
}

/// Points each part at `place(its offset)`, and returns where the last one ends.
template <class Place>
size_t StagingSpace::divide(int64_t m, kernels::StagingArguments& arguments, Place place) const {
  size_t end = 0;
  const auto take = [&]<class T>(T*& part, int64_t bytes) {
    part = static_cast<T*>(place(end));
    end += round_up(bytes, alignment);
  };
  const Quant& quant = spec_.weight.quant;
  const bool may_align = tensor_ != nullptr && x_form() == XForm::rows;
  if (may_align || layout_.permutes_columns() || quant.quantises_x())
    take(arguments.staged_x, m * padded_k() * spec_.operand_bytes());
  if (quant.quantises_x()) take(arguments.x_scales, m * word_bytes);
  if (quant.outliers > 0) {
    const int64_t columns = round_up(spec_.weight.k, warp_size);
    take(arguments.column_maxima, columns * word_bytes);
    take(arguments.outlier_mask, columns / 8);
    take(arguments.outlier_count, word_bytes);
    take(arguments.outlier_columns, int64_t{quant.outliers} * word_bytes);
    take(arguments.addend, m * round_up(spec_.weight.n, 2) * word_bytes);
  }
  if (const WideRowsLayout* wide = layout_.wide_rows())
    take(arguments.low_products, m * wide->products_stride() * size_of(spec_.weight.dtype));
  return end;
}

int64_t StagingSpace::arranged_stride(int64_t m) const {
  constexpr int line_bytes = 128;
  if (x_form() == XForm::spread) return tensor_->step.x_columns;
  return round_up(m, (m > 64 ? line_bytes : alignment) / spec_.operand_bytes());
}

int64_t StagingSpace::arranged_offset(int64_t m) const {
  kernels::StagingArguments unused{};
  return static_cast<int64_t>(divide(m, unused, [](size_t /*offset*/) -> void* { return nullptr; }));
}

size_t StagingSpace::bytes(int64_t m) const {
  if (x_form() == XForm::rows) return arranged_offset(m);
  const int64_t arranged_rows = x_form() == XForm::spread ? m : spec_.weight.k;
  return arranged_offset(m) + arranged_rows * arranged_stride(m) * tensor_->step.operand_bytes;
}

kernels::StagingArguments StagingSpace::arguments(const LinearLaunch& call) const {
  const kernels::LinearArguments& given = call.arguments;
  kernels::StagingArguments staged{given.weights, given.x, given.m, given.x_stride, given.constant_weights};
  divide(given.m, staged, [&](size_t offset) -> void* { return call.workspace.data() + offset; });
  return staged;
}

Staging::Staging(std::shared_ptr<const Layout> layout, Access access)
    : layout_(std::move(layout)),
      weight_(layout_->spec().weight),
      space_(*layout_),
      form_(access == Access::tensor ? space_.x_form() : XForm::rows),
      needs_aligned_x_((access == Access::tensor || access == Access::unstaged) && form_ == XForm::rows),
      permutes_(layout_->permutes_columns() && access != Access::unstaged) {}

std::vector<Step> Staging::steps() const {
  std::vector<Step> steps;
  const auto add = [&](Work work, const StagingKernel& staging) {
    const auto issue = [*this, work, blocks = staging.blocks](const Call& any_call, const Launcher& launcher) {
      const auto& call = static_cast<const LinearLaunch&>(any_call);
      if (work_for(call) != work) return;
      require_workspace(call, work);
      launcher.launch(blocks(call.arguments.m), space_.arguments(call));
    };
    steps.push_back({staging.kernel, issue});
  };

  if (weight_.quant.outliers > 0) {
    add(Work::quantise, column_maxima_kernel(weight_));
    add(Work::quantise, choose_outliers_kernel(weight_));
    add(Work::quantise, outlier_products_kernel(*layout_));
  } else if (needs_aligned_x_ || permutes_) {
    add(Work::copy, stage_x_kernel(*layout_, permutes_));
  }
  if (weight_.quant.quantises_x()) add(Work::quantise, quantise_x_kernel(*layout_));
  if (form_ != XForm::rows) {
    const StagingKernel arranging = form_ == XForm::spread ? spread_x_kernel(*layout_) : transpose_x_kernel(*layout_);
    steps.push_back(
        {arranging.kernel, [*this, blocks = arranging.blocks](const Call& any_call, const Launcher& launcher) {
           const auto& call = static_cast<const LinearLaunch&>(any_call);
           launcher.launch(blocks(call.arguments.m), arranging_arguments(call));
         }});
  }
  return steps;
}

kernels::LinearArguments Staging::product_arguments(const LinearLaunch& call) const {
  kernels::LinearArguments arguments = staged_arguments(call);
  if (weight_.quant.has_wide_rows()) {
    require_workspace(call, Work::keep_low_products);
    arguments.low_products = space_.arguments(call).low_products;
  }
  // A staging kernel releases the product only when all earlier ones have ended, and writes no weights itself.
  if (form_ != XForm::rows || work_for(call) != Work::none) arguments.constant_weights = true;
  if (form_ == XForm::rows) return arguments;
  const kernels::StagingArguments arranged = arranging_arguments(call);
  arguments.x = arranged.staged_x;
  arguments.x_stride = arranged.staged_stride;
  return arguments;
}

kernels::StagingArguments Staging::arranging_arguments(const LinearLaunch& call) const {
  const kernels::LinearArguments staged = staged_arguments(call);
  require_workspace(call, Work::arrange);
  return {.x = staged.x,
          .m = staged.m,
          .x_stride = staged.x_stride,
          .staged_x = call.workspace.data() + space_.arranged_offset(staged.m),
          .staged_stride = space_.arranged_stride(staged.m)};
}

kernels::LinearArguments Staging::staged_arguments(const LinearLaunch& call) const {
  kernels::LinearArguments arguments = call.arguments;
  const Work work = work_for(call);
  // A lone row's stride means nothing, but a tensor map checks it.
  if (work != Work::none || arguments.m == 1) arguments.x_stride = space_.padded_k();
  if (work == Work::none) return arguments;

  require_workspace(call, work);
  const kernels::StagingArguments staged = space_.arguments(call);
  arguments.x = staged.staged_x;
  if (work == Work::quantise) {
    arguments.x_scales = staged.x_scales;
    arguments.x_scale_stride = 1;
    arguments.addend = staged.addend;
  }
  return arguments;
}

Staging::Work Staging::work_for(const LinearLaunch& call) const {
  const kernels::LinearArguments& given = call.arguments;
  if (weight_.quant.quantises_x() && given.x_scales == nullptr) return Work::quantise;
  const bool starts_aligned =
      is_aligned(given.x) && (given.m == 1 || given.x_stride * layout_->spec().operand_bytes() % alignment == 0);
  const bool ends_aligned = weight_.k == space_.padded_k();
  return permutes_ || (needs_aligned_x_ && !(starts_aligned && ends_aligned)) ? Work::copy : Work::none;
}

void Staging::require_workspace(const LinearLaunch& call, Work work) const {
  const size_t needed = space_.bytes(call.arguments.m);
  if (call.workspace.size() >= needed && is_aligned(call.workspace.data())) return;
  const std::string cause = work == Work::quantise            ? "the layer quantises x"
                            : work == Work::arrange           ? "the layer rearranges x for the tensor cores"
                            : work == Work::keep_low_products ? "the layer has wide rows"
                            : permutes_
                                ? "the layer's pattern, permutation or group ids reorder x"
                                : fmt::format("the rows of x do not start and end at multiples of {} bytes", alignment);
  fail("{}, so this call needs a workspace of {} bytes, aligned to {}; it has {}", cause, needed, alignment,
       call.workspace.size());
}

}  // namespace nmgen
