// NVIDIA's own products, which `nmgen bench` times beside ours. Their libraries are optional.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "formats/numbers/quant.hpp"
#include "nmgen/types.hpp"
#include "runtime/device.hpp"

namespace nmgen {

/// The pointers are to device memory, aligned as `Device::allocate` aligns it, and must outlast the peer.
struct PeerOperands {
  const void* dense_weight = nullptr;  ///< Row-major [n, k].
  const void* x = nullptr;             ///< Row-major [m, k], allocated with m rounded up to 16.
  void* y = nullptr;                   ///< Row-major [m, n], likewise.
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  DType dtype = DType::bf16;
  int64_t rotation_bytes = 0;  ///< What the copies of the weight, in the peer's own form, should total.

  /// With `int8` or `fp8`, the weight and x are both codes of that type, a pruned weight is a zero byte, and only y has
  /// `dtype`.
  const NumberFormat* codes = nullptr;
  float scale = 1;  ///< Of the whole product, which costs a library least.
};

class Peer {
 public:
  Peer() = default;
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  virtual ~Peer() = default;

  /// From 1 to 512.
  virtual int copies() const = 0;

  /// y = scale · x Wᵀ with that copy of W. It can be captured in a graph.
  virtual void run(int copy, Stream stream) const = 0;

  /// Null unless the library cannot make `dtype` of these codes, as cuBLAS cannot of int8. It then leaves y alone, and
  /// writes unscaled int32 sums to this device memory, row-major [m, n].
  virtual const void* integer_sums() const { return nullptr; }
};

// Each searches for its library's fastest algorithm, overwriting y. Null if the library is absent or does not take the
// problem.
std::unique_ptr<Peer> make_cublas(Device& device, const PeerOperands& operands);
std::unique_ptr<Peer> make_cusparselt(Device& device, const PeerOperands& operands);  ///< The weight must be 2:4.

// Where each library was found. Neither needs a GPU.
std::optional<std::string> cublas_path();
std::optional<std::string> cusparselt_path();

}  // namespace nmgen
