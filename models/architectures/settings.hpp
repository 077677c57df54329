// A `config.json`, as a model's code reads it. A setting that is missing or of the wrong type is an error.
#pragma once

#include <functional>

#include <nlohmann/json_fwd.hpp>

#include "models/architectures/architectures.hpp"
#include "support/text.hpp"

namespace nmgen::parts {

/// It points into its JSON.
class Settings {
 public:
  Settings(const nlohmann::json& json, std::string source, Presets presets = {});

  /// A nested config, from which transformers may leave out whatever equals its preset.
  Settings part(const std::string& key, Presets presets = {}) const;

  /// Those of one block, with what `per_layer_config` overrides.
  Settings block(int64_t index) const;
  int64_t index() const { return index_; }

  const nlohmann::json& operator[](const std::string& key) const;
  bool has(const std::string& key) const;

  /// The first of several spellings that it has, or else the first.
  std::string spelling(Words keys) const;

  bool flag(const std::string& key, bool usual = false) const;
  std::string word(const std::string& key) const;
  double ratio(const std::string& key) const;
  int64_t size(const std::string& key, int64_t limit = Shape::max_size) const;

  /// `derived` stands in for a size that is null, or that is left out and has no preset.
  int64_t size_or(const std::string& key, int64_t derived) const;

  /// A size that may be zero, as null is.
  int64_t count(const std::string& key) const;

  /// Of a list or a text that has an entry for each block: the length, and this block's entry, as text or as settings.
  int64_t entries(const std::string& key) const;
  std::string entry(const std::string& key, Words known) const;
  Settings entry(const std::string& key) const;

  /// Whether a list of numbers has this one.
  bool lists(const std::string& key, int64_t number) const;

  [[noreturn]] void refuse(const std::string& key, std::string_view complaint) const;

  /// The layers of each of `count` blocks, under the names `list.0.`, `list.1.` and so on.
  Layers numbered(std::string_view list, int64_t count, const std::function<Layers(const Settings&)>& layers_of) const;
  Layers repeated(std::string_view list, int64_t count, const Layers& layers) const;

 private:
  const nlohmann::json& holder(const std::string& key) const;
  bool takes_preset(const std::string& key) const;
  void require_entry(const std::string& key) const;

  const nlohmann::json* json_;
  const nlohmann::json* overrides_;
  std::string source_;
  Presets presets_;
  int64_t index_ = 0;
};

}  // namespace nmgen::parts
