#pragma once

#include <memory>

#include "generator/attention/graph_jobs.hpp"
#include "nmgen/graph.hpp"
#include "runtime/plan.hpp"

namespace nmgen {

/// On the device. The default is null.
template <class T>
struct DeviceArray {
  std::shared_ptr<void> memory;
  int size = 0;

  T* data() const { return static_cast<T*>(memory.get()); }
  size_t bytes() const { return size * sizeof(T); }
};

using DeviceIds = DeviceArray<int>;

/// The steps that indices are built from, on one stream.
class GraphWork {
 public:
  /// `jobs` is the plan of a GraphJobsProblem.
  GraphWork(Device& device, const Plan& jobs, const Allocator& allocate, Stream stream)
      : device_(device), jobs_(jobs), allocate_(allocate), stream_(stream) {}

  /// Uninitialised.
  template <class T = int>
  DeviceArray<T> array(int64_t size) const {
    return {allocate(size * sizeof(T)), static_cast<int>(size)};
  }

  void run(const GraphJob& job) const { jobs_.run(GraphJobLaunch{{stream_}, job}); }

  // Each of these waits for the stream.
  void read(std::span<std::byte> to, const void* from) const { device_.download_after(stream_, to, from); }
  int last_of(const DeviceIds& values) const;
  void finish() const { device_.wait_for(stream_); }

  DeviceIds zeros(int size) const;
  DeviceIds gather(const DeviceIds& from, const DeviceIds& places) const;

  /// Each value becomes the sum of those before it. The last is not read, and so becomes the total.
  void scan(const DeviceIds& values) const;

  /// Where each multiple of `step` begins among ids that are sorted by their quotient, for `groups` + 1 multiples.
  DeviceIds offsets_of(const DeviceIds& sorted, int groups, int step = 1) const;

  /// The inverse: the group of each of `size` places.
  DeviceIds groups_of(const DeviceIds& offsets, int size) const;

  struct Sorted {
    DeviceIds keys;
    DeviceIds values;
  };

  /// Stable, on keys from 0 to `largest`, ignoring their bits below `first_bit`. Null values are the keys' places.
  Sorted sort(Sorted unsorted, int largest, int first_bit = 0) const;

 private:
  std::shared_ptr<void> allocate(size_t bytes) const;

  Device& device_;
  const Plan& jobs_;
  const Allocator& allocate_;
  Stream stream_;
};

}  // namespace nmgen
