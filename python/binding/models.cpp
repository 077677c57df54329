// Which layers of a model are converted, and the packed model's files.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "formats/weight/linear_spec.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "models/import/forms.hpp"
#include "models/layers/fusion.hpp"
#include "models/layers/selection.hpp"
#include "python/binding/binding.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace nmgen::python {
namespace {

namespace fs = std::filesystem;

constexpr GlobOptionNames argument_names{.only = "`only`", .skip = "`skip`", .prune = "`prune`"};

/// `reasons` has every matrix, with any reason that its name does not reveal.
Reasons reasons_to_skip(Reasons reasons, bool has_config, const std::vector<std::string>& only,
                        const std::vector<std::string>& skip) {
  add_usual_reasons(reasons, has_config);
  apply_globs(reasons, {.only = only, .skip = skip}, argument_names);
  return reasons;
}

/// `given` has globs and patterns. The result leaves out the layers that are not pruned.
std::map<std::string, std::string> patterns_by_layer(const std::vector<std::pair<std::string, std::string>>& given,
                                                     const std::vector<std::string>& layers) {
  std::vector<PruneRule> rules;
  rules.reserve(given.size());
  for (const auto& [glob, pattern] : given) rules.push_back({Pattern::parse(pattern), glob});
  std::map<std::string, std::string> patterns;
  for (const auto& [layer, pattern] : prune_patterns(rules, layers, argument_names)) patterns[layer] = pattern.text();
  return patterns;
}

using Infos = std::map<std::string, WeightInfo>;

std::vector<ModelLayer> layers_of(const Infos& infos) {
  std::vector<ModelLayer> layers;
  layers.reserve(infos.size());
  for (const auto& [name, info] : infos) layers.push_back({name, info});
  return layers;
}

/// For each kernel: the names of its layers, its activation, and whether it is gated.
auto fused(const Infos& infos, const ConfigTexts& config, std::optional<bool> fuse) {
  std::vector<std::tuple<std::vector<std::string>, std::string_view, bool>> kernels;
  for (const ModelLayer& layer : fuse_layers(layers_of(infos), config, fuse)) {
    kernels.emplace_back(layer.sources, name_of(layer.epilogue.activation), layer.epilogue.gated);
  }
  return kernels;
}

/// The layers in each shard, checked against their tensors' types and shapes. Every tensor's checksum is verified.
std::map<fs::path, std::vector<LayerRecord>> read_records(const fs::path& path) {
  const PackedReader reader(path);
  ModelTensors others;
  std::map<fs::path, std::vector<LayerRecord>> records;
  for (const PackedShard& shard : reader.shards()) {
    reader.verify(shard);
    records[shard.file->path] = shard.header.layers;
    for (const Tensor* tensor : shard.ordinary) others.emplace(tensor->name, ModelTensor{*tensor});
  }
  with_context(path.string(), [&] { refuse_stray_parts(others); });
  return records;
}

Metadata packed_metadata(const std::vector<LayerRecord>& layers) { return to_metadata({layers, {{"format", "pt"}}}); }

/// The packed files that `write` leaves there gain checksums.
void write_folder(const fs::path& destination, const std::function<void(fs::path)>& write) {
  const StagedOutput output(destination, StagedOutput::Kind::folder, {});
  write(output.path());
  const std::vector<fs::path> files(fs::recursive_directory_iterator(output.path()), {});
  for (const fs::path& file : files) {
    if (file.extension() == ".safetensors") add_checksums(file);
  }
  output.commit();
}

}  // namespace

void bind_models(nb::module_& module) {
  nb::class_<LayerRecord>(module, "LayerRecord")
      .def(nb::init<std::string, WeightInfo, std::string, bool>())
      .def_ro("tensor", &LayerRecord::tensor)
      .def_ro("info", &LayerRecord::info)
      .def_ro("transposed", &LayerRecord::transposed);
  module.def("reasons_to_skip", reasons_to_skip);
  module.def("prune_patterns", patterns_by_layer);
  module.def("permutation_sharers", [](const Infos& infos) { return permutation_sharers(layers_of(infos)); });
  module.def("fuse_layers", fused, nb::arg(), nb::arg(), nb::arg().none());
  module.def("read_records", read_records, WithoutGil());
  module.def("packed_metadata", packed_metadata);
  module.def("write_folder", write_folder);
  module.attr("PACKED_QUANT_METHOD") = packed_quant_method;
  module.attr("PACKED_FILE_PREFIX") = std::string(packed_file_prefix);
}

}  // namespace nmgen::python
