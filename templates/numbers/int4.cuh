// Signed integers of 4 bits, which only exist packed.
#pragma once

#include "numbers/int8.cuh"

namespace kernels {

struct int4_code {};

template <>
struct Number<int4_code> : SignedCodes<4> {};

}  // namespace kernels
