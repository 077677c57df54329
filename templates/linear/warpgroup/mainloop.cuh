// A consumer warp's products. Its warpgroup owns `slabs` slabs of 64 rows, and the warp one strip of each. A product is
// one slab by one tile of x.
//
// The next product is queued before the last has ended, so the tensor cores never wait for this warp, not even while it
// expands codes. Products take nearly all of shared memory's bandwidth, which makes the warp's own reads slow: it
// fetches one atom ahead, unless that would hold a stage that the pipeline cannot spare.
#pragma once

#include "linear/warpgroup/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace kernels {

template <class Config>
class WarpgroupMainloop {
  using Weights = typename Config::Weights;
  using Scheduler = TileScheduler<Config>;
  using Cursor = PipelineState<Config::stages, Config::turns>;
  static constexpr int slabs = Config::slabs;
  static constexpr int steps = Scheduler::steps / Config::turns;

  static constexpr int lead = Weights::fetches_ahead && (slabs == 2 || Config::stages >= 6 * Config::turns) ? 1 : 0;

  /// Fetching a bitmap is a long chain of shuffles, with too few warps to hide it. The assembler mixes it into the
  /// expansion of the atom before, if it follows that, and if a barrier before both shows that the lanes are together.
  static constexpr bool fetches_first = lead > 0 && RaggedWeights<Weights>;

  /// A product in flight still reads the metadata that was fetched for it, and any codes that were expanded. The loop
  /// must come round to the same registers, since a move between them would serialise the products.
  static constexpr int buffers = Weights::x_tiles == 1 && Weights::products_read_fetched ? lead + 2 : 2;
  static constexpr int period = buffers % slabs == 0 ? buffers : buffers * slabs;
  static_assert(slabs == 1 || slabs == 2);

 public:
  using Accum = typename Weights::Accumulator[slabs][Config::token_tile / 2];

  WarpgroupMainloop(const Stages<Config>& stages, StageBarriers<Config>& barriers)
      : stages_(stages), barriers_(barriers) {}

  void run(Accum& accum, const u8* /*weights*/, int /*row*/) {
    constexpr int atoms = steps * slabs;
    constexpr int looped = atoms > lead ? (atoms - lead) / period * period : 0;
    for (auto& slab : accum) ptx::pin(slab);
#pragma unroll
    for (int i = 0; i < smaller(lead, atoms); ++i) fetch(i);
#pragma unroll 1
    for (int first = 0; first < looped; first += period) {
#pragma unroll
      for (int i = 0; i < period; ++i) multiply_atom(accum, i, first + i > 0, true);
    }
    // The assembler would serialise every product for a period that is cut short while one is in flight.
    if constexpr (atoms % period != 0) ptx::wait_for_products<0>();
#pragma unroll
    for (int i = looped; i < atoms - lead; ++i) multiply_atom(accum, i, i > 0, true);
    if constexpr (lead > 0) multiply_atom(accum, atoms - 1, atoms > 1, false);
    ptx::wait_for_products<0>();
    for (auto& slab : accum) ptx::pin(slab);
    releaser_.release();
  }

 private:
  /// `atom` need be right only modulo `period`, and is a constant once the loops are unrolled.
  void multiply_atom(Accum& accum, int atom, bool follows_another, bool fetches) {
    const int slab = atom % slabs;
    if (lead == 0) fetch(atom);
    if (fetches_first && fetches) {
      await(atom + lead);
      ptx::sync_warp();
    }
#pragma unroll
    for (int tile = 0; tile < Weights::x_tiles; ++tile) {
      auto& expanded = expanded_[(atom * Weights::x_tiles + tile) % buffers];
      Weights::expand(fetched_[atom % buffers], tile, expanded);
      if (fetches_first && fetches) read(atom + lead);
      Weights::template start_products<false>(accum[slab], stages_.atoms[multiplying_.stage][first_strip_ + 4 * slab],
                                              fetched_[atom % buffers], expanded, stages_.x[multiplying_.stage], tile);
      ptx::commit_products();
      if (tile == Weights::x_tiles - 1) {
        if (slab == slabs - 1) multiplying_.advance();
        if (lead > 0 && !fetches_first && fetches) fetch(atom + lead);
      }
      ptx::wait_for_products<1>();
      if (follows_another && slab == 0 && tile == 0) releaser_.release();
    }
  }

  void fetch(int atom) {
    await(atom);
    read(atom);
  }

  void await(int atom) {
    if (atom % slabs != 0) return;
    ptx::wait(&barriers_.full[fetching_.stage], fetching_.parity);
    if (Weights::gathers_x) ptx::publish_to_tma();  // Products read as TMA does.
  }

  void read(int atom) {
    const int slab = atom % slabs;
    fetched_[atom % buffers] = Weights::fetch(stages_.atoms[fetching_.stage][Scheduler::strip(slab)], lane_);
    if (slab == slabs - 1) fetching_.advance();
  }

  const Stages<Config>& stages_;
  StageBarriers<Config>& barriers_;
  const int lane_ = ptx::thread_index() % warp_size;
  /// The shuffle shows the compiler that lanes agree.
  const int first_strip_ = ptx::shuffle(Scheduler::strip(0), 0) / 4 * 4;
  StageReleaser<Config> releaser_{barriers_};
  Cursor fetching_{Scheduler::turn()};
  Cursor multiplying_ = fetching_;
  typename Weights::Fetched fetched_[buffers];
  typename Weights::Fragments expanded_[buffers];
};

}  // namespace kernels
