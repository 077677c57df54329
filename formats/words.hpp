// Comparing the words in names, headers and configs.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>

namespace nmgen {

using Words = std::initializer_list<std::string_view>;

inline bool is_one_of(std::string_view word, Words words) { return std::ranges::find(words, word) != words.end(); }

/// Of ASCII letters alone, whatever the locale.
inline std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return result;
}

}  // namespace nmgen
