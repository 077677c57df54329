#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "generator/binaries.hpp"
#include "generator/problem.hpp"
#include "support/errors.hpp"

namespace nmgen {

/// The binaries of some recipes: those that a cache has, and the rest compiled on all cores.
class BinarySet {
 public:
  BinarySet(const Compiler& compiler, const Target& target) : compiler_(compiler), target_(target) {}

  /// `Cache` is a Database or an OptionalCache.
  template <class Cache>
  void need(const Kernel& kernel, Cache& cache) {
    std::string key = key_of(kernel);
    if (binaries_.contains(key) || missing_.contains(key)) return;
    if (auto cubin = cache.cubin(key)) {
      binaries_.emplace(std::move(key), Compiled{*std::move(cubin)});
    } else {
      missing_.emplace(std::move(key), kernel);
    }
  }

  template <class Cache>
  void need(const Recipe& recipe, Cache& cache) {
    for (const Step& step : recipe.steps) need(step.kernel, cache);
  }

  /// Compiles what was needed and not found, and returns those keys. A kernel that fails is kept with no binary, and
  /// with the compiler's error as its flaw.
  std::vector<std::string> compile_missing();

  /// Throws the compiler's error, if there was one.
  std::span<const std::byte> binary(const std::string& key) const;

  std::string key_of(const Kernel& kernel) const { return binary_key(kernel, compiler_, target_); }
  const std::map<std::string, Compiled>& all() const { return binaries_; }

 private:
  const Compiler& compiler_;
  const Target& target_;
  std::map<std::string, Compiled> binaries_;
  std::map<std::string, Kernel> missing_;
};

}  // namespace nmgen
