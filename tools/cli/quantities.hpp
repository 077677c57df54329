// Numbers as people read them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <fmt/core.h>

namespace nmgen {

/// As in `66.1 MB`, in powers of 1000.
inline std::string size_text(double bytes) {
  if (bytes < 1000) return fmt::format("{:.0f} B", bytes);
  std::string_view prefixes = "kMGTPE";
  for (bytes /= 1000; bytes >= 999.95 && prefixes.size() > 1; bytes /= 1000) prefixes.remove_prefix(1);
  return fmt::format("{:.1f} {}B", bytes, prefixes[0]);
}

inline std::string size_text(int64_t bytes) { return size_text(static_cast<double>(bytes)); }

/// As in `1 layer` and `36 layers`.
inline std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace nmgen
