// The edges that attention follows. A row is a query, the edge's target, and a column is a key, its source.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>

#include "nmgen/error.hpp"

namespace nmgen {

class DeviceGraph;

/// Integers on the device, of either width.
struct Ids {
  Ids() = default;
  Ids(const int32_t* ids) : data(ids) {}
  Ids(const int64_t* ids) : data(ids), is_wide(true) {}

  const void* data = nullptr;
  bool is_wide = false;
};

/// A row's columns may be in any order, and may repeat.
struct Csr {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t edges = 0;
  Ids row_offsets;  ///< [rows + 1], from 0 up to `edges`.
  Ids column_ids;   ///< [edges]
};

/// Edges may be in any order, and may repeat.
struct EdgeList {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t edges = 0;
  Ids sources;  ///< [edges], each a column.
  Ids targets;  ///< [edges], each a row.
};

/// Gives device memory that is aligned to 16 bytes, and freed with its last owner. Work that uses the memory may still
/// be running then, on `stream`, which is that of the call that asked for it.
using Allocator = std::function<std::shared_ptr<void>(size_t bytes, void* stream)>;

struct GraphOptions {
  void* stream = nullptr;               ///< A `CUstream` or `cudaStream_t`, on which the ids are ready.
  Allocator allocate = {};              ///< If empty, the driver's.
  std::filesystem::path database = {};  ///< Where the kernels that prepare graphs are cached, as for a Linear.
};

/// A graph on the GPU of the current context. It keeps a checked copy of the ids, and the indices that kernels add to
/// it. It is cheap to copy, and safe to use from several threads and streams at once. Keep it until the calls that use
/// it have finished on the GPU, and for as long as a CUDA graph replays them.
class Graph {
 public:
  // Both wait for the stream, and refuse an id that is out of range. Values for each edge follow the order given here.
  explicit Graph(const Csr& csr, const GraphOptions& options = {});
  explicit Graph(const EdgeList& list, const GraphOptions& options = {});

  int64_t rows() const;
  int64_t columns() const;
  int64_t edges() const;

  /// What it holds now.
  size_t device_bytes() const;

 private:
  friend class Attention;
  std::shared_ptr<DeviceGraph> graph_;
};

}  // namespace nmgen
