// What expanding a quantised weight's codes asks of a warp.
#pragma once

#include "layouts/atoms.cuh"

namespace nmgen {

/// For one atom.
constexpr double expansion_instructions(const kernels::AtomLayout& layout) {
  return layout.is_coded() ? 4 * layout.fragments() * 4.0 : 0;
}

/// For a lane's share of one atom, as it is stored.
constexpr int atom_registers(const kernels::AtomLayout& layout) {
  return layout.atom_bytes() / (4 * kernels::warp_size);
}

/// For the operands that a lane expands for one tile of x.
constexpr int expanded_registers(const kernels::AtomLayout& layout) {
  return layout.is_coded() ? 4 * layout.fragments() / layout.x_tiles() : 0;
}

}  // namespace nmgen
