// Lays x out as the tensor cores take records: each record's columns, padded with zeros to whole spans. A span of fp32
// becomes its `parts` in bf16, the smallest first. A block owns a run of one token, and a thread eight columns of a
// span.
#pragma once

#include "layouts/records.cuh"
#include "linear/staging/arguments.cuh"
#include "linear/staging/x_row.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void spread_x(const StagingArguments& arguments) {
  using T = typename Config::Value;
  constexpr int span = RecordLayout::span_columns;
  constexpr int record_width = Config::record_spans * span;
  constexpr int pieces = Config::spans * span / piece_columns;
  constexpr int runs = ceil_div(pieces, Config::threads);
  const i64 token = ptx::block_index() / runs;
  const int first = (ptx::block_index() % runs * Config::threads + ptx::thread_index()) * piece_columns;
  const int in_record = first % record_width;
  const int column = first / record_width * Config::record_columns + in_record;
  const T* row = static_cast<const T*>(arguments.x) + token * arguments.x_stride;
  u16* to = static_cast<u16*>(arguments.staged_x) + token * arguments.staged_stride;

  ptx::wait_for_previous_kernel();
  if (first >= Config::spans * span) return;
  const int count = smaller(Config::record_columns - in_record, Config::k - column);
  const Vector<T, piece_columns> values = load_some(row + column, count);
  if constexpr (is_same<T, fp32>) {
    Words4 parts[Config::parts];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Words4 split = split_pair<Config::parts>(values.at[2 * i], values.at[2 * i + 1]);
#pragma unroll
      for (int part = 0; part < Config::parts; ++part) parts[Config::parts - 1 - part].at[i] = split.at[part];
    }
    to += first / span * Config::split_span_columns + first % span;
#pragma unroll
    for (int part = 0; part < Config::parts; ++part) *reinterpret_cast<Words4*>(to + part * span) = parts[part];
  } else {
    *reinterpret_cast<Vector<T, piece_columns>*>(to + first) = values;
  }
}

}  // namespace kernels
