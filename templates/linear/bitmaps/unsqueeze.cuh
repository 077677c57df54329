// Writes the dense layout of a weight that is held as bitmaps, scales and all. A warp owns one atom.
#pragma once

#include "linear/bitmaps/bitmap_weights.cuh"
#include "linear/expand_arguments.cuh"

namespace kernels {

template <class Weights>
void unsqueeze_atom(const u8* weights, int strip, int step, u8* dense, int lane) {
  constexpr BitmapLayout layout = Weights::bitmaps();
  const u8* from = Weights::find_atom(weights, strip, step);
  u8* to = dense + layout.dense.atom_offset(strip, step);

  Weights::prefetch_atom(weights, strip, step, lane);
  u32 words[layout.dense.lane_words()];
  Weights::dense_words(from, Weights::read_at(from, 0, lane), words);

#pragma unroll
  for (int word = 0; word < layout.dense.lane_words(); ++word) {
    u8* place = to + Weights::bitmaps().dense_offset(lane, word);
    if constexpr (!layout.dense.is_coded()) {
      *reinterpret_cast<u32*>(place) = words[word];
    } else if (word % 4 == 0) {
      *reinterpret_cast<Words4*>(place) = {words[word], words[word + 1], words[word + 2], words[word + 3]};
    }
  }
  if (4 * lane < layout.scale_bytes()) {
    reinterpret_cast<u32*>(to + layout.dense.scales_offset())[lane] =
        reinterpret_cast<const u32*>(from + layout.scales_offset())[lane];
  }
}

template <class Config>
void unsqueeze(const ExpandArguments& arguments) {
  using Weights = typename Config::Weights;
  u8* dense = static_cast<u8*>(arguments.dense);
  const i64 thread = i64{ptx::block_index()} * Config::threads + ptx::thread_index();
  const auto atom = static_cast<u32>(thread / warp_size);

  ptx::wait_for_previous_kernel();
  if (atom < Config::strips * Weights::steps)
    unsqueeze_atom<Weights>(arguments.weights, atom / Weights::steps, atom % Weights::steps, dense, thread % warp_size);
  const auto* scales = reinterpret_cast<const Words4*>(arguments.weights + Config::scales_offset);
  for (i64 piece = thread; piece < Config::scale_pieces; piece += i64{ptx::block_count()} * Config::threads)
    reinterpret_cast<Words4*>(dense + Config::dense_scales_offset)[piece] = scales[piece];
}

}  // namespace kernels
