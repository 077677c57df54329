// Reads checkpoints a layer at a time, packed or not, and helps to write packed ones.
#include <algorithm>
#include <set>

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "models/checkpoint/config.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "models/import/forms.hpp"
#include "models/layers/selection.hpp"
#include "python/binding/binding.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/parallel.hpp"

namespace nmgen::python {
namespace {

namespace fs = std::filesystem;

class SourceReader {
 public:
  SourceReader(const fs::path& path, const std::optional<std::string>& dtype)
      : choice_{.dtype = dtype ? std::optional(parse_dtype(*dtype)) : std::nullopt},
        checkpoint_(path),
        model_(checkpoint_, choice_.dtype) {
    LayerSelection selection = select_layers(model_, choice_, {});
    skip_dense_layers(selection);
    for (const SourceLayer& layer : selection.layers) {
      layers_.emplace(layer.weight->name, layer);
      holders_.insert(layer.holder());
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
        if (tensor->form.empty() && !holders_.contains(tensor->name)) names[shard.path].push_back(tensor->name);
      }
    }
    return names;
  }

  /// The name, safetensors type and shape of each other tensor that is no layer's weight.
  auto encoded_tensors() const {
    std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>> tensors;
    for (const auto& [name, tensor] : model_.tensors()) {
      if (!tensor.form.empty() && !holders_.contains(name)) tensors.emplace_back(name, tensor.type, tensor.shape);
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
  std::set<std::string> holders_;
};

std::vector<const Tensor*> ordinary_tensors(const PackedReader& reader) {
  std::vector<const Tensor*> ordinary;
  for (const PackedShard& shard : reader.shards())
    ordinary.insert(ordinary.end(), shard.ordinary.begin(), shard.ordinary.end());
  return ordinary;
}

/// Each layer is verified when it is read.
void verify_ordinary(const PackedReader& reader) {
  const std::vector<const Tensor*> ordinary = ordinary_tensors(reader);
  parallel_for(std::ssize(ordinary), [&](int64_t i) { reader.verify(*ordinary[i]); });
}

void open_packed(PackedReader* place, const fs::path& path) {
  PackedReader reader(path);
  ModelTensors others;
  for (const Tensor* tensor : ordinary_tensors(reader)) others.emplace(tensor->name, ModelTensor{*tensor});
  with_context(path.string(), [&] { refuse_stray_parts(others); });
  new (place) PackedReader(std::move(reader));
}

std::vector<LayerRecord> packed_records(const PackedReader& reader) {
  std::vector<LayerRecord> records;
  for (const PackedShard& shard : reader.shards())
    records.insert(records.end(), shard.header.layers.begin(), shard.header.layers.end());
  return records;
}

std::map<fs::path, std::vector<std::string>> ordinary_names(const PackedReader& reader) {
  std::map<fs::path, std::vector<std::string>> names;
  for (const PackedShard& shard : reader.shards()) {
    std::vector<std::string>& own = names[shard.file->path];
    for (const Tensor* tensor : shard.ordinary) own.push_back(tensor->name);
  }
  return names;
}

/// Its bytes are the file's own pages, which are let go of with its last copy, but for an unstructured weight's values.
PackedWeight mapped_weight(const PackedReader& reader, const LayerRecord& record) {
  PackedWeight weight = reader.verified_weight(layer_name_of(record.tensor));
  for (const WeightPart& part : record.parts()) {
    const Tensor& tensor = *reader.checkpoint().find(part.name);
    SharedBytes& own = weight.*part.bytes;
    const std::shared_ptr<const void> pages(tensor.bytes.data(), [tensor](const void*) { tensor.release(); });
    if (own.bytes.data() == tensor.bytes.data()) own.owner = pages;
  }
  return weight;
}

Metadata packed_metadata(const std::vector<LayerRecord>& layers) { return to_metadata({layers, {{"format", "pt"}}}); }

void write_folder(const fs::path& destination, const std::function<void(fs::path)>& write) {
  const StagedOutput output(destination, StagedOutput::Kind::folder, {});
  write(output.path());
  output.commit();
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  nb::class_<LayerRecord>(module, "LayerRecord")
      .def(nb::init<std::string, WeightInfo, std::string, bool, std::string, bool>(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg("stack") = "", nb::arg("interleaved") = false)
      .def_ro("tensor", &LayerRecord::tensor)
      .def_ro("info", &LayerRecord::info)
      .def_ro("transposed", &LayerRecord::transposed)
      .def_ro("bias", &LayerRecord::bias)
      .def_ro("stack", &LayerRecord::stack)
      .def_ro("interleaved", &LayerRecord::interleaved);
  nb::class_<PackedReader>(module, "PackedReader")
      .def("__init__", open_packed, WithoutGil())
      .def("verify_ordinary", verify_ordinary, WithoutGil())
      .def("records", packed_records)
      .def("weight", mapped_weight, WithoutGil())
      .def("stored_tensors", ordinary_names);
  nb::class_<SourceReader>(module, "SourceReader")
      .def(nb::init<const fs::path&, const std::optional<std::string>&>(), nb::arg(), nb::arg().none(), WithoutGil())
      .def("records", &SourceReader::records)
      .def("pack", &SourceReader::pack, WithoutGil())
      .def("stored_tensors", &SourceReader::stored_tensors)
      .def("encoded_tensors", &SourceReader::encoded_tensors)
      .def("decode", &SourceReader::decode, WithoutGil());
  module.def("is_packed", [](const fs::path& path) { return is_packed(Checkpoint(path)); });
  module.def("stacks_among", stacks_among);
  module.def("packed_metadata", packed_metadata);
  module.def("add_checksums", add_checksums, WithoutGil());
  module.def("is_vacant", is_vacant);
  module.def("write_folder", write_folder);
  module.def("restrict_like", restrict_like);
  module.attr("PACKED_QUANT_METHOD") = std::string(packed_quant_method);
  module.attr("PACKED_FILE_PREFIX") = std::string(packed_file_prefix);
  module.attr("NO_DENSE_WEIGHTS") = std::string(no_dense_weights);
}

}  // namespace nmgen::python
