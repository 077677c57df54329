// Kernels of a few lines, which run on any Device.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/device.hpp"
#include "support/random.hpp"

namespace nmgen::emulator {

using Words = std::vector<uint32_t>;

/// What no kernel wrote, and what poisoned memory holds.
constexpr uint32_t poisoned = 0xffffffff;

struct TinyArguments {
  EncodedTensorMap in_map;
  EncodedTensorMap out_map;
  const void* in;
  void* out;
};

struct TinyKernel {
  /// It has everything in ptx/, the activations, and the names that `kernel()` declares.
  std::string body;
  int threads = 32;
  int cluster = 1;
  int clusters = 1;
  int shared_bytes = 4096;
  bool pdl = false;
  Words input = Words(256, 7);
  size_t output_words = 256;

  /// Views of the input and the output, without their `data`.
  std::optional<TiledMatrix> in_matrix;
  std::optional<TiledMatrix> out_matrix;

  Kernel kernel() const {
    const std::string source = R"(
#include "linear/epilogue.cuh"
#include "ptx/logarithm.cuh"
#include "ptx/mma.cuh"
#include "ptx/numbers.cuh"
#include "ptx/pairs.cuh"
#include "ptx/tma_stacks.cuh"
#include "ptx/thread.cuh"
#include "ptx/wgmma_8bit.cuh"
#include "ptx/wgmma_outer.cuh"
#include "ptx/wgmma_tiles.cuh"
using namespace kernels;
using namespace kernels::ptx;
struct Arguments { TensorMap in_map, out_map; const u32* in; u32* out; };
extern "C" __global__ void __launch_bounds__()" +
                               std::to_string(threads) + R"(, 1) tiny(const __grid_constant__ Arguments arguments) {
  const TensorMap &in_map = arguments.in_map, &out_map = arguments.out_map;
  const int t = thread_index(), block = block_index();
  const u32* in = arguments.in;
  u32* out = arguments.out;
  u32* shared = &shared_memory<u32>();
  const auto* in4 = reinterpret_cast<const Words4*>(in);
  auto *out4 = reinterpret_cast<Words4*>(out), *shared4 = reinterpret_cast<Words4*>(shared);
  auto* barriers = reinterpret_cast<Barrier*>(shared + 1000);
#line 1 "body"
)" + body + "\n}\n";
    return {"tiny", source, threads, shared_bytes, cluster, pdl};
  }

  Words run_on(Device& device) const {
    const auto input_bytes = std::as_bytes(std::span(input));
    const auto in = device.allocate(input_bytes.size());
    const auto out = device.allocate(output_words * sizeof(uint32_t));
    device.upload(in.get(), input_bytes);
    device.fill(out.get(), std::byte{0xff}, output_words * sizeof(uint32_t));

    const auto encode = [&](std::optional<TiledMatrix> matrix, const void* data) {
      if (!matrix) return EncodedTensorMap{};
      matrix->data = data;
      return device.encode(*matrix);
    };
    const TinyArguments arguments{encode(in_matrix, in.get()), encode(out_matrix, out.get()), in.get(), out.get()};
    const auto function = device.load(kernel(), device.compiler().compile(kernel(), device.target()).binary);
    function->launch(cluster * clusters, std::as_bytes(std::span(&arguments, 1)), nullptr);

    Words output(output_words);
    device.download(std::as_writable_bytes(std::span(output)), out.get());
    return output;
  }
};

/// `word(i)` for each i below `count`.
template <class Word>
Words tabulate(size_t count, Word word) {
  Words words(count);
  for (size_t i = 0; i < count; ++i) words[i] = word(static_cast<int>(i));
  return words;
}

inline Words random_words(size_t count) {
  Random random(count);
  return tabulate(count, [&](int) { return static_cast<uint32_t>(random.bits()); });
}

}  // namespace nmgen::emulator
