#include "runtime/binary_set.hpp"

#include <utility>

#include "support/parallel.hpp"

namespace nmgen {

std::vector<std::string> BinarySet::compile_missing() {
  const std::map<std::string, Kernel> kernels = std::exchange(missing_, {});
  std::vector<std::string> keys;
  for (const auto& [key, kernel] : kernels) {
    require_compiling_allowed(kernel);
    keys.push_back(key);
    binaries_.emplace(key, Compiled{});
  }
  parallel_for(std::ssize(keys),
               [&](int64_t i) { binaries_.at(keys[i]) = compiler_.try_compile(kernels.at(keys[i]), target_); });
  return keys;
}

std::span<const std::byte> BinarySet::binary(const std::string& key) const {
  const Compiled& compiled = binaries_.at(key);
  if (compiled.binary.empty()) throw Error(compiled.flaw);
  return compiled.binary;
}

}  // namespace nmgen
