#include "support/json.hpp"

#include <algorithm>
#include <cmath>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace nmgen {
namespace {

std::string describe(const Json& value) {
  if (value.is_null()) return "missing";
  if (field(value, "__float__").is_string()) return value["__float__"];
  return value.is_structured() ? fmt::format("an {}", value.type_name()) : value.dump();
}

/// The last character of the string or comment that starts at `start`.
size_t end_of_passage(std::string_view text, size_t start) {
  if (text[start] == '"') {
    size_t end = start + 1;
    while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
    return end;
  }
  if (text.substr(start, 2) == "/*") return std::min(text.size(), text.find("*/", start + 2)) + 1;
  return std::min(text.size(), text.find_first_of("\r\n", start));
}

/// Python writes `Infinity` and `NaN`, which JSON lacks. They become the objects that transformers now writes for them.
std::string with_special_floats_wrapped(std::string_view text) {
  std::string result;
  size_t copied = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"' || text[i] == '/') {
      i = end_of_passage(text, i);
    } else if (text[i] == '-' || text[i] == 'I' || text[i] == 'N') {
      for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
        if (i < copied || !text.substr(i).starts_with(word)) continue;
        result.append(text.substr(copied, i - copied)).append(R"({"__float__":")").append(word).append("\"}");
        copied = i + word.size();
      }
    }
  }
  return result.append(text.substr(copied));
}

}  // namespace

JsonSize measure_json(std::string_view text, std::string_view source) {
  if (std::ssize(text) > max_json_bytes) {
    fail("{} has {} bytes, and the limit for JSON is {}", source, text.size(), max_json_bytes);
  }
  JsonSize size;
  int64_t depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"' || letter == '/') i = end_of_passage(text, i);
    if (letter == '}' || letter == ']') --depth;
    if (letter != '{' && letter != '[' && letter != ',') continue;
    if (letter == '{') ++size.objects;
    if (letter != ',' && ++depth > max_json_depth) fail("{} is nested past the limit of {}", source, max_json_depth);
    if (++size.values > max_json_values) fail("{} has more than the limit of {} values", source, max_json_values);
  }
  return size;
}

Json parse_json_object(std::string_view text, std::string_view source) {
  measure_json(text, source);
  if (text.empty()) fail("{} is empty", source);
  try {
    Json value = Json::parse(text, nullptr, true, /*ignore_comments=*/true);
    if (!value.is_object()) fail("{} is not a JSON object", source);
    return value;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    const std::string_view cause = what.substr(what.find("] ") + 2);
    fail("{} is not valid JSON in UTF-8: {}", source, cause.substr(0, cause.find("; last read")));
  }
}

Json read_json_object(const std::filesystem::path& path) {
  const MappedFile file(path);
  measure_json(file.text(), path.string());  // Before it is copied.
  return parse_json_object(with_special_floats_wrapped(file.text()), path.string());
}

void write_json(const std::filesystem::path& path, const Json& value) { write_file(path, value.dump(2) + '\n'); }

const Json& field(const Json& object, const std::string& key) {
  static const Json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

std::string text_field(const Json& object, const std::string& key, std::string_view source) {
  const Json& value = field(object, key);
  if (!value.is_string()) fail("{}: '{}' is {}, but must be text", source, key, describe(value));
  return value.get<std::string>();
}

bool flag_field(const Json& object, const std::string& key, bool usual, std::string_view source) {
  const Json& value = field(object, key);
  if (value.is_null()) return usual;
  if (!value.is_boolean()) fail("{}: '{}' is {}, but must be true or false", source, key, describe(value));
  return value.get<bool>();
}

int64_t count_field(const Json& object, const std::string& key, int64_t limit, std::string_view source) {
  const Json& value = field(object, key);
  const double number = value.is_number() ? value.get<double>() : 0;
  if (number < 1 || number > static_cast<double>(limit) || number != std::floor(number)) {
    fail("{}: '{}' is {}, but must be a whole number from 1 to {}", source, key, describe(value), limit);
  }
  return static_cast<int64_t>(number);
}

std::map<std::string, std::string> text_map(const Json& object, std::string_view source) {
  if (!object.is_object()) fail("{} is {}, but must be an object", source, describe(object));
  std::map<std::string, std::string> map;
  for (const auto& item : object.items()) map[item.key()] = text_field(object, item.key(), source);
  return map;
}

}  // namespace nmgen
