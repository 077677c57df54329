#include "models/layers/selection.hpp"

#include <set>

#include "formats/weight/unstructured.hpp"
#include "models/layers/experts.hpp"
#include "models/layers/head.hpp"
#include "models/layers/names.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

SourceLayer as_layer(const SourceModel& model, const ModelTensor& tensor, const std::string& name) {
  SourceLayer layer{name, &tensor};
  layer.bias = model.find(layer.name + ".bias");
  layer.info.n = tensor.shape[tensor.is_conv1d ? 1 : 0];
  layer.info.k = tensor.shape[tensor.is_conv1d ? 0 : 1];
  return layer;
}

/// Why the matrix cannot be a layer at all, or nothing.
std::string obstacle(const SourceModel& model, const SourceLayer& layer) {
  if (!layer.weight->dtype()) return fmt::format("its type is {}", layer.weight->type);
  if (layer.info.n == 0 || layer.info.k == 0) return "empty";
  if (layer.name.ends_with("_proj_bias")) return "the biases of stacked experts";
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
  const std::optional<std::string> quant = choice.quant_of(layer.name);
  if (codes == nullptr || quant == "none") return choice.applied_to(info, layer.name);
  info = codes->info();
  info.pattern = choice.pattern.value_or(Pattern{});
  if (quant) info.quant = with_context(layer.name, [&] { return codes->quant_like(*quant); });
  return info;
}

/// Puts it in the place of whatever the selection has under its name.
void add_head(LayerSelection& selection, const SourceModel& model, const Reasons& reasons, const ModelChoice& choice) {
  std::vector<std::string> matrices;
  matrices.reserve(reasons.size());
  for (const auto& [name, reason] : reasons) matrices.push_back(name);
  const Head head = find_head(matrices, model.checkpoint().config_path());
  SourceLayer layer = as_layer(model, *model.find(head.tensor), head.layer);
  if (const std::string reason = obstacle(model, layer); !reason.empty()) {
    fail("cannot quantise {}: {}", head.layer, reason);
  }
  layer.info = chosen_info(layer, choice.for_head());
  layer.is_head = true;
  std::erase_if(selection.layers, [&](const SourceLayer& other) { return other.name == head.layer; });
  std::erase_if(selection.skipped, [&](const SkippedMatrix& other) { return other.name == head.layer; });
  selection.layers.push_back(std::move(layer));
}

/// A stack is packed whole or not at all.
void skip_whole_stacks(Reasons& reasons, const SourceModel& model) {
  std::set<std::string> mixtures;
  for (const auto& [name, tensor] : model.stacked_layers()) {
    if (!reasons.at(name).empty()) mixtures.insert(expert_place(name).value().mixture);
  }
  for (const auto& [name, tensor] : model.stacked_layers()) {
    if (reasons.at(name).empty() && mixtures.contains(expert_place(name).value().mixture))
      reasons[name] = "stacked with experts that are skipped";
  }
}

/// They are no layers, but most of a model's size, so the report must have them.
std::vector<SkippedMatrix> unknown_stacks(const SourceModel& model) {
  std::set<std::string> known;
  for (const auto& [name, tensor] : model.stacked_layers()) known.insert(tensor.in_stack->stack);
  std::vector<SkippedMatrix> stacks;
  for (const auto& [name, tensor] : model.tensors()) {
    if (tensor.shape.size() != 3 || tensor.size_in_bytes() == 0 || known.contains(name)) continue;
    if (!mentions_any(name, {"experts.", "moe.", "input_linear.", "output_linear."})) continue;
    stacks.push_back({layer_name_of(name),
                      {tensor.shape[0] * tensor.shape[1], tensor.shape[2]},
                      "experts that are stacked in an unknown way"});
  }
  return stacks;
}

DenseRows non_zeros_of(const SourceLayer& layer) {
  return layer.codes() != nullptr ? layer.codes()->non_zeros() : layer.rows();
}

bool fits(const SourceLayer& layer, const Pattern& pattern) {
  if (layer.info.pattern == pattern) return true;
  DenseRows rows = non_zeros_of(layer);
  rows.info.pattern = pattern;
  if (pattern.is_unstructured) return count_non_zeros(rows) <= rows.info.n * room_per_row(rows.info);
  try {
    pack_rows(rows.slice(0, rows.info.n), occupied_blocks);
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// An expert drops the zero points and group ids that it can do without, unless another needs them.
void share_quants(std::vector<SourceLayer>& layers) {
  for (const std::vector<SourceLayer*>& members : projections_among(layers)) {
    const auto widened = [&](Quant quant) {
      for (const SourceLayer* other : members) {
        quant.zero_points |= other->info.quant.zero_points;
        quant.group_ids |= other->info.quant.group_ids;
      }
      return quant;
    };
    const Quant shared = widened(members.front()->info.quant);
    if (std::ranges::any_of(members, [&](const SourceLayer* one) { return widened(one->info.quant) != shared; }))
      continue;
    for (SourceLayer* layer : members) layer->info.quant = shared;
  }
}

/// They take the densest of their patterns, or else none.
void share_patterns(std::vector<SourceLayer>& layers) {
  for (const std::vector<SourceLayer*>& members : projections_among(layers)) {
    const auto bytes = [](const SourceLayer* layer) { return layer->info.packed_bytes(); };
    Pattern pattern = std::ranges::max(members, {}, bytes)->info.pattern;
    const auto fits_it = [&](const SourceLayer* layer) { return fits(*layer, pattern); };
    if (!pattern.is_dense() && !std::ranges::all_of(members, fits_it)) pattern = {};
    for (SourceLayer* layer : members) layer->info.pattern = pattern;
  }
}

void detect_patterns(std::vector<SourceLayer>& layers, const Progress& progress) {
  StepCounter counter{progress, "Finding patterns", std::ssize(layers)};
  for (SourceLayer& layer : layers) {
    DenseRows rows = non_zeros_of(layer);
    layer.info.pattern = rows.info.pattern = detect_pattern(rows, layer.info.dtype, layer.info.quant);
    layer.near_fit = find_near_fit(rows);
    layer.weight->release();
    counter.advance();
  }
  share_patterns(layers);
}

void find_shares_of_zeros(std::vector<SourceLayer>& layers, const Progress& progress) {
  StepCounter counter{progress, "Counting zeros", std::ssize(layers)};
  for (SourceLayer& layer : layers) {
    layer.info.pattern = unstructured_with(count_non_zeros(non_zeros_of(layer)), layer.info.n * layer.info.k);
    layer.weight->release();
    counter.advance();
  }
  share_patterns(layers);
}

}  // namespace

std::optional<std::string> ModelChoice::quant_of(const std::string& layer) const {
  const QuantRule* rule = deciding_rule(quant_rules, layer);
  return rule != nullptr ? rule->value : quant;
}

void ModelChoice::check_quant_rules(const std::map<std::string, WeightInfo>& chosen) const {
  std::vector<std::string> names;
  names.reserve(chosen.size());
  for (const auto& [name, info] : chosen) names.push_back(name);
  chosen_quants(quant_rules, names, "--quant");

  std::map<ExpertPlace::Projection, std::string> firsts;
  for (const auto& [name, info] : chosen) {
    const auto place = expert_place(name);
    if (!place) continue;
    const std::string& first = firsts.try_emplace(place->projection(), name).first->second;
    const WeightInfo& other = chosen.at(first);
    if (info.quant == other.quant || quant_of(name) == quant_of(first)) continue;
    fail(
        "--quant makes {} {} and {} {}, but one kernel runs them; give one quant to all gates and up projections of a "
        "mixture, and one to its down projections",
        first, other.quant.text(other.dtype), name, info.quant.text(info.dtype));
  }
}

WeightInfo ModelChoice::applied_to(const WeightInfo& own, const std::string& layer) const {
  WeightInfo info{own.n, own.k, dtype.value_or(own.dtype), pattern.value_or(own.pattern)};
  const std::string text = quant_of(layer).value_or(own.quant.text(own.dtype));
  info.quant = with_context(layer, [&] { return Quant::parse(text, info.dtype); });
  info.permuted = own.permuted;
  return info;
}

ModelChoice ModelChoice::for_head() const {
  const Quant parsed = Quant::parse(head.value(), DType::bf16);  // Every quant suits this dtype.
  if (parsed.is_none() || parsed.static_activations) {
    fail("the head takes a quant that is not static, such as w4a16 or w8a16-int8, and not '{}'", *head);
  }
  return {.pattern = Pattern{}, .dtype = dtype, .quant = head};
}

void add_usual_reasons(Reasons& reasons, bool has_config) {
  for (auto& [tensor, reason] : reasons) {
    const std::string name = layer_name_of(tensor);
    // Beside an `up`, a `gate` is half of a gated MLP and no router.
    const bool gates_mlp = name.ends_with("gate") && reasons.contains(name.substr(0, name.size() - 4) + "up.weight");
    if (const std::string_view role = special_role(name); !role.empty() && !gates_mlp) {
      reason = role;
    } else if (has_config && name == tensor) {
      reason = "not a linear layer";
    } else if (has_config && std::ranges::none_of(name_parts(name), is_number)) {  // Blocks are a numbered list.
      reason = "outside the model's blocks";
    }
  }
}

void apply_globs(Reasons& reasons, const ModelChoice& choice, GlobOptionNames names) {
  // Returns whether the glob names any.
  const auto give_reason = [&](const std::string& glob, std::string_view given) {
    bool matched = false;
    for (auto& [tensor, reason] : reasons) {
      if (!names_layer(glob, layer_name_of(tensor))) continue;
      reason = given;
      matched = true;
    }
    return matched;
  };
  for (auto& [tensor, reason] : reasons) {
    if (!choice.only.empty() && reason.empty()) reason = fmt::format("not named by {}", names.only);
  }
  for (const std::string& glob : choice.only) {
    if (!give_reason(glob, "")) fail("{} '{}' matches no layer; {}", names.only, glob, glob_advice);
  }
  for (const std::string& glob : choice.skip) {
    if (give_reason(glob, fmt::format("named by {}", names.skip))) continue;
    warn(fmt::format("{} '{}' matches no layer; {}", names.skip, glob, glob_advice));
  }
}

DenseRows SourceLayer::rows() const {
  const WeightInfo source{info.n, info.k, source_dtype()};
  if (weight->is_conv1d && weight->codes == nullptr) {
    return {SharedBytes::own(transpose(weight->read().bytes, info.k, info.n, source.dtype)), source, weight->name};
  }
  return {weight->decode ? SharedBytes{} : weight->read(), source, weight->name, 0, weight->decode};
}

LayerRecord SourceLayer::record() const {
  LayerRecord record = weight->in_stack != nullptr ? *weight->in_stack : LayerRecord{.transposed = weight->is_conv1d};
  record.tensor = is_untied() ? name + ".weight" : weight->name;
  record.info = info;
  if (bias != nullptr) record.bias = bias->name;
  return record;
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
  Reasons reasons;
  for (const auto& [name, tensor] : model.tensors()) {
    if (tensor.shape.size() == 2) reasons[name] = "";
  }
  for (const auto& [name, tensor] : model.stacked_layers()) reasons[name] = "";
  add_usual_reasons(reasons, /*has_config=*/!model.model_type().empty());
  apply_globs(reasons, choice);
  skip_whole_stacks(reasons, model);

  LayerSelection selection{.skipped = unknown_stacks(model)};
  std::map<std::string, WeightInfo> chosen;
  for (auto& [name, reason] : reasons) {
    const ModelTensor& tensor = *model.find(name);
    SourceLayer layer = as_layer(model, tensor, layer_name_of(name));
    if (reason.empty()) reason = obstacle(model, layer);
    if (reason.empty()) {
      chosen[layer.name] = layer.info = chosen_info(layer, choice);
      selection.layers.push_back(std::move(layer));
    } else {
      if (!tensor.form.empty()) reason += fmt::format("; decoded from {}", tensor.form);
      selection.skipped.push_back({layer.name, {layer.info.n, layer.info.k}, reason});
    }
  }
  choice.check_quant_rules(chosen);
  share_quants(selection.layers);
  std::ranges::sort(selection.layers, natural_less, &SourceLayer::name);
  std::ranges::sort(selection.skipped, natural_less, &SkippedMatrix::name);
  if (!choice.pattern) detect_patterns(selection.layers, progress);
  if (choice.pattern == any_unstructured) find_shares_of_zeros(selection.layers, progress);
  if (choice.head) add_head(selection, model, reasons, choice);
  for (const SourceLayer& layer : selection.layers) {
    if (!stays_as_it_is(layer.info)) model.require_no_other_parts(layer.name);
  }
  return selection;
}

std::vector<std::vector<SourceLayer*>> projections_among(std::vector<SourceLayer>& layers) {
  std::map<ExpertPlace::Projection, size_t> indices;
  std::vector<std::vector<SourceLayer*>> projections;
  for (SourceLayer& layer : layers) {
    const auto place = expert_place(layer.name);
    if (!place) continue;
    const auto [found, is_new] = indices.try_emplace(place->projection(), projections.size());
    (is_new ? projections.emplace_back() : projections[found->second]).push_back(&layer);
  }
  return projections;
}

void skip_dense_layers(LayerSelection& selection) {
  const auto unit_of = [](const SourceLayer& layer) {
    return expert_place(layer.name).value_or(ExpertPlace{layer.name}).mixture;
  };
  std::set<std::string> gaining;
  for (const SourceLayer& layer : selection.layers) {
    if (!stays_as_it_is(layer.info)) gaining.insert(unit_of(layer));
  }
  const auto is_dense = [&](const SourceLayer& layer) { return !gaining.contains(unit_of(layer)); };
  for (const SourceLayer& layer : selection.layers) {
    if (is_dense(layer))
      selection.skipped.push_back({layer.name, {layer.info.n, layer.info.k}, "dense, so it gains nothing"});
  }
  std::erase_if(selection.layers, is_dense);
}

}  // namespace nmgen
