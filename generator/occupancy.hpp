#pragma once

#include <algorithm>

#include "generator/target.hpp"
#include "support/integers.hpp"

namespace nmgen {

/// How many such blocks a multiprocessor holds at once: none if one does not fit. `registers` is for each thread.
inline int resident_blocks(const Target& target, int threads, int registers, int shared_bytes) {
  constexpr int register_file = 65536;
  constexpr int most_registers = 255;
  constexpr int most_threads = 2048;
  constexpr int reserved_bytes = 1024;
  if (registers > most_registers) return 0;
  return std::min({register_file / (threads * static_cast<int>(round_up(registers, 8))), most_threads / threads,
                   (target.shared_bytes() + reserved_bytes) / (shared_bytes + reserved_bytes)});
}

/// A cluster lies within one group of multiprocessors, so those of more than two blocks cannot reach them all.
inline int reachable_multiprocessors(const Target& target, int cluster) {
  return cluster > 2 ? std::max(target.multiprocessors * 10 / 11, cluster) : target.multiprocessors;
}

}  // namespace nmgen
