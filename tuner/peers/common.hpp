// What the peers have in common.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "formats/numbers/number_format.hpp"
#include "nmgen/types.hpp"
#include "runtime/device.hpp"
#include "support/integers.hpp"
#include "tuner/peers/peer.hpp"

namespace nmgen::peers {

/// `cudaDataType`.
enum class DataType { fp32 = 0, fp16 = 2, int8 = 3, int32 = 10, bf16 = 14, fp8 = 28 };

/// `cublasOperation_t` and `cusparseOperation_t`.
enum class Operation { none = 0, transpose = 1 };

constexpr DataType data_type(DType dtype) {
  if (dtype == DType::fp32) return DataType::fp32;
  return dtype == DType::fp16 ? DataType::fp16 : DataType::bf16;
}

/// Of the weight and x.
constexpr DataType input_type(const PeerOperands& operands) {
  if (operands.codes == nullptr) return data_type(operands.dtype);
  return operands.codes == numbers::int8 ? DataType::int8 : DataType::fp8;
}

constexpr int input_bytes(const PeerOperands& operands) {
  return operands.codes == nullptr ? size_of(operands.dtype) : 1;
}

/// What NVIDIA recommends for cuBLAS on Hopper.
inline constexpr size_t workspace_bytes = size_t{32} << 20;

/// In D = alpha A B + beta C.
inline constexpr float beta = 0;

/// A library's handle is slow to make and belongs to a context, so each device has one. Like the device it is never
/// destroyed, since that context may be gone by exit.
template <class Handle>
const Handle& handle_of(const Device& device) {
  static std::mutex mutex;
  static auto& handles = *new std::map<const Device*, Handle>;
  const std::lock_guard lock(mutex);
  return handles[&device];
}

/// Copies of a weight, so many that none is still in L2 when its turn comes again.
class Rotation {
 public:
  Rotation(Device& device, const void* weight, int64_t weight_bytes, int64_t total_bytes)
      : stride_(round_up(weight_bytes, 256)),
        copies_(static_cast<int>(std::clamp<int64_t>(ceil_div(total_bytes, weight_bytes), 1, 512))),
        memory_(device.allocate(stride_ * copies_)) {
    for (int copy = 0; copy < copies_; ++copy) device.copy(at(copy), weight, weight_bytes);
  }

  int copies() const { return copies_; }
  void* at(int copy) const { return memory_.get() + copy % copies_ * stride_; }

 private:
  int64_t stride_;
  int copies_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace nmgen::peers
