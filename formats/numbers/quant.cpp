#include "formats/numbers/quant.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "formats/numbers/number_format.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr int default_group = 128;
constexpr int default_outliers = 32;

struct Preset {
  std::string_view name;
  Number weights;
  Number activations;

  Quant quant() const {
    const bool is_grouped = weights == Number::int4;
    return {.weights = weights,
            .activations = activations,
            .scales = is_grouped ? ScaleShape::group : ScaleShape::channel,
            .group = is_grouped ? default_group : 0,
            .zero_points = weights == Number::int4 && activations == Number::int8};
  }
};

constexpr std::array<Preset, 8> presets = {{{"none", Number::none, Number::none},
                                            {"w8a16-int8", Number::int8, Number::none},
                                            {"w8a16-fp8", Number::fp8, Number::none},
                                            {"w4a16", Number::int4, Number::none},
                                            {"w8a8-int8", Number::int8, Number::int8},
                                            {"w8a8-fp8", Number::fp8, Number::fp8},
                                            {"w4a8-int8", Number::int4, Number::int8},
                                            {"w4a8-fp8", Number::int4, Number::fp8}}};

/// Group scales are many, and are multiplied in the layer's dtype.
DType default_scale_dtype(const Quant& quant, DType dtype) {
  return quant.scales == ScaleShape::group && quant.activations == Number::none ? dtype : DType::fp32;
}

/// The number after the `=`, or 0.
int number_in(std::string_view option) {
  const std::string_view digits = option.substr(option.find('=') + 1);
  int number = 0;
  const char* end = digits.data() + digits.size();
  return std::from_chars(digits.data(), end, number).ptr == end ? number : 0;
}

/// Returns what the option decides, which no other may decide again.
std::string_view apply_option(std::string_view option, Quant& quant) {
  const auto shape = [&](ScaleShape scales, int group) {
    quant.scales = scales;
    quant.group = group;
    return "the shape of the scales";
  };
  if (option == "tensor") return shape(ScaleShape::tensor, 0);
  if (option == "channel") return shape(ScaleShape::channel, 0);
  if (option == "block") return shape(ScaleShape::block, Quant::block_size);
  if (option.starts_with("group=")) {
    const int group = number_in(option);
    if (group != 32 && group != 64 && group != 128) fail("a group has 32, 64 or 128 columns");
    return shape(ScaleShape::group, group);
  }
  if (option == "outliers" || option.starts_with("outliers=")) {
    quant.outliers = option == "outliers" ? default_outliers : number_in(option);
    if (quant.outliers < 1 || quant.outliers > Quant::max_outliers) {
      fail("outliers must be from 1 to {}", Quant::max_outliers);
    }
    return "outliers";
  }
  if (option.starts_with("scales=")) {
    quant.scale_dtype = parse_dtype(option.substr(option.find('=') + 1));
    return "scales";
  }
  if (option == "zero-points") {
    quant.zero_points = true;
  } else if (option == "group-ids") {
    quant.group_ids = true;
  } else if (option == "static") {
    quant.static_activations = true;
  } else {
    fail(
        "'{}' is not an option: use tensor, channel, group=N, block, zero-points, group-ids, static, outliers=N or "
        "scales=DTYPE",
        option);
  }
  return option;
}

void check_combination(const Quant& quant, DType dtype) {
  const bool is_weights_only = quant.activations == Number::none;
  const bool is_grouped = quant.scales == ScaleShape::group;
  if (!is_weights_only && dtype == DType::fp32)
    fail("quantised activations need a layer of fp16 or bf16, not fp32; convert it, as --dtype bf16 does");
  if (quant.has_two_levels() && !is_grouped) fail("w4a8 takes only group scales");
  if (!is_weights_only && !quant.has_two_levels() && is_grouped) fail("w8a8 takes no group scales");
  if (quant.scales == ScaleShape::block && quant.weights != Number::fp8) fail("block scales need fp8 weights");
  if (quant.zero_points && (quant.weights == Number::fp8 || quant.activations == Number::fp8)) {
    fail("fp8 takes no zero points");
  }
  if (quant.zero_points && !is_weights_only && !quant.has_two_levels()) fail("w8a8 takes no zero points");
  if (quant.group_ids && !(is_weights_only && is_grouped)) {
    fail("group-ids needs group scales, and activations that are not quantised");
  }
  if (quant.static_activations && is_weights_only) fail("static needs quantised activations");
  if (quant.outliers > 0 && is_weights_only) fail("outliers needs quantised activations");
}

}  // namespace

Quant Quant::parse(std::string_view text, DType dtype) {
  const std::string_view name = text.substr(0, text.find(','));
  const auto preset = std::ranges::find(presets, name, &Preset::name);
  if (preset == presets.end()) {
    fail("'{}' is not a quant: use none, w8a16-int8, w8a16-fp8, w4a16, w8a8-int8, w8a8-fp8, w4a8-int8 or w4a8-fp8",
         name);
  }
  return with_context(fmt::format("quant '{}'", text), [&] {
    Quant quant = preset->quant();
    if (quant.is_none() && text != name) fail("none takes no options");
    std::vector<std::string_view> decided;
    for (std::string_view rest = text.substr(name.size()); !rest.empty();) {
      const std::string_view option = rest.substr(1, rest.find(',', 1) - 1);
      rest.remove_prefix(1 + option.size());
      decided.push_back(apply_option(option, quant));
      if (std::ranges::count(decided, decided.back()) > 1) fail("it gives {} twice", decided.back());
    }
    if (std::ranges::count(decided, "scales") == 0) quant.scale_dtype = default_scale_dtype(quant, dtype);
    check_combination(quant, dtype);
    return quant;
  });
}

std::string Quant::text(DType dtype) const {
  const auto preset = std::ranges::find_if(
      presets, [&](const Preset& one) { return one.weights == weights && one.activations == activations; });
  if (preset == presets.end())
    fail("no quant has {} weights and {} activations", name_of(weights), name_of(activations));
  const Quant plain = preset->quant();
  std::string text(preset->name);
  if (scales != plain.scales || group != plain.group) {
    text += scales == ScaleShape::tensor    ? ",tensor"
            : scales == ScaleShape::channel ? ",channel"
            : scales == ScaleShape::block   ? ",block"
                                            : fmt::format(",group={}", group);
  }
  if (zero_points && !plain.zero_points) text += ",zero-points";
  if (group_ids) text += ",group-ids";
  if (static_activations) text += ",static";
  if (outliers > 0) text += outliers == default_outliers ? ",outliers" : fmt::format(",outliers={}", outliers);
  if (scale_dtype != default_scale_dtype(*this, dtype)) text += fmt::format(",scales={}", name_of(scale_dtype));
  return text;
}

}  // namespace nmgen
