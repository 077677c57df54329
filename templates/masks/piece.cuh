// Eight features of a head, which one load brings.
#pragma once

#include "masks/arguments.cuh"
#include "numbers/floats.cuh"

namespace kernels::masks {

template <class Config>
using Piece = Packed<typename Config::Value, 8>;

/// Zeros past the last token or feature.
template <class Config>
Piece<Config> load_piece(const Heads& from, int sequence, int token, int tokens, int head, int piece) {
  if (token >= tokens || piece >= Config::d / 8) return {};
  return reinterpret_cast<const Piece<Config>*>(from.of(sequence, token, head))[piece];
}

}  // namespace kernels::masks
