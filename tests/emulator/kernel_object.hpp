#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "generator/source.hpp"

namespace nmgen::emulator {

/// What the HostCompiler made, loaded into this process. prelude.cuh defines its symbols.
class KernelObject {
 public:
  KernelObject(const Kernel& kernel, std::span<const std::byte> binary);

  /// Runs one thread.
  void enter(const void* arguments) const { entry_(arguments); }

  size_t argument_bytes() const { return argument_bytes_; }
  int most_threads() const { return most_threads_; }
  int resident() const { return resident_; }

 private:
  std::unique_ptr<void, int (*)(void*)> library_;
  void (*entry_)(const void*) = nullptr;
  size_t argument_bytes_ = 0;
  int most_threads_ = 1024;
  int resident_ = 1;
};

}  // namespace nmgen::emulator
