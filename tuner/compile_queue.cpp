#include "tuner/compile_queue.hpp"

#include <algorithm>

#include "generator/compiler/compiler.hpp"
#include "support/parallel.hpp"

namespace nmgen {

CompileQueue::CompileQueue(const Compiler& compiler, const Target& target, const Database& database)
    : compiler_(compiler), target_(target), database_(database) {
  // One core is left to the caller, since a launch that comes late spoils its lap.
  workers_.resize(std::clamp(core_count() - 1, 1, most_compilations));
  for (std::jthread& worker : workers_) worker = std::jthread([this](const std::stop_token& stop) { work(stop); });
}

CompileQueue::~CompileQueue() {
  for (std::jthread& worker : workers_) worker.request_stop();  // All of them before the first is joined.
}

void CompileQueue::request(const Kernel& kernel, Urgency urgency) { enqueue(kernel, urgency); }

const Compiled& CompileQueue::await(const Kernel& kernel) { return enqueue(kernel, Urgency::now).result.get(); }

CompileQueue::Item& CompileQueue::enqueue(const Kernel& kernel, Urgency urgency) {
  if (const auto known = items_.find(kernel.source); known != items_.end()) {
    const std::lock_guard lock(mutex_);
    if (urgency == Urgency::now && std::erase(waiting_, &known->second) > 0) waiting_.push_front(&known->second);
    return known->second;
  }
  if (auto cubin = database_.cubin(binary_key(kernel, compiler_, target_))) {
    std::promise<Compiled> stored;
    stored.set_value({*std::move(cubin)});
    return items_[kernel.source] = {.result = stored.get_future()};
  }

  require_compiling_allowed(kernel);
  Item& item = items_[kernel.source];
  item.task = std::packaged_task<Compiled()>([this, kernel] { return compiler_.try_compile(kernel, target_); });
  item.result = item.task.get_future();
  const std::lock_guard lock(mutex_);
  waiting_.insert(urgency == Urgency::now ? waiting_.begin() : waiting_.end(), &item);
  has_work_.notify_one();
  return item;
}

void CompileQueue::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_work_.wait(lock, stop, [&] { return !waiting_.empty(); }) && !stop.stop_requested()) {
    Item& item = *waiting_.front();
    waiting_.pop_front();
    lock.unlock();
    item.task();
    lock.lock();
  }
}

}  // namespace nmgen
