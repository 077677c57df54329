// What a consumer of any pass has: its places in the rings, its products, and its turns at the tensor cores.
#pragma once

#include "masks/scores.cuh"
#include "masks/warpgroup/pipeline.cuh"
#include "ptx/wgmma_tiles.cuh"

namespace kernels::masks {

template <class Config>
class Consumer {
  using Shared = Pipeline<Config>;
  static constexpr int depth_bytes = 32;  ///< Of one product.

 public:
  explicit Consumer(const SweepArguments& arguments) : arguments_(arguments) {
    if (warpgroup_ == 1) pass_turn();
  }

  void finish() const {
    if (warpgroup_ == 0) take_turn();
  }

 protected:
  static Shared& shared() { return Shared::get(); }

  /// The shuffles show the assembler that a warp's lanes branch together.
  static Item item_in(int stage) {
    Item item = shared().items[stage];
    item.steps = ptx::shuffle(item.steps, 0);
    return item;
  }

  StepScores<Config> step_in(int stage, const Item& item) const {
    return {arguments_.call, item, shared().steps[stage], &shared().patterns[stage]};
  }

  /// With `pingpong`, the warpgroups queue their products in turn, so that one's softmax meets the other's products.
  void take_turn() const {
    if constexpr (Config::pingpong) ptx::sync_warps(1 + warpgroup_, consumer_threads);
  }

  void pass_turn() const {
    if constexpr (Config::pingpong) ptx::arrive_at_warps(2 - warpgroup_, consumer_threads);
  }

  /// Shows the products what the warpgroup has written to shared memory.
  void publish() const {
    ptx::publish_to_tma();
    ptx::sync_warps(3 + warpgroup_, ptx::warpgroup_size);
  }

  /// Starts the dot product of each own token with each streamed one.
  template <class T, class Sum, int Count>
  void start_dots(Sum (&dots)[Count], const typename Shared::OwnTile& own,
                  const typename Shared::StreamedTile& streamed) const {
    const u64 a = ptx::describe_swizzled_weights(own.panels[0][64 * warpgroup_]);
    const u64 b = ptx::describe_x(&streamed);
    ptx::begin_products();
    ptx::wgmma<T, true>(dots, a, b);
#pragma unroll
    for (int byte = depth_bytes; byte < Config::d * sizeof(T); byte += depth_bytes) {
      const auto place = [&](int tokens) {
        return (byte / panel_bytes * tokens * panel_bytes + byte % panel_bytes) / 16;
      };
      ptx::wgmma<T>(dots, a + place(tile_size), b + place(Config::step));
    }
    ptx::commit_products();
  }

  /// Starts to add the streamed tokens to the sums, each times its weight.
  template <int Count>
  static void start_sums(float (&sums)[Count], Words4 (&weights)[Config::step / 16],
                         const typename Shared::StreamedTile& streamed, int slice = 0) {
    constexpr int slice_panels = Config::slice_width * 2 / panel_bytes;
    const u64 b = ptx::describe_transposed_x(streamed.panels[slice * slice_panels], sizeof streamed.panels[0]);
#pragma unroll
    for (Words4& fragment : weights) ptx::pin(fragment);
    ptx::pin(sums);
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < Config::step / 16; ++i) {
      ptx::wgmma_transposed<typename Config::Value>(sums, weights[i], b + i * panel_bytes);
    }
    ptx::commit_products();
  }

  /// Waits for all but the latest `Pending` groups of products, which leaves `results` complete.
  template <int Pending>
  static void await(auto&... results) {
    ptx::wait_for_products<Pending>();
    (ptx::pin(results), ...);
  }

  /// `await<0>`, but only once `work` is done. The assembler would raise the wait to the last branch, above the very
  /// work that is to overlap the products. It cannot pass the loop of a barrier, here of a stage that is held already.
  void await_after(auto& work, auto& results) const {
    ptx::pin(work);
    second_.acquire();
    await<0>(results);
  }

  const SweepArguments& arguments_;
  RingReader<Config::own_stages> own_{shared().own_ring};
  RingReader<Config::stages> first_{shared().rings[0]};
  RingReader<Config::stages> second_{shared().rings[1]};

 private:
  const int warpgroup_ = ptx::shuffle(ptx::thread_index() / ptx::warpgroup_size, 0);
};

}  // namespace kernels::masks
