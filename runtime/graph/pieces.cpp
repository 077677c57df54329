#include "runtime/graph/pieces.hpp"

namespace nmgen {

Pieces cut_into_pieces(const DeviceIds& offsets, int longest, int granule, const GraphWork& work) {
  const int rows = offsets.size - 1;
  const kernels::Cutting cutting{offsets.data(), longest};
  const DeviceIds extra_before = work.array(rows + 1);
  const DeviceIds split_before = work.array(rows + 1);
  work.run(kernels::CountPieces{rows, cutting, extra_before.data(), split_before.data()});
  work.scan(extra_before);
  const int extra = work.last_of(extra_before);
  work.scan(split_before);
  const int split = extra > 0 ? work.last_of(split_before) : 0;

  const auto in_row_order = work.array<kernels::Piece>(rows + extra);
  const DeviceIds keys = work.array(rows + extra);
  Pieces pieces{work.array<kernels::Piece>(rows + extra), work.array<kernels::Piece>(split), extra + split};
  work.run(kernels::WritePieces{rows, cutting, extra_before.data(), split_before.data(), granule, in_row_order.data(),
                                keys.data(), pieces.split_rows.data()});
  const DeviceIds order = work.sort({keys}, /*largest=*/255).values;
  work.run(kernels::GatherPieces{order.size, in_row_order.data(), order.data(), pieces.all.data()});
  return pieces;
}

}  // namespace nmgen
