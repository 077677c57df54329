#pragma once

#include <array>
#include <cstdint>

namespace nmgen {

/// A row-major matrix in device memory, and the box of it that one TMA copy moves. Loads past its edges give zeros,
/// and stores past them are dropped.
struct TiledMatrix {
  const void* data = nullptr;
  int element_bytes = 0;  ///< 1, 2, 4 or 8.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_bytes = 0;  ///< From one row to the next.
  int box_rows = 0;
  int box_columns = 0;
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128.
};

/// A TiledMatrix as TMA reads it.
struct alignas(64) EncodedTensorMap {
  std::array<uint64_t, 16> opaque;
};

}  // namespace nmgen
