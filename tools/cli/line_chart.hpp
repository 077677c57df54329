#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace nmgen {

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
