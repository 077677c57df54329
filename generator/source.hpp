#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "generator/kernel.hpp"

namespace nmgen {

using Constants = std::vector<std::pair<std::string_view, int64_t>>;

/// Generated source: a `Config` of named constants, and one instantiation. None of it comes from a user's text.
struct Instantiation {
  std::string name;
  std::string_view function;   ///< A template that takes `Config`.
  std::string_view arguments;  ///< The type of its parameter.
  std::vector<std::string> includes;
  int threads = 0;
  int resident = 1;  ///< Blocks that must fit on a multiprocessor. Zero leaves that to the compiler.
  Constants constants;
  std::vector<std::string> members;  ///< Further lines of `Config`.

  /// Several kernels' sources can stand in one file.
  std::string source() const;

  Kernel kernel(int shared_bytes = 0, int cluster = 1, bool overlap = false) const {
    return {name, source(), threads, shared_bytes, cluster, overlap};
  }
};

}  // namespace nmgen
