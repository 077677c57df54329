// Signed integers of 2 to 7 bits, which only exist packed.
#pragma once

#include "numbers/int8.cuh"

namespace kernels {

template <int Bits>
struct IntegerCode {};

template <int Bits>
struct Number<IntegerCode<Bits>> : SignedCodes<Bits> {};

}  // namespace kernels
