// The words in names, headers and configs.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace nmgen {

using Words = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view word, Words words);

/// Whether any of the words is part of the text.
bool mentions_any(std::string_view text, Words words);

/// Of ASCII letters alone, whatever the locale.
std::string lower_case(std::string_view text);

/// The parts between the dots.
std::vector<std::string_view> name_parts(std::string_view name);

bool is_number(std::string_view part);

/// Puts `layers.2` before `layers.10`.
bool natural_less(const std::string& a, const std::string& b);

}  // namespace nmgen
