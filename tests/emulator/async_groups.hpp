#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace nmgen::emulator {

/// Asynchronous work, committed in groups, that takes effect only when it is waited for.
template <class Work>
class AsyncGroups {
 public:
  void start(Work work) { started_.push_back({std::move(work), committed_}); }
  void commit() { ++committed_; }
  bool idle() const { return started_.empty(); }

  template <class Predicate>
  bool any_in_flight(Predicate predicate) const {
    return std::ranges::any_of(started_, predicate, &Started::work);
  }

  /// Calls `finish` on the work of all but the latest `pending` groups, oldest first.
  template <class Finish>
  void wait(int pending, Finish finish) {
    auto next = started_.begin();
    for (; next != started_.end() && next->group < committed_ - pending; ++next) finish(next->work);
    started_.erase(started_.begin(), next);
  }

 private:
  struct Started {
    Work work;
    int64_t group;
  };

  std::vector<Started> started_;
  int64_t committed_ = 0;
};

}  // namespace nmgen::emulator
