#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <thread>

#include "cache/database.hpp"
#include "generator/compiler/compiler.hpp"

namespace nmgen {

/// Compiles on the other cores while its one caller measures. Each kernel is compiled once, and only if the database
/// lacks it.
class CompileQueue {
 public:
  CompileQueue(const Compiler& compiler, const Target& target, const Database& database);

  /// Waits for the kernels in hand, and drops the others.
  ~CompileQueue();

  enum class Urgency { now, later };
  void request(const Kernel& kernel, Urgency urgency);

  /// Waits for it. A kernel that fails has no binary, and the compiler's error as its flaw.
  const Compiled& await(const Kernel& kernel);

 private:
  struct Item {
    std::packaged_task<Compiled()> task;
    std::shared_future<Compiled> result;
  };

  Item& enqueue(const Kernel& kernel, Urgency urgency);
  void work(const std::stop_token& stop);

  const Compiler& compiler_;
  const Target& target_;
  const Database& database_;
  std::map<std::string, Item> items_;  ///< By the source, since a binary's key takes all the templates to find.

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<Item*> waiting_;
  std::vector<std::jthread> workers_;  ///< Last, so that they end before what they use.
};

}  // namespace nmgen
