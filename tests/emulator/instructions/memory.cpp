// The instructions of ptx/memory.cuh.
#include <cstring>
#include <functional>
#include <utility>

#include "tests/emulator/global_memory.hpp"
#include "tests/emulator/instructions/common.hpp"

namespace nmgen::emulator::instructions {

u32 shared_address(const void* pointer) {
  return SharedMemory::first_address + running_thread().own_block().shared.check("an address", pointer, 0, 1);
}

void read_early(void* to, const void* from, int bytes, Site site) {
  check_early_read(enter("an early load", site), from);
  check_global("a load", from, bytes, bytes);
  std::memcpy(to, from, bytes);
}

void prefetch_to_l2(const void* from, Site site) {
  enter("prefetch_to_l2", site);
  check_global("a prefetch", from, 1);
}

void copy_async(void* to, const void* from, int bytes, Site site) {
  Thread& thread = enter("copy_async", site);
  if (bytes < 0 || bytes > 16) fault("it copies 0 to 16 bytes, not {}", bytes);
  thread.own_block().shared.check("a store", to, sizeof(Words4), sizeof(Words4));
  check_global("a load", from, bytes, sizeof(Words4));
  if (bytes > 0) check_early_read(thread, from);
  std::memset(to, poison, sizeof(Words4));
  thread.copies.start({to, from, bytes});
}

void commit_copies() { running_thread().copies.commit(); }

void wait_for_copies(int pending) { running_thread().copies.wait(pending, std::mem_fn(&AsyncCopy::land)); }

Words4 load_matrices(const void* row, bool transposed, Site site) {
  Thread& thread = enter("load_matrices", site);
  thread.own_block().shared.check("a load", row, sizeof(Words4), sizeof(Words4));
  struct Operands {
    const Words4* row;
    Words4 result;
  } own{static_cast<const Words4*>(row)};
  meet(thread, Lanes::all_aligned, own, [&](const PerLane<Operands*>& lanes) {
    const auto value = [&](int matrix, int in_row, int in_column) {
      if (transposed) std::swap(in_row, in_column);
      return lanes[8 * matrix + in_row]->row->at[in_column / 2] >> 16 * (in_column % 2) & 0xffff;
    };
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        lanes[lane]->result.at[matrix] =
            value(matrix, lane / 4, lane % 4 * 2) | value(matrix, lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
  return own.result;
}

}  // namespace nmgen::emulator::instructions
