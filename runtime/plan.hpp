#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "generator/problem.hpp"
#include "runtime/device.hpp"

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

}  // namespace nmgen
