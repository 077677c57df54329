// What a linear layer computes, apart from its values and its batch.
#pragma once

#include <string>

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

struct LinearOptions;

/// The enumerator's own name.
std::string_view name_of(Activation activation);
Activation parse_activation(std::string_view text);

double activate(Activation activation, double value);

/// How an fp32 layer may multiply.
enum class Fp32Products {
  accurate,  ///< On the tensor cores as six products in bf16, which are as accurate as fp32.
  fast,      ///< As three, which keep 16 bits of each operand.
  exact,     ///< Only on the CUDA cores.
};

constexpr Fp32Products fp32_products(bool exact, bool fast) {
  return exact ? Fp32Products::exact : fast ? Fp32Products::fast : Fp32Products::accurate;
}

/// Whether the kernel before such a layer can make its codes with no maximum. Only fp8 has a code to carry a NaN.
bool takes_static_fp8(const WeightInfo& weight);

struct LinearSpec {
  WeightInfo weight;
  Activation activation = Activation::none;
  bool gated = false;  ///< The first half of the rows is a gate, and the rest what it multiplies.
  Fp32Products fp32 = Fp32Products::accurate;  ///< Other dtypes ignore it.
  bool writes_codes = false;                   ///< y is fp8, under a scale that each call gives.

  static LinearSpec of(const WeightInfo& weight, const LinearOptions& options);

  /// As in `n=4096 k=4096 m=16 pattern=2:4 dtype=bf16`. It omits defaults, so that a new field changes no stored key,
  /// and the activation and `writes_codes`, so that all those variants share a winner.
  std::string key_fields(int64_t m) const;

  /// Reads what `key_fields` wrote, but for m.
  static LinearSpec parse(std::string_view key);

  /// Throws if kernels cannot index the weight, or if a gated one has an odd number of rows.
  void require_valid() const;

  int64_t output_columns() const { return gated ? weight.n / 2 : weight.n; }

  /// Of a value of x, as mainloops see it.
  int operand_bytes() const { return weight.quant.quantises_x() ? 1 : size_of(weight.dtype); }

  int output_bytes() const { return writes_codes ? 1 : size_of(weight.dtype); }

  /// Whether a compiled model may have it write the next layer's codes, so that it needs that variant too.
  bool may_feed_codes() const { return (gated || activation != Activation::none) && takes_static_fp8(weight); }

  /// Whether it is an fp32 layer that multiplies so.
  bool multiplies(Fp32Products products) const { return weight.dtype == DType::fp32 && fp32 == products; }

  /// Of bf16, into which the tensor cores' operands are split if they are fp32.
  int split_parts() const { return multiplies(Fp32Products::fast) ? 2 : 3; }

  bool operator==(const LinearSpec&) const = default;
};

/// What follows ` name=` in a key, up to the next space. Empty, or zero, if it has no such field.
std::string_view key_field(std::string_view key, std::string_view name);
int64_t key_number(std::string_view key, std::string_view name);

}  // namespace nmgen
