// The pipeline between the producer of attention over a mask and its two warpgroups of consumers.
//
// The own tiles have a ring of stages, and so has each streamed operand. Only the producer reads the index: it sends an
// Item with the own tiles, and with the first streamed operand, its Step and whatever else that needs.
#pragma once

#include "linear/warpgroup/pipeline.cuh"
#include "masks/strip.cuh"
#include "ptx/tma_stacks.cuh"

namespace kernels::masks {

constexpr int consumer_threads = 2 * ptx::warpgroup_size;

template <int Stages>
struct Ring {
  ptx::Barrier full[Stages];
  ptx::Barrier empty[Stages];

  void initialize() {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::initialize(&full[stage], 1);
      ptx::initialize(&empty[stage], consumer_threads / warp_size);
    }
  }
};

template <class Config>
struct Pipeline {
  using OwnTile = Tile<tile_size, Config::own_panels>;
  using StreamedTile = Tile<Config::step, Config::panels>;

  OwnTile own[Config::own_stages][Config::own_operands];
  StreamedTile streamed[2][Config::stages];
  Pattern patterns[Config::stages];
  RowTerms terms[Config::stages][Config::by_columns ? Config::step / RowTerms::rows : 1];
  TileScales scales[Config::stages];
  Step steps[Config::stages];
  Item items[Config::own_stages];
  Ring<Config::own_stages> own_ring;
  Ring<Config::stages> rings[2];

  static Pipeline& get() { return ptx::shared_memory<Pipeline>(); }
};

/// A consumer warp's place in a ring, of which it holds one stage at a time.
template <int Stages>
class RingReader {
 public:
  explicit RingReader(Ring<Stages>& ring) : ring_(ring) {}

  int acquire() const {
    ptx::wait(&ring_.full[state_.stage], state_.parity);
    return state_.stage;
  }

  void release() {
    ptx::sync_warp();
    if (ptx::thread_index() % warp_size == 0) ptx::arrive(&ring_.empty[state_.stage]);
    state_.advance();
  }

 private:
  Ring<Stages>& ring_;
  PipelineState<Stages> state_;
};

/// One thread, which runs on into the next item while the consumers finish theirs.
template <class Config>
class SweepProducer {
  using Shared = Pipeline<Config>;

 public:
  explicit SweepProducer(const WarpgroupSweepArguments& arguments) : arguments_(arguments) {}

  void run() {
    const Operands& call = arguments_.sweep.call;
    for_each_item(arguments_.sweep.items, [&](int number) {
      Sweep<Config> sweep(arguments_.sweep, number);
      const Item& item = sweep.item();
      const int key_head = Config::by_columns ? 0 : item.key_head(call);
      load_own(item);
#pragma unroll 1
      for (int left = item.steps; left > 0; --left, state_.advance()) {
        const Step step = sweep.next();
        load_step(step, item.sequence, Config::by_columns ? step.head : key_head);
      }
    });
  }

 private:
  template <int Tokens, int Panels>
  static void load(Tile<Tokens, Panels>& tile, const TensorMap& map, int sequence, int token, int head,
                   ptx::Barrier* full) {
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel) {
      ptx::tma_load_stacked(tile.panels[panel], map, panel * (panel_bytes / 2), token, head, sequence, full);
    }
  }

  void load_own(const Item& item) {
    Shared& shared = Shared::get();
    const int stage = own_state_.stage;
    ptx::Barrier* full = &shared.own_ring.full[stage];
    ptx::wait(&shared.own_ring.empty[stage], own_state_.parity ^ 1);
    shared.items[stage] = item;
    ptx::arrive_expecting(full, sizeof shared.own[stage]);
#pragma unroll
    for (int i = 0; i < Config::own_operands; ++i) {
      load(shared.own[stage][i], arguments_.own[i], item.sequence, item.first_token, item.head, full);
    }
    own_state_.advance();
  }

  void load_step(const Step& step, int sequence, int head) const {
    Shared& shared = Shared::get();
    const Operands& call = arguments_.sweep.call;
    const int stage = state_.stage;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::Barrier* full = &shared.rings[i].full[stage];
      const int pattern_bytes = i == 0 && step.pattern != 0 ? sizeof(Pattern) : 0;
      const int term_bytes = i == 0 && Config::by_columns ? sizeof shared.terms[stage] : 0;
      const int scale_bytes = i == 0 && Config::quantised ? sizeof(TileScales) : 0;
      ptx::wait(&shared.rings[i].empty[stage], state_.parity ^ 1);
      if (i == 0) shared.steps[stage] = step;
      ptx::arrive_expecting(full, sizeof(typename Shared::StreamedTile) + pattern_bytes + term_bytes + scale_bytes);
      load(shared.streamed[i][stage], arguments_.streamed[i], sequence, step.first_token, head, full);
      if (pattern_bytes > 0) load_bytes(&shared.patterns[stage], call.mask.pattern(step.pattern), pattern_bytes, full);
      if (term_bytes > 0)
        load_bytes(shared.terms[stage], call.terms_of(sequence, head, step.first_token), term_bytes, full);
      if (scale_bytes > 0) {
        const TileScales* scales = call.tile_scales_of(sequence, head) + static_cast<u32>(step.first_token) / tile_size;
        load_bytes(&shared.scales[stage], scales, scale_bytes, full);
      }
    }
  }

  static void load_bytes(void* to, const void* from, int bytes, ptx::Barrier* full) {
    ptx::tma_load_bytes(to, from, bytes, full, ptx::cache_policy(false));
  }

  const WarpgroupSweepArguments& arguments_;
  PipelineState<Config::own_stages> own_state_;
  PipelineState<Config::stages> state_;
};

/// Runs a block. `Consumer` is made from the arguments, and runs once for each item.
template <class Config, class Consumer>
void run_pipeline(const WarpgroupSweepArguments& arguments) {
  static_assert(sizeof(Pipeline<Config>) <= Config::shared_bytes && Config::own_tokens == tile_size);
  Pipeline<Config>& shared = Pipeline<Config>::get();
  if (ptx::thread_index() == consumer_threads) {
    for (int i = 0; i < Config::own_operands; ++i) ptx::prefetch(arguments.own[i]);
    for (const TensorMap& map : arguments.streamed) ptx::prefetch(map);
    shared.own_ring.initialize();
    for (auto& ring : shared.rings) ring.initialize();
    ptx::publish_barriers();
  }
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  if (ptx::thread_index() >= consumer_threads) {
    ptx::lower_registers<24>();
    if (ptx::thread_index() == consumer_threads) SweepProducer<Config>(arguments).run();
  } else {
    ptx::raise_registers<240>();
    Consumer consumer(arguments.sweep);
    for_each_item(arguments.sweep.items, [&](int) { consumer.run(); });
    consumer.finish();
  }
}

}  // namespace kernels::masks
