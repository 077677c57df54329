#pragma once

#include <span>
#include <vector>

#include "formats/weight/packed_weight.hpp"
#include "layouts/atoms.cuh"
#include "layouts/bands.cuh"
#include "layouts/records.cuh"
#include "layouts/scales.cuh"

namespace nmgen {

// A weight's layout follows from its pattern, dtype and quant alone, so one copy serves every batch size and family.

/// Most tall grains of 16-bit layers, unquantised or with both operands in int8, are a condensed matrix and a table.
bool is_in_bands(const WeightInfo& info);

/// True of bands and, but for a few rare quants, of 2:4 and dense weights of 16-bit layers. All others are in records.
bool is_in_atoms(const WeightInfo& info);

/// Whether the tensor cores could take the weight in records: it is not quantised, and a group fits in a step.
bool has_tensor_records(const WeightInfo& info);

/// Whether those records expand to 2:4, and not to dense.
bool fits_two_of_four(const WeightInfo& info);

/// What decides the layout. A gated weight's rows are interleaved, which leaves it no bands.
WeightInfo laid_out(WeightInfo info, bool gated);

/// The dense matrix that the values of a weight in bands make. Any other weight is as it was.
WeightInfo condensed(WeightInfo info);

/// How the tensor cores want x: as it is, or as staging/spread_x.cuh or staging/transpose_x.cuh leaves it.
enum class XForm { rows, spread, transposed };
XForm x_form(const WeightInfo& info);

/// The 16-bit values in a row of spread x. fp32 is split into `parts`, which are at most three.
int64_t spread_columns(const WeightInfo& info, int parts = 3);

/// Whether the layout's columns are in another order than those of x, as they are in atoms with group ids.
bool permutes_columns(const WeightInfo& info);

kernels::AtomLayout atom_layout(const WeightInfo& info);
kernels::RecordLayout record_layout(const WeightInfo& info);
kernels::BandLayout band_layout(const WeightInfo& info);
kernels::ScaleLayout scale_layout(const WeightInfo& info);

/// With the padding. A warp on the CUDA cores takes two strips of records.
int64_t layout_rows(const WeightInfo& info);

/// Of a value of x, as mainloops see it.
int operand_bytes(const WeightInfo& info);

int64_t layout_bytes(const WeightInfo& info);

/// The weight's row that a row of its layout holds.
constexpr int64_t source_row(const WeightInfo& info, bool gated, int64_t row) {
  return gated ? row % 2 * (info.n / 2) + row / 2 : row;
}

/// If `gated`, the two halves of the rows are interleaved, so that each gate's row is followed by its up projection's.
std::vector<std::byte> to_layout(const PackedWeight& weight, bool gated);
PackedWeight from_layout(std::span<const std::byte> bytes, const WeightInfo& given, bool gated);

}  // namespace nmgen
