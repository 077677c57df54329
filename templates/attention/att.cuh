// The gradient of `att`, to which every edge adds. It is summed in a fixed order: each team has its piece's part, each
// block adds its teams of one head, and `att_gradient` adds the blocks.
#pragma once

#include "attention/destination.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// What a block of the sweep over rows leaves: the sums of its first `heads` teams, with all its others of their heads.
template <class Config>
struct BlockAtt {
  static constexpr int heads = smaller(Config::heads, Config::teams);
  static constexpr int team_floats = Config::att_parts * Config::d;
  static constexpr int floats = heads * team_floats;
};

/// The whole block calls it.
template <class Config, class Team, class Scorer>
void store_block_att(float* partials, const Team& team, const Scorer& scorer) {
  using Block = BlockAtt<Config>;
  constexpr int all_floats = Config::teams * Block::team_floats;
  float* shared = ptx::shared_memory<float[all_floats]>();
#pragma unroll
  for (int part = 0; part < Config::att_parts; ++part) {
    team.store_head(shared + ptx::thread_index() / Config::lanes * Block::team_floats + part * Config::d,
                    scorer.att_gradient(part));
  }
  ptx::sync_block();
#pragma unroll
  for (int done = 0; done < Block::floats; done += Config::threads) {
    const int first = done + ptx::thread_index();
    if (first >= Block::floats) break;
    float sum = 0;
#pragma unroll
    for (int before = 0; before < all_floats; before += Block::floats) {
      if (before + Block::floats <= all_floats || before + first < all_floats) sum += shared[before + first];
    }
    partials[i64{ptx::block_index()} * Block::floats + first] = sum;
  }
}

/// A block owns `vector` adjacent values of the gradient, and its threads share out the blocks of the sweep.
template <class Config>
void att_gradient(const AttentionArguments& arguments) {
  using Block = BlockAtt<Config>;
  constexpr int warps = Config::threads / warp_size;
  const int first = ptx::block_index() * Config::vector;
  const int head = first / Config::d % Config::heads;
  const int in_team = first / Config::d / Config::heads * Config::d + first % Config::d;
  ptx::wait_for_previous_kernel();

  float sums[Config::vector] = {};
#pragma unroll 8
  for (i64 block = ptx::thread_index(); block < arguments.att_blocks; block += Config::threads) {
    const int team = (head + Config::heads - block * Config::teams % Config::heads) % Config::heads;
    if (Config::heads > Block::heads && team >= Block::heads) continue;
    const auto part = *reinterpret_cast<const Packed<fp32, Config::vector>*>(
        arguments.partial_att + block * Block::floats + team * Block::team_floats + in_team);
#pragma unroll
    for (int i = 0; i < Config::vector; ++i) sums[i] += part[i];
  }

  auto& of_warps = ptx::shared_memory<float[Config::vector][warps]>();
#pragma unroll
  for (int i = 0; i < Config::vector; ++i) {
#pragma unroll
    for (int distance = warp_size / 2; distance > 0; distance /= 2) sums[i] += ptx::exchange(sums[i], distance);
    if (ptx::thread_index() % warp_size == 0) of_warps[i][ptx::thread_index() / warp_size] = sums[i];
  }
  ptx::sync_block();
  if (ptx::thread_index() >= Config::vector) return;
  float sum = 0;
  for (const float of_warp : of_warps[ptx::thread_index()]) sum += of_warp;
  arguments.operands.att_gradient[first + ptx::thread_index()] = sum;
}

}  // namespace kernels
