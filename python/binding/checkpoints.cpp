// Checkpoints that are not packed, which nmgen.load packs in memory a layer at a time.
#include <algorithm>

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "models/layers/selection.hpp"
#include "python/binding/binding.hpp"
#include "support/errors.hpp"

namespace nmgen::python {
namespace {

namespace fs = std::filesystem;

class SourceReader {
 public:
  SourceReader(const fs::path& path, const std::optional<std::string>& dtype)
      : choice_{.dtype = dtype ? std::optional(parse_dtype(*dtype)) : std::nullopt},
        checkpoint_(path),
        model_(checkpoint_, choice_.dtype) {
    for (const SourceLayer& layer : select_layers(model_, choice_, {}).layers) {
      if (!stays_as_it_is(layer.info)) layers_.emplace(layer.weight->name, layer);
    }
  }

  std::vector<LayerRecord> records() const {
    std::vector<LayerRecord> records;
    records.reserve(layers_.size());
    for (const auto& [name, layer] : layers_) records.push_back(layer.record());
    return records;
  }

  PackedWeight pack(const std::string& tensor) const { return layers_.at(tensor).compress().weight; }

  /// The tensors that are no layer's weight and are stored as they are, by their shard.
  std::map<fs::path, std::vector<std::string>> stored_tensors() const {
    std::map<fs::path, std::vector<std::string>> names;
    for (const SafetensorsFile& shard : checkpoint_.shards()) {
      for (const ModelTensor* tensor : model_.tensors_of(shard)) {
        if (tensor->form.empty() && !layers_.contains(tensor->name)) names[shard.path].push_back(tensor->name);
      }
    }
    return names;
  }

  /// The name, safetensors type and shape of each other tensor that is no layer's weight.
  auto encoded_tensors() const {
    std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>> tensors;
    for (const auto& [name, tensor] : model_.tensors()) {
      if (!tensor.form.empty() && !layers_.contains(name)) tensors.emplace_back(name, tensor.type, tensor.shape);
    }
    return tensors;
  }

  void decode(const std::string& name,
              const nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>& out) const {
    const SharedBytes values = model_.tensors().at(name).read();
    if (values.bytes.size() != out.size()) fail("{} has {} bytes, not {}", name, values.bytes.size(), out.size());
    std::copy_n(values.bytes.data(), out.size(), reinterpret_cast<std::byte*>(out.data()));
  }

 private:
  ModelChoice choice_;
  Checkpoint checkpoint_;
  SourceModel model_;
  std::map<std::string, SourceLayer> layers_;
};

}  // namespace

void bind_checkpoints(nb::module_& module) {
  nb::class_<SourceReader>(module, "SourceReader")
      .def(nb::init<const fs::path&, const std::optional<std::string>&>(), nb::arg(), nb::arg().none(), WithoutGil())
      .def("records", &SourceReader::records)
      .def("pack", &SourceReader::pack, WithoutGil())
      .def("stored_tensors", &SourceReader::stored_tensors)
      .def("encoded_tensors", &SourceReader::encoded_tensors)
      .def("decode", &SourceReader::decode, WithoutGil());
  module.def("is_packed", [](const fs::path& path) { return is_packed(Checkpoint(path)); });
}

}  // namespace nmgen::python
