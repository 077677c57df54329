#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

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

/// Values against the batch size, which has a logarithmic axis.
struct LineChart {
  struct Line {
    std::string name;
    std::map<int64_t, double> values;
  };

  std::string title;
  std::string unit;
  double reference = 1;  ///< A value that is always in view, and is marked.
  std::vector<Line> lines;

  /// An HTML figure, which is styled by its page. Empty if no line has a value.
  std::string html() const;
};

}  // namespace nmgen
