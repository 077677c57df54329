// Weights on the host. Their bytes come and go as flat uint8 tensors.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "compress/activations.hpp"
#include "compress/compress.hpp"
#include "compress/permutation_search.hpp"
#include "compress/pruning.hpp"
#include "formats/weight/check.hpp"
#include "formats/weight/codes.hpp"
#include "formats/weight/conversion.hpp"
#include "formats/weight/packed_weight.hpp"
#include "formats/weight/slicing.hpp"
#include "formats/weight/unstructured.hpp"
#include "generator/linear/problem.hpp"
#include "generator/linear/staging.hpp"
#include "generator/linear/unsqueezing.hpp"
#include "layouts/expert_stack.hpp"
#include "python/binding/binding.hpp"
#include "support/errors.hpp"

namespace nmgen::python {
namespace {

using BytesIn = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using BytesOut = nb::ndarray<nb::pytorch, uint8_t, nb::ndim<1>>;
using Pair = std::pair<int64_t, int64_t>;

std::span<const std::byte> span_of(const BytesIn& tensor, int64_t expected, std::string_view name) {
  const std::span bytes(tensor.data(), tensor.size());
  if (std::ssize(bytes) != expected) fail("{} has {} bytes, but must have {}", name, bytes.size(), expected);
  return std::as_bytes(bytes);
}

/// The tensor shares the bytes, which must be in a vector and not in a read-only file.
BytesOut tensor_of(const SharedBytes& shared) {
  const nb::gil_scoped_acquire gil;
  const nb::capsule owner(new SharedBytes(shared), [](void* held) noexcept { delete static_cast<SharedBytes*>(held); });
  return {const_cast<std::byte*>(shared.bytes.data()), {shared.bytes.size()}, owner};
}

void construct_info(WeightInfo* place, int64_t n, int64_t k, std::string_view dtype, std::string_view pattern,
                    std::string_view quant, bool permuted) {
  const WeightInfo info{
      n, k, parse_dtype(dtype), Pattern::parse(pattern), Quant::parse(quant, parse_dtype(dtype)), permuted};
  require_valid_shape(info);
  if (permuted) require_permutable(info.quant);
  new (place) WeightInfo(info);
}

/// The name, safetensors type and shape of each.
auto describe_parts(const WeightInfo& info) {
  std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>> parts;
  for (const WeightPart& part : stored_parts_of(info)) parts.emplace_back(part.name, part.type, part.shape);
  return parts;
}

DenseRows rows_of(const BytesIn& dense, const WeightInfo& info, std::string_view name) {
  return {{span_of(dense, info.dense_bytes(), name)}, info, name};
}

using OptionalText = std::optional<std::string_view>;

/// `info` gives the matrix's shape and dtype.
void construct_options(CompressOptions* place, const WeightInfo& info, std::string_view name,
                       const Permutation& permutation, OptionalText prune_to, OptionalText pattern, OptionalText dtype,
                       std::string_view quant, std::optional<float> input_scale) {
  CompressOptions options{.permutation = permutation, .input_scale = input_scale};
  Permutation sorted = permutation;
  std::ranges::sort(sorted);
  if (!sorted.empty() && sorted != identity_permutation(info.k)) {
    fail("the permutation of {} must name each of its {} columns once", name, info.k);
  }
  if (prune_to) options.prune = Pattern::parse(*prune_to);
  if (pattern) options.pattern = Pattern::parse(*pattern);
  options.dtype = dtype ? parse_dtype(*dtype) : info.dtype;
  options.quant = Quant::parse(quant, *options.dtype);
  new (place) CompressOptions(std::move(options));
}

/// With what pruning removed, and the relative loss of quantising.
auto compressed(const BytesIn& dense, const WeightInfo& info, std::string_view name, CompressOptions options,
                const std::optional<BytesIn>& scores) {
  if (scores) options.scores = rows_of(*scores, {info.n, info.k, DType::fp32}, name);
  const Compressed result = compress(rows_of(dense, info, name), options);
  return std::tuple(result.weight, result.pruning, result.quantising.relative());
}

/// The permutation, and what pruning keeps of each matrix without it and with it.
auto search(const std::vector<std::tuple<BytesIn, WeightInfo, std::string>>& matrices) {
  std::vector<DenseRows> weights;
  weights.reserve(matrices.size());
  for (const auto& [dense, info, name] : matrices) weights.push_back(rows_of(dense, info, name));
  FoundPermutation found = search_permutation(weights);
  std::vector<std::pair<double, double>> kept;
  kept.reserve(found.kept.size());
  for (const auto& [unpermuted, permuted] : found.kept) kept.emplace_back(unpermuted, permuted);
  return std::pair(std::move(found.permutation), std::move(kept));
}

/// [n, k] bytes: 1 for each weight that is stored, even if it is zero. An unstructured weight stores no zeros.
BytesOut mask_of(const PackedWeight& weight) {
  const WeightInfo& info = weight.info;
  std::vector<std::byte> mask(info.n * info.k);
  for_each_decoded_row(weight, [&](int64_t row, const DecodedRow& stored) {
    for (size_t i = 0; i < stored.columns.size(); ++i) {
      const bool is_kept = !info.pattern.is_unstructured || stored.values[i] != 0;
      mask[row * info.k + callers_column(weight, stored.columns[i])] = static_cast<std::byte>(is_kept);
    }
  });
  return tensor_of(SharedBytes::own(std::move(mask)));
}

/// The most rows of x that need no workspace if they are aligned.
int64_t most_unstaged_rows(const WeightInfo& info) {
  const auto layout = Layout::of({info});
  if (StagingSpace(*layout).is_always_used()) return 0;
  return layout->unsqueezed() != nullptr ? largest_squeezed_batch : std::numeric_limits<int64_t>::max();
}

PackedWeight of_parts(const std::vector<BytesIn>& tensors, const WeightInfo& info, std::string_view name) {
  PackedWeight weight{info};
  for (size_t index = 0; const WeightPart& part : stored_parts_of(info)) {
    weight.*part.bytes = SharedBytes::copy_of(span_of(tensors.at(index++), part.size_in_bytes(), name));
  }
  return from_stored(std::move(weight), name);
}

std::vector<BytesOut> tensors_of(const PackedWeight& given) {
  const PackedWeight weight = to_stored(given, "the weight");
  std::vector<BytesOut> tensors;
  for (const WeightPart& part : parts_of(weight.info)) tensors.push_back(tensor_of(weight.*part.bytes));
  return tensors;
}

PackedWeight read_checked(const Layout& layout, const BytesIn& bytes, const WeightInfo& info) {
  constexpr std::string_view name = "the layer's buffer";
  PackedWeight weight = layout.read(span_of(bytes, layout.bytes(), name), info);
  check_weight(weight, name);
  return weight;
}

PackedWeight of_layout(const BytesIn& bytes, const WeightInfo& info, bool gated) {
  return read_checked(*Layout::of({.weight = info, .gated = gated}), bytes, info);
}

/// That of each expert in a stack.
class ExpertLayout {
 public:
  ExpertLayout(const WeightInfo& info, bool gated) : info_(info), stack_(info, gated) {}

  int64_t bytes() const { return stack_.layout()->bytes(); }
  int64_t stride() const { return stack_.stride(); }
  WeightInfo stored() const { return stack_.layout()->spec().weight; }
  PackedWeight read(const BytesIn& from) const { return read_checked(*stack_.layout(), from, info_); }
  BytesOut write(const PackedWeight& weight) const {
    return tensor_of(SharedBytes::own(stack_.layout()->write(weight)));
  }

 private:
  WeightInfo info_;
  ExpertStack stack_;
};

BytesOut layout_of(const PackedWeight& weight, bool gated) {
  return tensor_of(SharedBytes::own(Layout::of({.weight = weight.info, .gated = gated})->write(weight)));
}

BytesOut dense_of(const PackedWeight& weight) { return tensor_of(SharedBytes::own(unpack_weight(weight))); }

/// Of a quantised weight, in fp32 whatever its dtype.
BytesOut decoded(PackedWeight weight) {
  if (weight.info.quant.is_none()) fail("the weight is not quantised");
  weight.info.dtype = DType::fp32;
  return dense_of(weight);
}

/// What the layer multiplies in place of `x`. Both are fp32.
BytesOut rounded_input(const PackedWeight& weight, const BytesIn& bytes) {
  const WeightInfo& info = weight.info;
  const std::vector<float> x = to_floats(std::as_bytes(std::span(bytes.data(), bytes.size())), DType::fp32);
  const auto [codes, scales, outliers] = quantise_activations(x, info.k, info.quant, input_scale_of(weight));
  std::vector<float> rounded = to_floats(codes, info.quant.activations);
  for (int64_t row = 0; row < std::ssize(scales); ++row) {
    const int64_t first = row * info.k;
    for (int64_t i = first; i < first + info.k; ++i) rounded[i] *= scales[row];
    for (const int32_t column : outliers) rounded[first + column] = x[first + column];
  }
  return tensor_of(SharedBytes::own(from_floats(rounded, DType::fp32)));
}

PackedWeight converted(const PackedWeight& weight, std::string_view dtype, std::string_view name) {
  return convert_weight(weight, parse_dtype(dtype), name);
}

PackedWeight sliced(const PackedWeight& weight, Pair rows, Pair columns) {
  return slice_weight(weight, {rows.first, rows.second}, {columns.first, columns.second});
}

/// Its rows, its columns, and the first row that is used.
auto shard_of(const WeightInfo& info, Pair rows, Pair columns) {
  const WeightShard shard = covering_shard(info, {rows.first, rows.second}, {columns.first, columns.second});
  return std::tuple(Pair(shard.rows.first, shard.rows.end), Pair(shard.columns.first, shard.columns.end),
                    shard.first_used_row);
}

}  // namespace

void bind_weights(nb::module_& module) {
  nb::class_<NumberFormat>(module, "NumberFormat")
      .def_ro("tensor_type", &NumberFormat::tensor_type)
      .def_ro("largest", &NumberFormat::largest);
  module.def("number_formats", [] {
    std::map<std::string_view, NumberFormat> formats;
    for (const NumberFormat& format : number_formats()) formats[format.name] = format;
    return formats;
  });

  using Info = const WeightInfo&;
  nb::class_<WeightInfo>(module, "WeightInfo")
      .def("__init__", construct_info, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("permuted") = false)
      .def_ro("n", &WeightInfo::n)
      .def_ro("k", &WeightInfo::k)
      .def_ro("permuted", &WeightInfo::permuted)
      .def_prop_ro("dtype", [](Info info) { return name_of(info.dtype); })
      .def_prop_ro("pattern", [](Info info) { return info.pattern.text(); })
      .def_prop_ro("pattern_sizes",
                   [](Info info) {
                     const Pattern& own = info.pattern;
                     return std::tuple(own.keep, own.group, own.grain_rows, own.grain_columns);
                   })
      .def_prop_ro("quant", [](Info info) { return info.quant.text(info.dtype); })
      .def_prop_ro("activations", [](Info info) { return name_of(info.quant.activations); })
      .def_prop_ro("is_static", [](Info info) { return info.quant.static_activations; })
      .def_prop_ro("most_unstaged_rows", most_unstaged_rows)
      .def_prop_ro("outliers", [](Info info) { return info.quant.outliers; })
      .def_prop_ro("parts", describe_parts)
      .def_prop_ro("ties_rows", ties_rows)
      .def_prop_ro("has_wide_rows", [](Info info) { return info.quant.has_wide_rows(); })
      .def("covering_shard", shard_of)
      .def("with_room_for",
           [](WeightInfo info, Info other) {
             info.pattern = stacked_pattern(info.pattern, other.pattern);
             return info;
           })
      .def_prop_ro("input_scale_offset", [](Info info) { return Layout::of({info})->scales().x_scale_offset(); })
      .def_prop_ro("layout_bytes", [](Info info) { return Layout::of({info})->bytes(); });

  nb::class_<PackedWeight>(module, "PackedWeight")
      .def_static("of_parts", of_parts, WithoutGil())
      .def_static("of_layout", of_layout, nb::arg(), nb::arg(), nb::arg("gated") = false, WithoutGil())
      .def_static(
          "stacked", [](const std::vector<PackedWeight>& weights) { return stack_weights(weights); }, WithoutGil())
      .def_prop_ro("info", [](const PackedWeight& weight) { return weight.info; })
      .def_prop_ro("permutation", permutation_of)
      .def("parts", tensors_of)
      .def("mask", mask_of, WithoutGil())
      .def("layout", layout_of, nb::arg("gated") = false, WithoutGil())
      .def("dense", dense_of, WithoutGil())
      .def("decoded", decoded, WithoutGil())
      .def("rounded_input", rounded_input, WithoutGil())
      .def("converted", converted, WithoutGil())
      .def("with_row_scales", with_row_scales)
      .def("sliced", sliced, WithoutGil())
      .def("unstacked", unstack_weight, WithoutGil());

  nb::class_<ExpertLayout>(module, "ExpertLayout")
      .def(nb::init<const WeightInfo&, bool>())
      .def_prop_ro("bytes", &ExpertLayout::bytes)
      .def_prop_ro("stride", &ExpertLayout::stride)
      .def_prop_ro("stored", &ExpertLayout::stored)
      .def("read", &ExpertLayout::read, WithoutGil())
      .def("write", &ExpertLayout::write, WithoutGil());

  nb::class_<PruneLoss>(module, "PruneLoss")
      .def(nb::init<>())
      .def_static("of_sums",
                  [](double error_squares, double weight_squares, int64_t non_zeros, int64_t removed) {
                    return PruneLoss{{error_squares, weight_squares}, non_zeros, removed};
                  })
      .def_prop_ro("sums",
                   [](const PruneLoss& loss) {
                     return std::tuple(loss.error_squares, loss.weight_squares, loss.non_zeros, loss.removed);
                   })
      .def("add", &PruneLoss::add)
      .def_prop_ro("share_removed", &PruneLoss::share_removed)
      .def_prop_ro("error", [](const PruneLoss& loss) { return loss.relative(); });
  module.attr("LARGE_PRUNING_ERROR") = PruneLoss::large_error;

  nb::class_<CompressOptions>(module, "CompressOptions")
      .def("__init__", construct_options, nb::arg(), nb::arg(), nb::arg("permutation") = Permutation{},
           nb::arg("prune") = nb::none(), nb::arg("pattern") = nb::none(), nb::arg("dtype") = nb::none(),
           nb::arg("quant") = "none", nb::arg("input_scale") = nb::none());
  module.def("compress", compressed, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
  module.def("search_permutation", search, WithoutGil());
  module.attr("OUTLIER_THRESHOLD") = outlier_threshold;
}

}  // namespace nmgen::python
