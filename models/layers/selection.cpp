#include "models/layers/selection.hpp"

#include <fnmatch.h>

#include "models/layers/names.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

SourceLayer as_layer(const SourceModel& model, const ModelTensor& tensor) {
  SourceLayer layer{layer_name_of(tensor.name), &tensor};
  layer.bias = model.find(layer.name + ".bias");
  layer.transposed = model.is_conv1d(layer.name);
  layer.info.n = tensor.shape[layer.transposed ? 1 : 0];
  layer.info.k = tensor.shape[layer.transposed ? 0 : 1];
  return layer;
}

/// Why the matrix cannot be a layer at all, or nothing.
std::string obstacle(const SourceModel& model, const SourceLayer& layer) {
  if (!layer.weight->dtype()) return fmt::format("its type is {}", layer.weight->type);
  if (layer.info.n == 0 || layer.info.k == 0) return "empty";
  if (layer.bias != nullptr && (!layer.bias->dtype() || layer.bias->shape != std::vector{layer.info.n})) {
    return fmt::format("its bias, {}, does not fit", layer.bias->describe());
  }
  if (layer.name == layer.weight->name && model.find(layer.name + ".weight") != nullptr) {
    return "another layer has its name";
  }
  return {};
}

WeightInfo chosen_info(const SourceLayer& layer, const ModelChoice& choice) {
  WeightInfo info{layer.info.n, layer.info.k, layer.source_dtype()};
  if (std::max(info.n, info.k) > Shape::max_size) {
    fail("{} is {}x{}, and the limit for a side is {}; leave it out with --skip", layer.name, info.n, info.k,
         Shape::max_size);
  }
  const CodedMatrix* codes = layer.weight->codes.get();
  if (codes == nullptr || choice.quant == "none") return choice.applied_to(info, layer.name);
  info = codes->info();
  info.pattern = choice.pattern.value_or(Pattern{});
  if (choice.quant) info.quant = with_context(layer.name, [&] { return codes->quant_like(*choice.quant); });
  return info;
}

void detect_patterns(std::vector<SourceLayer>& layers, const Progress& progress) {
  StepCounter counter{progress, "Finding patterns", std::ssize(layers)};
  for (SourceLayer& layer : layers) {
    DenseRows rows = layer.codes() != nullptr ? layer.codes()->non_zeros() : layer.rows();
    layer.info.pattern = rows.info.pattern = detect_pattern(rows, layer.info.dtype, layer.info.quant);
    layer.near_fit = find_near_fit(rows);
    layer.weight->release();
    counter.advance();
  }
}

}  // namespace

WeightInfo ModelChoice::applied_to(const WeightInfo& own, std::string_view layer) const {
  WeightInfo info{own.n, own.k, dtype.value_or(own.dtype), pattern.value_or(own.pattern)};
  info.quant = with_context(layer, [&] { return Quant::parse(quant.value_or(own.quant.text(own.dtype)), info.dtype); });
  info.permuted = own.permuted;
  return info;
}

bool names_layer(const std::string& glob, const std::string& layer) {
  return fnmatch(glob.c_str(), layer.c_str(), 0) == 0 || fnmatch(glob.c_str(), (layer + ".weight").c_str(), 0) == 0;
}

bool LayerFilter::matches(const std::vector<std::string>& globs, const std::string& name) {
  bool matched = false;
  for (const std::string& glob : globs) {
    if (names_layer(glob, name)) {
      matched_globs_.insert(glob);
      matched = true;
    }
  }
  return matched;
}

std::string LayerFilter::reason_to_skip(const std::string& name, std::string_view usual_reason) {
  const bool named_by_only = matches(choice_.only, name);
  if (matches(choice_.skip, name)) return fmt::format("named by {}", names_.skip);
  if (named_by_only) return {};
  if (choice_.only.empty() || !usual_reason.empty()) return std::string(usual_reason);
  return fmt::format("not named by {}", names_.only);
}

void LayerFilter::check_globs() const {
  for (const std::string& glob : choice_.only) {
    if (!matched_globs_.contains(glob)) fail("{} '{}' matches no layer; {}", names_.only, glob, glob_advice);
  }
  for (const std::string& glob : choice_.skip) {
    if (!matched_globs_.contains(glob)) {
      warn(fmt::format("{} '{}' matches no layer; {}", names_.skip, glob, glob_advice));
    }
  }
}

PruneRule PruneRule::parse(std::string_view text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) return {Pattern::parse(text)};
  if (equals == 0) fail("'{}' has no glob: write GLOB=PATTERN, as in '*.mlp.*=2:4'", text);
  return {Pattern::parse(text.substr(equals + 1)), std::string(text.substr(0, equals))};
}

std::map<std::string, Pattern> prune_patterns(std::vector<PruneRule> rules, const std::vector<std::string>& layers,
                                              GlobOptionNames names) {
  std::stable_partition(rules.begin(), rules.end(), [](const PruneRule& rule) { return rule.is_default(); });
  std::vector<const PruneRule*> deciders(layers.size());
  for (const PruneRule& rule : rules) {
    for (size_t i = 0; i < layers.size(); ++i) {
      if (names_layer(rule.glob, layers[i])) deciders[i] = &rule;
    }
    if (!rule.is_default() && std::ranges::count(deciders, &rule) == 0) {
      fail("{} '{}' matches no selected layer; {}", names.prune, rule.glob, glob_advice);
    }
  }
  for (const PruneRule& rule : rules) {
    if (rule.is_default() || std::ranges::count(deciders, &rule) > 0) continue;
    warn(
        fmt::format("{} '{}' decides no layer, since the last glob that matches a layer wins", names.prune, rule.glob));
  }
  std::map<std::string, Pattern> patterns;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (deciders[i] != nullptr && !deciders[i]->pattern.is_dense()) patterns[layers[i]] = deciders[i]->pattern;
  }
  return patterns;
}

std::string_view usual_reason(const std::string& tensor, bool has_config,
                              const std::function<bool(const std::string&)>& has_tensor) {
  const std::string name = layer_name_of(tensor);
  // Beside an `up`, a `gate` is half of a gated MLP and no router.
  const bool gates_mlp = name.ends_with("gate") && has_tensor(name.substr(0, name.size() - 4) + "up.weight");
  if (const std::string_view role = special_role(name); !role.empty() && !gates_mlp) return role;
  if (has_config && name == tensor) return "not a linear layer";
  if (has_config && !is_inside_block(name)) return "outside the model's blocks";
  return {};
}

DenseRows SourceLayer::rows() const {
  const WeightInfo source{info.n, info.k, source_dtype()};
  if (transposed)
    return {SharedBytes::own(transpose(weight->read().bytes, info.k, info.n, source.dtype)), source, weight->name};
  return {weight->decode ? SharedBytes{} : weight->read(), source, weight->name, 0, weight->decode};
}

Compressed SourceLayer::compress(CompressOptions options, const WriteSlab& write) const {
  options.pattern = info.pattern;
  options.dtype = info.dtype;
  options.quant = info.quant;
  Compressed result = codes() != nullptr ? codes()->compress(options, write) : nmgen::compress(rows(), options, write);
  weight->release();
  return result;
}

LayerSelection select_layers(const SourceModel& model, const ModelChoice& choice, const Progress& progress) {
  const auto has_tensor = [&](const std::string& name) { return model.find(name) != nullptr; };
  LayerFilter filter(choice);
  LayerSelection selection;
  for (const auto& [name, tensor] : model.tensors()) {
    if (tensor.shape.size() != 2) continue;
    SourceLayer layer = as_layer(model, tensor);
    std::string reason = filter.reason_to_skip(layer.name, usual_reason(name, !model.model_type().empty(), has_tensor));
    if (reason.empty()) reason = obstacle(model, layer);
    if (reason.empty()) {
      layer.info = chosen_info(layer, choice);
      selection.layers.push_back(std::move(layer));
    } else {
      if (!tensor.form.empty()) reason += fmt::format("; decoded from {}", tensor.form);
      selection.skipped.push_back({layer.name, {layer.info.n, layer.info.k}, reason});
    }
  }
  filter.check_globs();
  std::ranges::sort(selection.layers, natural_less, &SourceLayer::name);
  std::ranges::sort(selection.skipped, natural_less, &SkippedMatrix::name);
  if (!choice.pattern) detect_patterns(selection.layers, progress);
  for (const SourceLayer& layer : selection.layers) {
    if (!stays_as_it_is(layer.info)) model.require_no_other_parts(layer.name);
  }
  return selection;
}

}  // namespace nmgen
