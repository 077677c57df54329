#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/packed_weight.hpp"
#include "generator/target.hpp"
#include "layouts/atoms.cuh"
#include "layouts/records.cuh"
#include "layouts/scales.cuh"

namespace nmgen {

// A weight's layout follows from its pattern, dtype and quant alone, so one copy serves every batch size and family.

/// The tensor cores take 2:4 and dense weights of 16-bit layers, but for a few rare quants. All others are in records.
bool is_in_atoms(const WeightInfo& info);

/// Whether the layout's columns are in another order than those of x, as they are in atoms with group ids.
bool permutes_columns(const WeightInfo& info);

/// Hopper only emulates `mma` on fp8, in dozens of instructions.
bool suits_mma(const WeightInfo& info, const Target& target);

kernels::AtomLayout atom_layout(const WeightInfo& info);
kernels::RecordLayout record_layout(const WeightInfo& info);
kernels::ScaleLayout scale_layout(const WeightInfo& info);

/// Of a value of x, as mainloops see it.
int operand_bytes(const WeightInfo& info);

/// The template that reads a layout, as generated source includes it and names it.
struct Decoder {
  std::string header;
  std::string type;
};
Decoder decoder_of(const WeightInfo& info);

int64_t layout_bytes(const WeightInfo& info);

/// The weight's row that a row of its layout holds.
constexpr int64_t source_row(const WeightInfo& info, bool gated, int64_t row) {
  return gated ? row % 2 * (info.n / 2) + row / 2 : row;
}

/// If `gated`, the two halves of the rows are interleaved, so that each gate's row is followed by its up projection's.
std::vector<std::byte> to_layout(const PackedWeight& weight, bool gated);
PackedWeight from_layout(std::span<const std::byte> bytes, const WeightInfo& info, bool gated);

}  // namespace nmgen
