#pragma once

#include <string>
#include <string_view>

namespace nmgen {

/// `text` as it must be written to stay text, in an element or a quoted attribute.
inline std::string escaped(std::string_view text) {
  constexpr std::string_view markup = "&<>\"'";
  std::string html;
  for (const char letter : text) {
    html += markup.find(letter) == std::string_view::npos ? std::string{letter} : "&#" + std::to_string(letter) + ';';
  }
  return html;
}

}  // namespace nmgen
