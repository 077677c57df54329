// The floor of a problem: reads as many bytes as its weights must have, and does nothing else. A block owns one
// run of them, and a thread `loads` pieces of 16 bytes.
#pragma once

#include "base.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void read_only(const ReadOnlyArguments& arguments) {
  const i64 first = i64{ptx::block_index()} * Config::threads * Config::loads + ptx::thread_index();
  Words4 loaded[Config::loads] = {};
#pragma unroll
  for (int i = 0; i < Config::loads; ++i) {
    const i64 index = first + i * Config::threads;
    if (index < arguments.count) loaded[i] = ptx::stream_weights(arguments.data + index);
  }
  u32 digest = 0;
  for (const Words4& words : loaded) digest += words.at[0] ^ words.at[1] ^ words.at[2] ^ words.at[3];
  if (digest == 0x12345678) *arguments.sink = digest;  // The loads would be dropped if nothing depended on them.
}

}  // namespace kernels
