// What lies between two layers, as one kernel: y = norm(x + residual) · weight + bias, and y's 8-bit codes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "nmgen/error.hpp"
#include "nmgen/types.hpp"

namespace nmgen {

/// RMSNorm, or LayerNorm, which first subtracts the mean.
enum class NormKind { rms, layer };

struct NormOptions {
  int64_t features = 0;  ///< A multiple of 8, up to 32768.
  DType dtype = DType::bf16;
  NormKind kind = NormKind::rms;

  /// `int8` or `fp8`, for a layer whose activations are those. The codes are the ones that it would itself make of y.
  std::string codes = "none";

  std::filesystem::path database = {};  ///< As in LinearOptions.
};

/// All are on the device, of the norm's dtype unless they say otherwise, and aligned to 8 elements. Rows follow each
/// other. `sum` and `y` may each be `x` or `residual` itself.
struct NormCall {
  const void* x = nullptr;  ///< [m, features]
  void* y = nullptr;        ///< The same shape. It may be null if the norm makes codes.
  int64_t m = 0;
  const void* weight = nullptr;    ///< [features], or null.
  const void* bias = nullptr;      ///< [features], or null.
  float epsilon = 1e-5F;           ///< Added to the variance.
  const void* residual = nullptr;  ///< The shape of x, or null.
  void* sum = nullptr;             ///< If not null, it gets x + residual, which is rounded before it is normalised.
  void* codes = nullptr;           ///< [m, features] bytes, for `LinearCall::x`.
  float* scales = nullptr;         ///< [m], for `LinearCall::x_scales`.
  void* stream = nullptr;

  /// A promise that the stream's next kernel is a Linear's. From sm_90 on, one with `constant_weights` then loads them
  /// while this runs.
  bool feeds_layer = false;

  /// One scale for all fp8 codes, for a `static` layer, in place of `scales`. An infinity or a NaN gets the NaN code.
  const float* y_scale = nullptr;
};

/// It holds no weight, and follows the same rules as a Linear.
class Norm {
 public:
  explicit Norm(const NormOptions& options);

  /// Compiles and loads the kernel. Otherwise the first call does.
  void prepare() const;

  void run(const NormCall& call) const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace nmgen
