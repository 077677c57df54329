// Raw bytes: who owns them, and the values and strings of bits in them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

namespace nmgen {

/// Read-only bytes, not necessarily aligned, and what keeps them alive: a vector or a mapped file.
struct SharedBytes {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;

  static SharedBytes own(std::vector<std::byte> bytes) {
    auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
    return {*owner, owner};
  }

  static SharedBytes copy_of(std::span<const std::byte> bytes) { return own({bytes.begin(), bytes.end()}); }
};

static_assert(std::endian::native == std::endian::little, "files and GPUs are little-endian");

/// Element `index` of an array that need not be aligned.
template <class T>
T load(const std::byte* array, int64_t index) {
  T value;
  std::memcpy(&value, array + index * static_cast<int64_t>(sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store(std::byte* array, int64_t index, T value) {
  std::memcpy(array + index * static_cast<int64_t>(sizeof(T)), &value, sizeof(T));
}

/// Both of these move at most 32 bits at a time, lowest bit first.
class BitWriter {
 public:
  explicit BitWriter(std::byte* bytes) : next_(bytes) {}

  void put(uint64_t bits, int count) {
    pending_ |= bits << pending_count_;
    for (pending_count_ += count; pending_count_ >= 8; pending_count_ -= 8) {
      *next_++ = static_cast<std::byte>(pending_);
      pending_ >>= 8;
    }
  }

  void finish_byte() { put(0, 7); }

 private:
  std::byte* next_;
  uint64_t pending_ = 0;
  int pending_count_ = 0;
};

class BitReader {
 public:
  explicit BitReader(const std::byte* bytes) : next_(bytes) {}

  uint64_t take(int count) {
    for (; pending_count_ < count; pending_count_ += 8) pending_ |= static_cast<uint64_t>(*next_++) << pending_count_;
    const uint64_t bits = pending_ & ((uint64_t{1} << count) - 1);
    pending_ >>= count;
    pending_count_ -= count;
    return bits;
  }

 private:
  const std::byte* next_;
  uint64_t pending_ = 0;
  int pending_count_ = 0;
};

}  // namespace nmgen
