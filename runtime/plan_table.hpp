#pragma once

#include <filesystem>
#include <map>
#include <shared_mutex>

#include "runtime/cuda_device.hpp"
#include "runtime/dispatcher.hpp"

namespace nmgen {

/// One layer's plans in each CUDA context that has called it. A warm call ends here, and so is not held up while
/// another layer compiles. It works in the thread's current context.
template <class Key>
class PlanTable {
 public:
  explicit PlanTable(std::filesystem::path database) : database_(std::move(database)) {}

  Dispatcher& dispatcher() const { return Dispatcher::shared(current_device(), database_); }

  /// `make_problem` is called only if `key` is new.
  const ResolvedPlan& resolve(const Key& key, const auto& make_problem) {
    const std::pair<const Device*, Key> place{&current_device(), key};
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = plans_.find(place); found != plans_.end()) return *found->second;
    }
    const ResolvedPlan& resolved = dispatcher().resolve(make_problem());
    const std::lock_guard lock(mutex_);
    plans_.emplace(place, &resolved);
    return resolved;
  }

  /// Makes later calls ask the database again, which tuning has changed.
  void forget() {
    dispatcher().forget_plans();
    const std::lock_guard lock(mutex_);
    plans_.clear();
  }

 private:
  std::filesystem::path database_;
  std::shared_mutex mutex_;
  std::map<std::pair<const Device*, Key>, const ResolvedPlan*> plans_;
};

}  // namespace nmgen
