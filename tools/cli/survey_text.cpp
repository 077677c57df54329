#include "tools/cli/survey_text.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "compress/detection.hpp"
#include "tools/cli/expected_gain.hpp"
#include "tools/cli/terminal.hpp"

namespace nmgen {
namespace {

constexpr auto right = Table::Align::right;

std::string gain_text(const WeightInfo& info, const SpeedUps& speed_ups) {
  if (stays_as_it_is(info)) return "gains nothing: too few zeros";
  if (!gains_from_packing(info)) return "gains nothing: under 15% smaller";
  return fmt::format("{:.2f}x smaller, {:.1f}x the speed",
                     static_cast<double>(info.dense_bytes()) / static_cast<double>(info.packed_bytes()),
                     fmt::join(speed_ups, "x / "));
}

std::string pattern_and_quant(const WeightInfo& info) {
  const std::string pattern = info.pattern.text() + (info.permuted ? " permuted" : "");
  return info.quant.is_none() ? pattern : pattern + ' ' + info.quant.text(info.dtype);
}

std::string layers_text(const std::vector<LayerKind>& layers) {
  if (layers.empty()) return "No layer is selected.\n";
  const bool has_quant =
      std::ranges::any_of(layers, [](const LayerKind& layer) { return !layer.info.quant.is_none(); });
  Table table({{"layer"},
               {"count", right},
               {"n", right},
               {"k", right},
               {"dtype"},
               {has_quant ? "pattern, quant" : "pattern"},
               {"now", right},
               {"packed", right},
               {"beside dense"}});
  int64_t count = 0;
  double stored_total = 0;
  double packed_total = 0;
  const std::vector<SpeedUps> speed_ups = expected_speed_ups(layers);
  for (size_t index = 0; const LayerKind& layer : layers) {
    const WeightInfo& info = layer.info;
    const double packed = static_cast<double>(layer.count) * static_cast<double>(info.packed_bytes());
    table.add_row({layer.name, std::to_string(layer.count), std::to_string(info.n), std::to_string(info.k),
                   std::string(name_of(info.dtype)), pattern_and_quant(info), size_text(layer.stored_bytes),
                   size_text(packed), gain_text(info, speed_ups[index++])});
    count += layer.count;
    stored_total += layer.stored_bytes;
    packed_total += packed;
  }
  table.add_row({"total", std::to_string(count), "", "", "", "", size_text(stored_total), size_text(packed_total)});
  if (std::ranges::none_of(layers, gains_from_packing, &LayerKind::info)) return table.text();
  return fmt::format("{}\nSpeeds are estimates for an H100, at {} rows of x; `nmgen bench` measures them.\n",
                     table.text(), fmt::join(estimated_batches, " / "));
}

std::string near_fits_text(const std::vector<NearFitLayer>& layers) {
  constexpr size_t most_listed = 20;
  Table table({{"nearly fits"}, {"pattern"}, {"broken groups", right}, {"the first"}});
  for (const auto& [name, fit] : std::span(layers).first(std::min(layers.size(), most_listed))) {
    table.add_row({name, fit.pattern.text(), fmt::format("{} of {}", fit.broken_groups, fit.groups),
                   fmt::format("row {}, columns {} to {}, with {} non-zeros", fit.row, fit.column,
                               fit.column + fit.pattern.group - 1, fit.non_zeros)});
  }
  const std::string rest =
      layers.size() > most_listed ? fmt::format("and {} more, which --json lists\n", layers.size() - most_listed) : "";
  return fmt::format("{}{}`nmgen pack --prune {}` removes the smallest weights of such groups.\n", table.text(), rest,
                     layers.front().fit.pattern.text());
}

std::string skipped_text(const std::vector<SkippedMatrix>& skipped) {
  Table table({{"skipped"}, {"n", right}, {"k", right}, {"reason"}});
  for (const auto& [name, shape, reason] : skipped) {
    table.add_row({name, std::to_string(shape.n), std::to_string(shape.k), reason});
  }
  return table.text();
}

}  // namespace

std::string survey_text(const ModelSurvey& survey) {
  std::string text = layers_text(survey.layers);
  if (!survey.forms.empty()) text += fmt::format("\nThe weights are stored as {}.\n", fmt::join(survey.forms, " and "));
  if (survey.patterns_assumed) text += "\nThe pattern is assumed, not read from weights.\n";
  if (!survey.near_fits.empty()) text += '\n' + near_fits_text(survey.near_fits);
  if (!survey.skipped.empty()) text += '\n' + skipped_text(survey.skipped);
  return text;
}

}  // namespace nmgen
