#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "formats/weight/packed_weight.hpp"
#include "generator/problem.hpp"
#include "runtime/device.hpp"
#include "support/errors.hpp"

namespace nmgen {

/// A recipe that is ready to run. It is immutable, and owns no device memory.
class Plan {
 public:
  using Loader = std::function<std::shared_ptr<const Function>(const Kernel&)>;

  Plan(const Device& device, const Recipe& recipe, const Loader& load);

  /// As in Recipe.
  size_t prepare(const Call& call) const { return prepare_(call); }

  void run(const Call& call) const;

 private:
  struct LoadedStep {
    std::shared_ptr<const Function> function;
    decltype(Step::issue) issue;
  };

  const Device* device_;
  decltype(Recipe::prepare) prepare_;
  std::vector<LoadedStep> steps_;
};

// Checks of the sizes, pointers and strides in a call.

inline void require_batch(int64_t m) {
  if (m < 0 || m > max_dimension) fail("m is {}, but must be from 0 to {}", m, max_dimension);
}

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
