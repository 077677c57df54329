#include "tools/cli/inspect.hpp"

#include <cmath>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "compress/detection.hpp"
#include "formats/graph/graph_file.hpp"
#include "tools/cli/expected_gain.hpp"
#include "tools/cli/graph_text.hpp"
#include "tools/cli/survey_text.hpp"
#include "tools/cli/terminal.hpp"

namespace nmgen {
namespace {

std::string survey_json(const ModelSurvey& survey) {
  using Json = nlohmann::ordered_json;
  Json layers = Json::array();
  const std::vector<SpeedUps> expected = expected_speed_ups(survey.layers);
  for (size_t index = 0; index < survey.layers.size(); ++index) {
    const LayerKind& layer = survey.layers[index];
    const WeightInfo& info = layer.info;
    Json speed_ups = Json::object();
    for (size_t batch = 0; batch < estimated_batches.size(); ++batch) {
      speed_ups[std::to_string(estimated_batches[batch])] = expected[index][batch];
    }
    layers.push_back({{"name", layer.name},
                      {"n", info.n},
                      {"k", info.k},
                      {"count", layer.count},
                      {"dtype", name_of(info.dtype)},
                      {"pattern", info.pattern.text()},
                      {"quant", info.quant.text(info.dtype)},
                      {"permuted", info.permuted},
                      {"dense_bytes", info.dense_bytes()},
                      {"stored_bytes", std::llround(layer.stored_bytes / static_cast<double>(layer.count))},
                      {"packed_bytes", info.packed_bytes()},
                      {"gains", gains_from_packing(info)},
                      {"expected_speed_up", speed_ups},
                      {"members", layer.members}});
  }
  Json skipped = Json::array();
  for (const auto& [name, shape, reason] : survey.skipped) {
    skipped.push_back({{"name", name}, {"n", shape.n}, {"k", shape.k}, {"reason", reason}});
  }
  Json near_fits = Json::array();
  for (const auto& [name, fit] : survey.near_fits) {
    near_fits.push_back({{"name", name},
                         {"pattern", fit.pattern.text()},
                         {"groups", fit.groups},
                         {"broken_groups", fit.broken_groups},
                         {"row", fit.row},
                         {"column", fit.column}});
  }
  return Json{{"layers", layers},
              {"skipped", skipped},
              {"near_fits", near_fits},
              {"forms", survey.forms},
              {"patterns_assumed", survey.patterns_assumed}}
             .dump(2) +
         '\n';
}

}  // namespace

void run_inspect(const InspectOptions& options) {
  if (is_graph_file(options.model.path)) {
    const HostGraph graph = read_graph(options.model.path, options.undirected, ProgressBar().callback());
    fmt::print("{}", options.json ? graph_json(graph) : graph_text(graph));
    return;
  }
  const ModelSurvey survey = survey_model(options.model, ProgressBar().callback());
  fmt::print("{}", options.json ? survey_json(survey) : survey_text(survey));
}

}  // namespace nmgen
