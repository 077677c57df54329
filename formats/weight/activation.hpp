#pragma once

#include "nmgen/types.hpp"

namespace nmgen {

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

}  // namespace nmgen
