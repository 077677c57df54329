// Checks of the pointers and strides in a call.
#pragma once

#include <cstdint>
#include <string_view>

#include "generator/problem.hpp"
#include "support/errors.hpp"

namespace nmgen {

inline void require_aligned(const void* pointer, int alignment, std::string_view name) {
  if (reinterpret_cast<uintptr_t>(pointer) % alignment != 0) fail("{} is not aligned to {} bytes", name, alignment);
}

inline void require_present(const void* pointer, int alignment, std::string_view name) {
  if (pointer == nullptr) fail("{} is null", name);
  require_aligned(pointer, alignment, name);
}

/// The stream and workspace of a public call. A null workspace has no bytes, whatever the call says.
Call stream_and_workspace(const auto& call) {
  return {call.stream, {static_cast<std::byte*>(call.workspace), call.workspace != nullptr ? call.workspace_bytes : 0}};
}

/// A stride of zero means that the rows follow each other.
inline int64_t stride_of(int64_t given, int64_t columns, std::string_view name) {
  if (given != 0 && given < columns) fail("{} is {}, but a row has {} elements", name, given, columns);
  return given == 0 ? columns : given;
}

}  // namespace nmgen
