#include "tools/cli/report.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "cache/database.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/line_chart.hpp"
#include "tools/cli/subject.hpp"
#include "tools/cli/terminal.hpp"
#include "tuner/database_upkeep.hpp"
#include "tuner/operations.hpp"

namespace nmgen {
namespace {

constexpr size_t rivals_shown = 4;

constexpr std::string_view page_start = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>nmgen report</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1, h2, p, li { overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; margin: 2.5rem 0 0; padding-top: 1rem; border-top: 1px solid #8886; }
small, .note { opacity: 0.7; font-weight: normal; }
.charts { display: flex; flex-wrap: wrap; gap: 1rem; }
figure { flex: 0 1 31rem; margin: 0; }
figcaption { font-weight: 600; }
figcaption span { font-weight: normal; margin-left: 0.5rem; }
svg text { font-size: 12px; fill: currentColor; opacity: 0.7; }
.grid { stroke: #8884; }
.reference { stroke: currentColor; stroke-dasharray: 4 3; }
.line0 { color: #2a78d6; }
.line1 { color: #d0661a; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; }
circle { fill: currentColor; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 0.7rem; text-align: right; vertical-align: top; white-space: nowrap; }
th { border-bottom: 1px solid #8886; }
.words { text-align: left; }
body > ul { columns: 26rem; }
summary { cursor: pointer; }
details ul { margin: 0.2rem 0 0.5rem; }
</style>
<h1>nmgen report</h1>
<p class="note">Times are in µs. The floor is the time that it takes just to read a layer's cold weights, so
only small batches can come near it. Open a winner to see its closest rivals. Their times are from a shorter heat, and
may be lower than the winner's in the final. Where x has 8 bits, nmgen's time beside its baselines includes quantising x,
while the winners' times and cuSPARSELt's do not.</p>
)";

/// The problems that differ only in their batch, on one GPU.
struct Layer {
  std::string gpu;
  std::string title;
  std::set<std::string> names;
  std::map<int64_t, Timing> timings;              ///< The newest for each m.
  std::map<int64_t, std::vector<Trial>> podiums;  ///< By bucket, which is zero for attention.
};

class ReportedLayers {
 public:
  explicit ReportedLayers(const Contents& contents) {
    for (const Timing& timing : contents.timings) {  // The newest comes last.
      if (timing.m < 1 || timing.nmgen <= 0) continue;
      Layer& layer = *place_of(timing.gpu, timing.problem).first;
      layer.timings[timing.m] = timing;
      layer.names.insert(timing.layer);
    }
    for (std::vector<Trial>& podium : podiums(contents.trials, rivals_shown)) {
      const auto [layer, bucket] = place_of(podium.front().gpu, podium.front().problem);
      layer->podiums[bucket] = std::move(podium);
    }
  }

  std::map<std::string, Layer, decltype(&natural_less)> by_heading{natural_less};

 private:
  std::pair<Layer*, int64_t> place_of(const std::string& gpu, const std::string& key) {
    const std::optional<LinearProblem> problem = LinearProblem::of_key(key);
    const std::string title =
        !problem ? key
                 : weight_text(problem->weight, problem->gated) + (problem->fp32 == Fp32Products::exact  ? " exact"
                                                                   : problem->fp32 == Fp32Products::fast ? " fast"
                                                                                                         : "");
    Layer& layer = by_heading.try_emplace(gpu + '\n' + title, Layer{gpu, title}).first->second;
    return {&layer, problem ? problem->batch : 0};
  }
};

std::string charts_of(const Layer& layer) {
  LineChart speed_up{"Speed-up over", "×", 1, {{"cuBLAS"}, {"cuSPARSELt"}}};
  LineChart floor{"Share of the floor's speed", "%", 100, {{"nmgen"}}};
  for (const auto& [m, timing] : layer.timings) {
    if (timing.cublas > 0) speed_up.lines[0].values[m] = timing.cublas / timing.nmgen;
    if (timing.cusparselt > 0) speed_up.lines[1].values[m] = timing.cusparselt / timing.nmgen;
    floor.lines[0].values[m] = 100 * timing.floor / timing.nmgen;
  }
  return fmt::format("<div class=\"charts\">{}{}</div>\n", speed_up.html(), floor.html());
}

std::string table_of(std::string_view titles, std::string_view rows) {
  return fmt::format("<div class=\"table\"><table>\n<tr>{}\n{}</table></div>\n", titles, rows);
}

std::string timings_table(const Layer& layer) {
  std::string rows;
  for (const auto& [m, timing] : layer.timings) {
    rows += fmt::format("<tr><td>{}<td>{:.1f}", m, timing.nmgen);
    for (const double baseline : {timing.cublas, timing.cusparselt}) {
      rows += baseline > 0 ? fmt::format("<td>{:.1f}<td>{:.2f}×", baseline, baseline / timing.nmgen) : "<td>–<td>–";
    }
    rows += fmt::format("<td>{:.1f}<td>{:.0f}%\n", timing.floor, 100 * timing.floor / timing.nmgen);
  }
  return table_of("<th>m<th>nmgen<th>cuBLAS<th>speed-up<th>cuSPARSELt<th>speed-up<th>floor<th>of floor", rows);
}

std::string candidate_html(const Trial& trial) {
  return fmt::format("<b>{}</b> {}", escaped(trial.family), escaped(trial.tiling));
}

std::string winners_table(const Layer& layer) {
  std::string rows;
  for (const auto& [bucket, podium] : layer.podiums) {
    std::string rivals;
    for (const Trial& rival : std::span(podium).subspan(1)) {
      rivals += fmt::format("<li>{:.2f} µs, {}", rival.microseconds, candidate_html(rival));
    }
    rows += fmt::format("<tr><td>{}<td>{:.2f}<td class=\"words\"><details><summary>{}</summary><ul>{}</ul></details>\n",
                        bucket > 0 ? std::to_string(bucket) : "–", podium.front().microseconds,
                        candidate_html(podium.front()), rivals.empty() ? "<li>No other was timed." : rivals);
  }
  return table_of("<th>bucket<th>µs<th class=\"words\">winner", rows);
}

std::string section_of(const Layer& layer) {
  const auto note = [](std::string_view text) { return fmt::format("<p class=\"note\">{}</p>\n", escaped(text)); };
  std::string html;
  if (!layer.timings.empty()) {
    html += note(fmt::to_string(fmt::join(layer.names, "; "))) + charts_of(layer) + timings_table(layer);
  } else if (!layer.podiums.contains(0)) {
    html += note("Not timed beside its baselines: run nmgen bench.");
  }
  return html + (layer.podiums.empty() ? note("Not tuned in this database: run nmgen tune.") : winners_table(layer));
}

}  // namespace

void run_report(const ReportOptions& options) {
  const std::filesystem::path path = required_database_path(options.database);
  const ReportedLayers layers(Database(path, Database::Access::read).contents());
  if (layers.by_heading.empty()) fail("{} has nothing to report: run `nmgen tune` or `nmgen bench`", path.string());

  refuse_to_replace_results(options.output);

  std::string links;
  std::string sections;
  for (int index = 0; const auto& [heading, layer] : layers.by_heading) {
    const std::string title = fmt::format("{} <small>{}</small>", escaped(layer.title), escaped(layer.gpu));
    links += fmt::format("<li><a href=\"#layer{}\">{}</a>\n", ++index, title);
    sections += fmt::format("<h2 id=\"layer{}\">{}</h2>\n{}", index, title, section_of(layer));
  }
  write_text(options.output, fmt::format("{}<ul>\n{}</ul>\n{}</html>\n", page_start, links, sections), path);
  fmt::print("Wrote {}.\n", options.output.string());
}

}  // namespace nmgen
