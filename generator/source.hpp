// Generated source, and the files of templates/ that it includes, which are embedded in the library.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nmgen {

/// Generated source with one entry point, and what every launch of it has in common.
struct Kernel {
  std::string name;
  std::string source;  ///< It includes embedded templates, and nothing else.
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;   ///< Blocks in a cluster, at most 8, along the grid's one dimension.
  bool pdl = false;  ///< With PDL it may start before its predecessor on the stream has ended, and waits for it itself.
};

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

  Kernel kernel(int shared_bytes = 0, int cluster = 1, bool pdl = false) const {
    return {name, source(), threads, shared_bytes, cluster, pdl};
  }
};

struct TemplateFile {
  const char* name;  ///< As it is included, such as `ptx/thread.cuh`.
  const char* text;
};

std::span<const TemplateFile> template_files();

/// `source` with each template that it includes, directly or not, written out once in its place.
std::string self_contained(std::string_view source);

}  // namespace nmgen
