// Rounds a layer's trained values, and puts them in its layout. A thread has one piece, which stays together there.
#pragma once

#include "linear/scatter_arguments.cuh"
#include "numbers/floats.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void scatter(const ScatterArguments& arguments) {
  using Given = Packed<typename Config::Given, Config::piece>;
  using Held = Packed<typename Config::Value, Config::piece>;
  const i64 number = i64{ptx::block_index()} * Config::threads + ptx::thread_index();
  if (number >= arguments.pieces) return;
  const Given given = static_cast<const Given*>(arguments.values)[number];
  Held& held = static_cast<Held*>(arguments.layout)[static_cast<const typename Config::Slot*>(arguments.slots)[number]];
  if constexpr (is_same<Given, Held>) {
    held = given;
  } else {
    float values[Config::piece];
#pragma unroll
    for (int i = 0; i < Config::piece; ++i) values[i] = given[i];
    held = Held::rounded(values);
  }
}

}  // namespace kernels
