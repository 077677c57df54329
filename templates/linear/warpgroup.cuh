// Any batch on Hopper's tensor cores.
//
// It is persistent and warp-specialised. A block owns tiles of `row_tile` rows by `token_tile` tokens, one after
// another (warpgroup/scheduler.cuh), and a consumer warp 16 rows of each of its warpgroup's slabs. A producer fills the
// stages of a pipeline (warpgroup/pipeline.cuh), and runs on into the next tile while the consumers multiply
// (warpgroup/mainloop.cuh) and store.
//
//                                 tokens
//   warpgroup 0   slab 0   | warp 0: 16 rows |
//                          | ...             |
//                          | warp 3: 16 rows |
//                 slab 1   | ...             |
//   warpgroup 1   ...
#pragma once

#include "linear/warpgroup/pipeline.cuh"
#include "linear/warpgroup/promoting.cuh"
#include "linear/warpgroup/skipping.cuh"
#include "linear/warpgroup/split_k.cuh"
#include "linear/warpgroup/tma_store.cuh"

namespace kernels {

template <class Config>
class WarpgroupBlock {
  using Scheduler = TileScheduler<Config>;
  using Loader = typename Conditional<Config::skips, SkippingProducer<Config>, Producer<Config>>::Type;
  using EveryStep =
      typename Conditional<(Config::run_blocks > 0), PromotingMainloop<Config>, WarpgroupMainloop<Config>>::Type;
  using Mainloop = typename Conditional<Config::skips, SkippingMainloop<Config>, EveryStep>::Type;
  using Split = SplitK<Config>;
  using Turns = SlicedK<Config>;
  static constexpr int consumer_threads = Config::turns * Scheduler::turn_threads;

  /// The boxes for y come first, and the rest after them: swizzled tiles start at multiples of 1024 bytes.
  struct Shared {
    Stages<Config> stages;
    StageBarriers<Config> barriers;
    ptx::Barrier accum_arrived;
  };
  static_assert(TmaStore<Config>::bytes + sizeof(Shared) <= Config::shared_bytes);
  static_assert(Config::split == 1 || sizeof(typename Split::Inbox) <= sizeof(Stages<Config>));
  static_assert(Config::turns == 1 ||
                (sizeof(typename Turns::Scratch) <= sizeof(Stages<Config>) && Config::slabs == 1));

 public:
  explicit WarpgroupBlock(const WarpgroupArguments& arguments) : arguments_(arguments) {}

  void run() const {
    set_up();
    if (ptx::thread_index() >= consumer_threads) {
      if constexpr (Config::consumer_registers > 0) ptx::lower_registers<Config::producer_registers>();
      if (ptx::thread_index() < consumer_threads + larger(XLoader<Config>::threads, weight_loaders<Config>))
        Loader(arguments_, shared().stages, shared().barriers).run();
    } else {
      if constexpr (Config::consumer_registers > 0) ptx::raise_registers<Config::consumer_registers>();
      consume();
    }
  }

 private:
  static u8* boxes() { return &ptx::shared_memory<u8>(); }
  static Shared& shared() { return *reinterpret_cast<Shared*>(boxes() + TmaStore<Config>::bytes); }

  void set_up() const {
    const int thread = ptx::thread_index();
    if (thread == consumer_threads && !RaggedWeights<typename Config::Weights>) ptx::prefetch(arguments_.weights.whole);
    if (thread == consumer_threads && !Config::Weights::gathers_x) ptx::prefetch(arguments_.x.whole);
    Config::Weights::prefetch_tables(arguments_.call.weights, Config::threads);
    if (thread < Config::stages) {
      shared().barriers.initialize(thread, weight_loaders<Config> + XLoader<Config>::arrivals);
      if (Config::split > 1 && thread == 0) ptx::initialize(&shared().accum_arrived, 1);
      ptx::publish_barriers();
    }
    ptx::sync_block();
    if constexpr (Scheduler::partners > 1) {
      ptx::arrive_at_cluster();
      ptx::wait_for_cluster();
    }
  }

  void consume() const {
    const int lane = ptx::thread_index() % warp_size;
    const TmaStore<Config> writer(arguments_, boxes());
    const Scheduler scheduler;
    Mainloop mainloop(shared().stages, shared().barriers);
    ptx::wait_for_previous_kernel();

    ProductTiles<Config>::for_each(arguments_, scheduler, [&](const LinearArguments& call, int row, int token, int) {
      const auto epilogue_of = [&](int slab) {
        return Epilogue<Config>(call, row + Scheduler::strip(slab) * AtomLayout::rows + lane_row(lane));
      };
      const Epilogue<Config> epilogues[] = {epilogue_of(0), epilogue_of(Config::slabs - 1)};
      epilogues[0].prefetch_x_scales(token, lane);
      typename Mainloop::Accum accum = {};
      mainloop.run(accum, call.weights, row);

      if constexpr (Config::turns > 1) {
        if (!Turns::add(accum[0], reinterpret_cast<typename Turns::Scratch&>(shared().stages))) return;
      }
      if constexpr (Config::split > 1) {
        typename Split::OwnAccum own;
        Split::add(accum, reinterpret_cast<typename Split::Inbox&>(shared().stages), &shared().accum_arrived, own);
        store(own, epilogues, writer, row, token + scheduler.slice * Split::own_tokens, call.m);
      } else {
        store(accum, epilogues, writer, row, token, call.m);
      }
    });
    if constexpr (Config::boxes > 0) writer.drain();
  }

  template <class Accumulator, int Count>
  void store(const Accumulator (&accum)[Config::slabs][Count], const Epilogue<Config>* epilogues,
             const TmaStore<Config>& writer, int row, int token, i64 m) const {
    const int own_token = token + lane_token(ptx::thread_index() % warp_size);
#pragma unroll
    for (int slab = 0; slab < Config::slabs; ++slab) {
      StripAccum<2 * Count> strip(accum[slab]);
      epilogues[slab].finish(own_token, strip);
      if constexpr (Config::boxes > 0) {
        writer.write(slab, row + Scheduler::strip(slab) / 4 * 4 * AtomLayout::rows, token, m, strip);
      } else {
        epilogues[slab].write(own_token, strip);
      }
    }
  }

  const WarpgroupArguments& arguments_;
};

template <class Config>
void warpgroup(const WarpgroupArguments& arguments) {
  static_assert(TensorWeights<typename Config::Weights>);
  WarpgroupBlock<Config>(arguments).run();
}

}  // namespace kernels
