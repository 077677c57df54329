#include "runtime/attention/graph_work.hpp"

#include <algorithm>
#include <bit>

#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {

using kernels::Scan;
using kernels::SortPass;

std::shared_ptr<void> GraphWork::allocate(size_t bytes) const {
  if (bytes == 0) return nullptr;
  if (!allocate_) return device_.allocate(bytes);
  std::shared_ptr<void> memory = allocate_(bytes, stream_);
  if (!memory || reinterpret_cast<uintptr_t>(memory.get()) % 16 != 0) {
    fail("the graph's allocator gave {} for {} bytes, but must give memory that is aligned to 16", memory.get(), bytes);
  }
  return memory;
}

int GraphWork::last_of(const DeviceIds& values) const {
  int value = 0;
  read(std::as_writable_bytes(std::span(&value, 1)), values.data() + values.size - 1);
  return value;
}

DeviceIds GraphWork::zeros(int size) const {
  DeviceIds values = array(size);
  run(kernels::Clear{size, values.data()});
  return values;
}

DeviceIds GraphWork::gather(const DeviceIds& from, const DeviceIds& places) const {
  DeviceIds gathered = array(places.size);
  run(kernels::GatherIds{places.size, from.data(), places.data(), gathered.data()});
  return gathered;
}

void GraphWork::scan(const DeviceIds& values) const {
  DeviceIds run_starts;
  if (values.size > Scan::run) {
    run_starts = array(ceil_div(values.size, Scan::run) + 1);
    run(Scan{.count = values.size - 1, .values = values.data(), .run_sums = run_starts.data()});
    scan(run_starts);
  }
  run(Scan{.count = values.size - 1, .values = values.data(), .run_starts = run_starts.data()});
}

DeviceIds GraphWork::offsets_of(const DeviceIds& sorted, int groups, int step) const {
  DeviceIds offsets = array(groups + 1);
  run(kernels::CountBelow{offsets.size, sorted.data(), sorted.size, /*first=*/0, step, offsets.data()});
  return offsets;
}

DeviceIds GraphWork::groups_of(const DeviceIds& offsets, int size) const {
  // A place's group is the number of groups that end at or before it.
  DeviceIds groups = array(size);
  run(kernels::CountBelow{size, offsets.data() + 1, offsets.size - 1, /*first=*/1, /*step=*/1, groups.data()});
  return groups;
}

GraphWork::Sorted GraphWork::sort(Sorted unsorted, int largest, int first_bit) const {
  const int count = unsorted.keys.size;
  const int end_bit = std::max<int>(std::bit_width<unsigned>(std::max(largest, 0)), first_bit + 1);
  const DeviceIds tallies = array(SortPass::digits * ceil_div(count, SortPass::run) + 1);
  for (int shift = first_bit; shift < end_bit; shift += SortPass::digit_bits) {
    SortPass pass{count, shift, unsorted.keys.data(), unsorted.values.data(), tallies.data()};
    run(pass);
    scan(tallies);
    Sorted sorted{array(count), array(count)};
    pass.sorted_keys = sorted.keys.data();
    pass.sorted_values = sorted.values.data();
    run(pass);
    unsorted = std::move(sorted);
  }
  return unsorted;
}

}  // namespace nmgen
