// y = activation(x Wᵀ + bias) + residual, row-major like torch.nn.Linear, with W sparse and fixed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "nmgen/error.hpp"
#include "nmgen/plan_info.hpp"
#include "nmgen/types.hpp"

namespace nmgen {

class PackedReader;

/// The file or folder that `nmgen pack` wrote.
class PackedModel {
 public:
  explicit PackedModel(const std::filesystem::path& path);

  /// As in `model.layers.0.mlp.up_proj`.
  std::vector<std::string> layer_names() const;

 private:
  friend class Experts;
  friend class Linear;
  std::shared_ptr<const PackedReader> reader_;
};

/// A weight on the host, zeros and all. The layer copies what it needs.
struct HostWeight {
  const void* values = nullptr;  ///< Row-major [n, k].
  int64_t n = 0;
  int64_t k = 0;
  DType dtype = DType::fp32;
  const void* bias = nullptr;           ///< [n], or null.
  std::optional<Pattern> pattern = {};  ///< Detected if absent. A weight that breaks it is refused.

  /// A preset and its options, as in `w4a16,group=64`. The values are rounded to nearest, and zeros stay zeros.
  std::string quant = "none";
  std::optional<float> input_scale = {};  ///< Of x, for a `static` quant and for no other.
};

struct LinearOptions {
  Activation activation = Activation::none;

  /// The first half of the rows is a gate and the second an up projection: y = activation(gate) · up has n / 2 columns.
  /// With `silu`, that is SwiGLU.
  bool gated = false;

  /// An fp32 layer multiplies in true fp32 on the CUDA cores, and never as six bf16 products on the tensor cores. It
  /// has winners of its own. Other dtypes ignore this.
  bool exact_fp32 = false;

  /// The tuning database. If empty it is $NMGEN_DB, or else a file in the user's cache folder.
  std::filesystem::path database = {};

  /// Lets an fp32 layer use three bf16 products in place of six, for a relative error of 1e-5 in place of 1e-6. It has
  /// winners of its own. Other dtypes ignore this, and `exact_fp32` overrules it.
  bool fast_fp32 = false;

  /// y holds bytes of E4M3: the codes that a `static` fp8 layer would make of it, under `LinearCall::y_scale`. An
  /// infinity or a NaN gets the NaN code. It needs sm_89 or later.
  bool writes_codes = false;
};

/// The operands of one call, all on the device and of the layer's dtype. A stride is the number of elements from one
/// row to the next; zero means that the rows follow each other.
struct LinearCall {
  const void* weights = nullptr;  ///< What `Linear::load` filled.
  const void* x = nullptr;        ///< [m, in_features]
  void* y = nullptr;              ///< [m, out_features]. It must not overlap x.
  int64_t m = 0;
  const void* bias = nullptr;      ///< Takes the place of the layer's own.
  const void* residual = nullptr;  ///< The shape of y, and may be y itself, with the same stride.
  int64_t x_stride = 0;
  int64_t y_stride = 0;
  int64_t residual_stride = 0;
  void* workspace = nullptr;  ///< Aligned to 16 bytes. Calls that may run at the same time each need their own.
  size_t workspace_bytes = 0;
  void* stream = nullptr;  ///< A `CUstream` or `cudaStream_t`.

  /// If given, x is already quantised: it holds bytes of int8 or E4M3, as the layer's quant says, and stands for code ·
  /// scale. There are m scales, or with a `static` quant just one, which takes the place of the layer's own. A layer
  /// that does not quantise activations refuses this, and so does one with outliers.
  const float* x_scales = nullptr;

  /// A promise that no earlier work on the stream is still writing `weights`. From sm_90 on, the kernel then starts to
  /// load them while the one before it ends.
  bool constant_weights = false;

  const float* y_scale = nullptr;  ///< One, for a layer that `writes_codes` and for no other.
};

/// A sparse layer. It owns nothing on a device, so one layer can serve several. It uses the calling thread's current
/// CUDA context, is cheap to copy, and is safe to use from several threads and streams at once.
class Linear {
 public:
  explicit Linear(const HostWeight& weight, const LinearOptions& options = {});

  /// With the layer's bias, if it has one.
  Linear(const PackedModel& model, std::string_view name, const LinearOptions& options = {});

  /// One gated layer from two of the same shape, pattern and quant.
  Linear(const PackedModel& model, std::string_view gate, std::string_view up, LinearOptions options);

  /// One layer whose output is those of `layers` side by side, as for query, key and value. They must agree in all but
  /// their rows and biases, and none may be gated.
  static Linear join(Span<Linear> layers);

  /// The layer that gives y's columns from `start` up to `stop`. `start` is a multiple of the rows in a sparsity block,
  /// and in a block of scales, and of 64 if the quant has wide rows.
  Linear slice_outputs(int64_t start, int64_t stop) const;

  /// The layer that takes x's columns from `start` up to `stop`. `start` is a multiple of the columns in a group of the
  /// pattern, and of scales. The slices' results sum to the whole, as only the one that starts at 0 has the bias.
  Linear slice_inputs(int64_t start, int64_t stop) const;

  int64_t in_features() const;
  int64_t out_features() const;
  DType dtype() const;
  Pattern pattern() const;

  /// As in `w4a16,group=64`, or `none`.
  std::string quant() const;

  /// Of the weight and the bias.
  size_t device_bytes() const;

  /// Fills `device_bytes()` of device memory, aligned to 16 bytes, and returns when that is done.
  void load(void* weights) const;

  /// Enough for any call of up to `m` rows.
  size_t workspace_bytes(int64_t m) const;

  /// Compiles and loads all that calls of up to `max_m` rows need. Otherwise the first call of each size does.
  void prepare(int64_t max_m) const;

  /// Launches on the call's stream. Once prepared it neither allocates nor waits, so a CUDA graph can capture it.
  void run(const LinearCall& call) const;

  PlanInfo plan(int64_t m) const;

 private:
  class State;
  explicit Linear(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

}  // namespace nmgen
