#include "models/architectures/settings.hpp"

#include <fmt/ranges.h>

#include "support/errors.hpp"
#include "support/json.hpp"

namespace nmgen::parts {

Settings::Settings(const Json& json, std::string source, Presets presets)
    : json_(&json), overrides_(&json), source_(std::move(source)), presets_(std::move(presets)) {}

Settings Settings::part(const std::string& key, Presets presets) const {
  if (!(*this)[key].is_object()) refuse(key, "must be an object");
  Settings inner((*this)[key], fmt::format("{}: {}", source_, key), std::move(presets));
  inner.index_ = index_;
  return inner;
}

Settings Settings::block(int64_t index) const {
  Settings own = *this;
  own.index_ = index;
  const Json& by_block = field(*json_, "per_layer_config");
  for (int digits = 1; !by_block.empty() && digits <= 6; ++digits) {  // transformers pads the numbers with zeros.
    if (const Json& found = field(by_block, fmt::format("{:0{}}", index, digits)); found.is_object())
      own.overrides_ = &found;
  }
  return own;
}

const Json& Settings::holder(const std::string& key) const { return overrides_->contains(key) ? *overrides_ : *json_; }

bool Settings::takes_preset(const std::string& key) const {
  return !holder(key).contains(key) && presets_.contains(key);
}

const Json& Settings::operator[](const std::string& key) const { return field(holder(key), key); }

bool Settings::has(const std::string& key) const { return !(*this)[key].is_null(); }

std::string Settings::spelling(Words keys) const {
  const auto* found = std::ranges::find_if(keys, [&](std::string_view key) { return has(std::string(key)); });
  return std::string(found == keys.end() ? *keys.begin() : *found);
}

bool Settings::flag(const std::string& key, bool usual) const { return flag_field(holder(key), key, usual, source_); }

std::string Settings::word(const std::string& key) const {
  return has(key) ? lower_case(text_field(holder(key), key, source_)) : "";
}

double Settings::ratio(const std::string& key) const {
  const Json& value = (*this)[key];
  if (!value.is_number() || value <= 0 || value > 1024) refuse(key, "must be a number above 0, and at most 1024");
  return value.get<double>();
}

int64_t Settings::size(const std::string& key, int64_t limit) const {
  return takes_preset(key) ? presets_.at(key) : count_field(holder(key), key, limit, source_);
}

int64_t Settings::size_or(const std::string& key, int64_t derived) const {
  return has(key) || takes_preset(key) ? size(key) : derived;
}

int64_t Settings::count(const std::string& key) const {
  return holder(key).contains(key) && (!has(key) || (*this)[key] == 0) ? 0 : size(key);
}

int64_t Settings::entries(const std::string& key) const {
  const Json& list = (*this)[key];
  if (!list.is_array() && !list.is_string()) refuse(key, has(key) ? "must be a list" : "is missing");
  return list.is_array() ? std::ssize(list) : std::ssize(list.get_ref<const std::string&>());
}

void Settings::require_entry(const std::string& key) const {
  if (index_ >= entries(key)) refuse(key, fmt::format("has no entry for block {}", index_));
}

std::string Settings::entry(const std::string& key, Words known) const {
  require_entry(key);
  const Json& list = (*this)[key];
  const Json value = list.is_array() ? list[index_] : Json(list.get_ref<const std::string&>().substr(index_, 1));
  std::string text = value.is_string() ? value.get<std::string>() : value.dump();
  if (!is_one_of(text, known))
    refuse(key, fmt::format("gives block {} '{:.80}', but must give {}", index_, text, fmt::join(known, " or ")));
  return text;
}

Settings Settings::entry(const std::string& key) const {
  require_entry(key);
  if (!(*this)[key].is_array()) refuse(key, "must be a list");
  return {(*this)[key][index_], fmt::format("{}: {}.{}", source_, key, index_)};
}

bool Settings::lists(const std::string& key, int64_t number) const {
  constexpr size_t longest = 4096;
  const Json& list = (*this)[key];
  if (has(key) && (!list.is_array() || list.size() > longest || !std::ranges::all_of(list, &Json::is_number)))
    refuse(key, fmt::format("must be a list of at most {} numbers", longest));
  return std::find(list.begin(), list.end(), number) != list.end();
}

void Settings::refuse(const std::string& key, std::string_view complaint) const {
  fail("{}: '{}' {}", source_, key, complaint);
}

Layers Settings::numbered(std::string_view list, int64_t count,
                          const std::function<Layers(const Settings&)>& layers_of) const {
  Layers all;
  for (int64_t index = 0; index < count; ++index) {
    for (const ModelLayer& layer : layers_of(block(index)))
      all.push_back({fmt::format("{}.{}.{}", list, index, layer.name), layer.info});
    if (std::max(count, std::ssize(all)) > max_config_layers)
      fail("{} describes too many layers: the limit is {}", source_, max_config_layers);
  }
  return all;
}

Layers Settings::repeated(std::string_view list, int64_t count, const Layers& layers) const {
  return Settings(Json::object(), source_).numbered(list, count, [&](const Settings&) { return layers; });
}

}  // namespace nmgen::parts
