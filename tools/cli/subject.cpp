#include "tools/cli/subject.hpp"

#include <algorithm>
#include <iterator>
#include <set>

#include "formats/graph/graph_file.hpp"
#include "support/errors.hpp"
#include "tools/cli/terminal.hpp"

namespace nmgen {
namespace {

std::vector<LayerKind> layers_under_each(ModelChoice model, std::span<const Pattern> patterns) {
  if (patterns.empty()) return model_layers(model, ProgressBar().callback());
  std::vector<LayerKind> layers;
  for (const Pattern& pattern : patterns) {
    model.pattern = pattern;
    std::ranges::move(model_layers(model), std::back_inserter(layers));
  }
  return layers;
}

}  // namespace

std::unique_ptr<Subject> subject_of(const ProblemOptions& options) {
  if (options.top_k.slots > 0) return top_k_subject(options);
  if (options.masks.is_chosen) return masks_subject(options);
  return is_graph_file(options.model.path) ? graph_subject(options) : layers_subject(options);
}

std::vector<int> ProblemOptions::buckets() const {
  if (batches.empty()) return {batch_buckets.begin(), batch_buckets.end()};
  std::set<int> chosen;
  for (const int64_t m : batches) chosen.insert(bucket_of(m));
  return {chosen.begin(), chosen.end()};
}

std::vector<LayerKind> ProblemOptions::distinct_layers() const {
  std::vector<LayerKind> distinct;
  for (LayerKind& kind : layers_under_each(model, patterns)) {
    if (kind.epilogue == Epilogue{}) kind.epilogue = epilogue;
    if (experts.count > 0) kind.experts = experts.spec(kind.info, epilogue.activation);
    with_context(kind.name, [&] {  // Refuses a bad one before any work is done.
      if (kind.info.permuted) require_permutable(kind.info.quant);
      spec(kind).require_valid();
    });
    const auto same = std::ranges::find_if(distinct, [&](const LayerKind& other) {
      return other.info == kind.info && other.epilogue == kind.epilogue && other.experts == kind.experts;
    });
    if (same == distinct.end()) {
      distinct.push_back(std::move(kind));
    } else {
      if (same->name != kind.name) same->name += ", " + kind.name;
      same->count += kind.count;
      same->members.insert(same->members.end(), kind.members.begin(), kind.members.end());
      same->sources.insert(same->sources.end(), kind.sources.begin(), kind.sources.end());
    }
  }
  const auto is_fp32 = [](const LayerKind& kind) { return kind.info.dtype == DType::fp32; };
  if (fp32 != Fp32Products::accurate && std::ranges::none_of(distinct, is_fp32)) {
    warn(fmt::format("--{}-fp32 changes nothing, since no layer is fp32; --dtype fp32 makes them so",
                     fp32 == Fp32Products::exact ? "exact" : "fast"));
  }
  return distinct;
}

std::string weight_text(const WeightInfo& weight, bool gated) {
  const std::string quant = weight.quant.is_none() ? "" : ' ' + weight.quant.text(weight.dtype);
  return fmt::format("{}x{} {} {}{}{}{}", weight.n, weight.k, weight.pattern.text(), name_of(weight.dtype), quant,
                     weight.permuted ? " permuted" : "", gated ? " gated" : "");
}

}  // namespace nmgen
