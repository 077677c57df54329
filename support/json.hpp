// Include this from source files only: it is slow to compile. `source` names the file, or the part of it, in messages.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace nmgen {

using Json = nlohmann::json;

// Each limit is checked before time or memory is spent in proportion to what a file claims.
/// Of a safetensors header, an index or a config. The safetensors library has the same limit.
constexpr int64_t max_json_bytes = 100'000'000;
constexpr int64_t max_json_depth = 64;
constexpr int64_t max_json_values = 4'000'000;

struct JsonSize {
  int64_t values = 0;
  int64_t objects = 0;
};

/// Counts without parsing, which takes ten times as long and memory for each value. Throws at a limit.
JsonSize measure_json(std::string_view text, std::string_view source);

Json parse_json_object(std::string_view text, std::string_view source);
Json read_json_object(const std::filesystem::path& path);

/// As transformers writes it: keys sorted, and indented by two.
void write_json(const std::filesystem::path& path, const Json& value);

/// Null where `object` lacks `key`, or is not an object.
const Json& field(const Json& object, const std::string& key);

std::string text_field(const Json& object, const std::string& key, std::string_view source);

/// `usual` where it is null or left out.
bool flag_field(const Json& object, const std::string& key, bool usual, std::string_view source);

/// A whole number from 1 to `limit`.
int64_t count_field(const Json& object, const std::string& key, int64_t limit, std::string_view source);

std::map<std::string, std::string> text_map(const Json& object, std::string_view source);

}  // namespace nmgen
