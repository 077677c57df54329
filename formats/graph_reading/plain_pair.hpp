// A short cut for nearly every line of a large graph file, several times as fast as `Fields`.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace nmgen {

struct PlainPair {
  int32_t first = 0;
  int32_t second = 0;
  char separator = 0;
  std::string_view rest;  ///< The further fields.
};

/// For a line that starts with two fields of up to nine digits and nothing else. `Fields` would read the same.
inline std::optional<PlainPair> plain_pair(std::string_view line) {
  size_t place = 0;
  const auto take_digits = [&](int32_t& number) {
    const size_t start = place;
    uint32_t sum = 0;
    for (; place < line.size() && line[place] >= '0' && line[place] <= '9'; ++place) sum = sum * 10 + line[place] - '0';
    number = static_cast<int32_t>(sum);
    return place > start && place - start <= 9;
  };
  PlainPair pair;
  if (!take_digits(pair.first) || place + 1 >= line.size()) return {};
  pair.separator = line[place++];
  if (pair.separator != ' ' && pair.separator != '\t' && pair.separator != ',' && pair.separator != ';') return {};
  if (line[place] == ' ') ++place;
  if (!take_digits(pair.second)) return {};
  if (place < line.size() && line[place++] != pair.separator) return {};
  pair.rest = line.substr(place);
  return pair;
}

}  // namespace nmgen
