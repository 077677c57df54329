#include "tools/problems.hpp"

#include <algorithm>
#include <set>

#include "formats/errors.hpp"
#include "formats/graph_file.hpp"
#include "tools/progress_bar.hpp"

namespace nmgen {

bool ProblemOptions::is_graph() const { return is_graph_file(model.path); }

std::vector<int> ProblemOptions::buckets() const {
  if (batches.empty()) return {batch_buckets.begin(), batch_buckets.end()};
  std::set<int> chosen;
  for (const int64_t m : batches) chosen.insert(batch_buckets[bucket_index(m)]);
  return {chosen.begin(), chosen.end()};
}

std::vector<LayerKind> ProblemOptions::distinct_layers() const {
  ProgressBar bar;
  std::vector<LayerKind> distinct;
  for (LayerKind& kind : model_layers(model, bar.callback())) {
    with_context(kind.name, [&] { return problem(kind.info, 1); });  // Refuses a bad one before any work is done.
    const auto same = std::ranges::find(distinct, kind.info, &LayerKind::info);
    if (same == distinct.end()) {
      distinct.push_back(std::move(kind));
    } else {
      same->count += kind.count;
      same->members.insert(same->members.end(), kind.members.begin(), kind.members.end());
    }
  }
  return distinct;
}

std::string weight_text(const WeightInfo& weight) {
  const std::string quant = weight.quant.is_none() ? "" : ' ' + weight.quant.text(weight.dtype);
  return fmt::format("{}x{} {} {}{}", weight.n, weight.k, weight.pattern.text(), name_of(weight.dtype), quant);
}

}  // namespace nmgen
