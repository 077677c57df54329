#include "tools/bench_report.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "formats/json.hpp"
#include "generator/linear/weight_layout.hpp"
#include "tools/problems.hpp"
#include "tools/quantities.hpp"
#include "tools/table.hpp"

namespace nmgen {
namespace {

/// Nothing unless every row has that time.
template <class Time>
std::optional<double> geometric_mean(const std::vector<Measurement>& rows, Time Measurement::*time) {
  double sum = 0;
  for (const Measurement& row : rows) {
    const std::optional<double> microseconds = row.*time;
    if (!microseconds) return std::nullopt;
    sum += std::log(*microseconds);
  }
  return std::exp(sum / static_cast<double>(rows.size()));
}

std::map<int64_t, Measurement> means_by_batch(const std::vector<BenchRow>& rows) {
  std::map<int64_t, std::vector<Measurement>> batches;
  for (const BenchRow& row : rows) batches[row.m].push_back(row.measured);
  std::map<int64_t, Measurement> means;
  for (const auto& [m, measured] : batches) {
    means[m] = {.nmgen = *geometric_mean(measured, &Measurement::nmgen),
                .whole_call = *geometric_mean(measured, &Measurement::whole_call),
                .serial = *geometric_mean(measured, &Measurement::serial),
                .floor = *geometric_mean(measured, &Measurement::floor),
                .cublas = geometric_mean(measured, &Measurement::cublas),
                .cublas_8bit = geometric_mean(measured, &Measurement::cublas_8bit),
                .cusparselt = geometric_mean(measured, &Measurement::cusparselt)};
  }
  return means;
}

std::vector<std::string> cells_of(std::string label, int64_t m, const Measurement& measured, bool quantises_x) {
  const auto time = [](double microseconds) { return fmt::format("{:.1f}", microseconds); };
  std::vector<std::string> cells = {
      std::move(label),      std::to_string(m),    time(measured.nmgen),
      time(measured.serial), time(measured.floor), fmt::format("{:.0f}%", 100 * measured.floor / measured.nmgen)};
  if (quantises_x) cells.push_back(time(measured.whole_call));
  std::vector peers = {measured.cublas, measured.cusparselt};
  if (quantises_x) peers.push_back(measured.cublas_8bit);
  for (const std::optional<double>& peer : peers) {
    cells.push_back(peer ? time(*peer) : "-");
    cells.push_back(peer ? fmt::format("{:.2f}x", *peer / measured.nmgen) : "-");
  }
  return cells;
}

Json times_of(int64_t m, const Measurement& measured) {
  const auto or_null = [](std::optional<double> time) { return time ? Json(*time) : Json(); };
  return {{"m", m},
          {"nmgen_us", measured.nmgen},
          {"whole_call_us", measured.whole_call},
          {"serial_us", measured.serial},
          {"floor_us", measured.floor},
          {"cublas_us", or_null(measured.cublas)},
          {"cublas_8bit_us", or_null(measured.cublas_8bit)},
          {"cusparselt_us", or_null(measured.cusparselt)}};
}

/// Says why the slower rows are slower.
std::string advice(const std::vector<BenchRow>& rows) {
  const auto is_untuned = [](const BenchRow& row) { return row.measured.plan.source == PlanSource::cost_model; };
  const auto loses_on_cuda_cores = [](const BenchRow& row) {
    return !is_in_atoms(row.weight) && row.measured.cublas && *row.measured.cublas < row.measured.nmgen;
  };
  std::string text;
  if (std::ranges::any_of(rows, is_untuned)) {
    text += "Untuned rows run the cost model's choice: `nmgen tune` finds a better one.\n";
  }
  if (std::ranges::any_of(rows, loses_on_cuda_cores)) {
    text += "Layers that the tensor cores cannot take gain only at small m.\n";
  }
  return text;
}

}  // namespace

std::string source_text(PlanSource source) {
  return source == PlanSource::user_database ? "tuned" : source == PlanSource::shipped_database ? "shipped" : "untuned";
}

std::string BenchReport::text() const {
  constexpr auto right = Table::Align::right;
  const bool quantises_x =
      std::ranges::any_of(rows, [](const BenchRow& row) { return row.weight.quant.activations != Number::none; });
  std::vector<Table::Column> columns = {{"layer"}};
  for (const char* title : {"m", "nmgen", "serial", "floor", "of floor"}) columns.push_back({title, right});
  if (quantises_x) columns.push_back({"whole call", right});
  for (const char* title : {"cuBLAS", "gain", "cuSPARSELt", "gain"}) columns.push_back({title, right});
  if (quantises_x) columns.insert(columns.end(), {{"8-bit cuBLAS", right}, {"gain", right}});
  columns.push_back({"error", right});
  columns.push_back({"plan"});
  Table table(std::move(columns));
  for (const BenchRow& row : rows) {
    std::vector<std::string> cells = cells_of(weight_text(row.weight), row.m, row.measured, quantises_x);
    cells.push_back(fmt::format("{:.1e}", row.measured.verdict.relative_error));
    cells.push_back(fmt::format("{}, {}", row.measured.plan.family, source_text(row.measured.plan.source)));
    table.add_row(std::move(cells));
  }
  if (const auto means = means_by_batch(rows); means.size() < rows.size()) {
    for (const auto& [m, mean] : means) table.add_row(cells_of("geometric mean", m, mean, quantises_x));
  }
  std::string text = fmt::format("{}, {}. Times are in µs, on {} weights.\n\n{}\n", gpu, software,
                                 warm ? "warm" : "cold", table.text());
  if (quantises_x) {
    text += "Where x has 8 bits, nmgen, cuSPARSELt and 8-bit cuBLAS are given its codes; the whole call makes them.\n";
  }
  if (has_epilogue) text += "Only nmgen's times include the activation and gate: the peers run a bare product.\n";
  if (verification) {
    text += fmt::format("{} matched the reference with their own weights; the largest error is {:.1e}.\n",
                        counted(verification->layers, "layer"), verification->largest_error);
  }
  return text + advice(rows);
}

std::string BenchReport::json() const {
  Json report = {{"gpu", gpu}, {"software", software}, {"warm", warm}, {"has_epilogue", has_epilogue}};
  for (const BenchRow& row : rows) {
    Json result = times_of(row.m, row.measured);
    result.update({{"n", row.weight.n},
                   {"k", row.weight.k},
                   {"count", row.layers},
                   {"pattern", row.weight.pattern.text()},
                   {"dtype", name_of(row.weight.dtype)},
                   {"quant", row.weight.quant.text(row.weight.dtype)},
                   {"family", row.measured.plan.family},
                   {"tiling", row.measured.plan.tiling},
                   {"source", source_text(row.measured.plan.source)},
                   {"error", row.measured.verdict.relative_error}});
    report["results"].push_back(std::move(result));
  }
  for (const auto& [m, mean] : means_by_batch(rows)) report["means"].push_back(times_of(m, mean));
  if (verification) report["verified"] = {{"layers", verification->layers}, {"error", verification->largest_error}};
  return report.dump(2) + "\n";
}

}  // namespace nmgen
