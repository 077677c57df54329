// Both passes over a mask on `mma`, after FlashAttention-2 (Dao, 2023).
//
// A block owns one item, and a warp 16 of its tokens. All threads copy the next step's tokens into one of two stages
// while they multiply those in the other. The sweeps are those of masks/warpgroup_backward.cuh.
#pragma once

#include "masks/gradients.cuh"
#include "masks/softmax.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"

namespace kernels::masks {

template <class Config>
class MultistageSweep {
  using T = typename Config::Value;
  using OwnTile = Tile<Config::own_tokens, Config::panels>;
  using StreamedTile = Tile<Config::step, Config::panels>;
  using Scores = float[Config::step / 2];

  struct Shared {
    OwnTile own[Config::own_operands];
    StreamedTile streamed[2][2];
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes && Config::threads == Config::own_tokens / 16 * warp_size);

 public:
  explicit MultistageSweep(const SweepArguments& arguments)
      : arguments_(arguments), sweep_(arguments, ptx::block_index()) {}

  const Item& item() const { return sweep_.item(); }

  /// Calls `visit(step, scores)` with each step's tokens in shared memory.
  void for_each_step(auto&& visit) {
    const Operands& call = arguments_.call;
    if (item().steps == 0) return;
#pragma unroll
    for (int i = 0; i < Config::own_operands; ++i) {
      copy(shared().own[i], arguments_.own[i], item().first_token, item().head, Config::by_columns);
    }
    Step next = start_step(stage_);
#pragma unroll 1
    for (int left = item().steps; left > 0; --left, stage_ ^= 1) {
      const Step step = next;
      const StepScores<Config> scores(call, item(), step, call.mask.pattern(step.pattern));
      ptx::wait_for_copies<0>();
      ptx::sync_block();
      if (left > 1) next = start_step(stage_ ^ 1);
      visit(step, scores);
    }
  }

  /// The dot product of each own token with each streamed one, in the first or the second operands.
  void find_dots(Scores& dots, int operand) const {
    OwnTile& own = shared().own[operand];
    StreamedTile& streamed = shared().streamed[stage_][operand];
    for (float& dot : dots) dot = 0;
#pragma unroll
    for (int k = 0; k < ceil_div(Config::d, 16); ++k) {
      const Words4 a =
          ptx::load_matrices(own.piece(ptx::thread_index() / warp_size * 16 + lane_ % 16, 2 * k + lane_ / 16));
#pragma unroll
      for (int token = 0; token < Config::step; token += 16) {
        const Words4 b = ptx::load_matrices(streamed.piece(token + lane_ / 16 * 8 + lane_ % 8, 2 * k + lane_ / 8 % 2));
        ptx::mma<T>(dots + token / 2, a, b.at[0], b.at[1]);
        ptx::mma<T>(dots + token / 2 + 4, a, b.at[2], b.at[3]);
      }
    }
  }

  /// Adds the tokens of a streamed operand to the sums, each times its weight.
  void add_weighted(float (&sums)[Config::slice_width / 2], const Scores& weights, int operand) const {
    StreamedTile& streamed = shared().streamed[stage_][operand];
    auto& slice = *reinterpret_cast<Tile<Config::step, Config::slice_width / 64>*>(
        streamed.panels[item().slice * (Config::slice_width / 64)]);
    Words4 fragments[Config::step / 16];
    round_to_fragments<T>(weights, fragments);
#pragma unroll
    for (int k = 0; k < Config::step / 16; ++k) {
#pragma unroll
      for (int feature = 0; feature < smaller(Config::slice_width, Config::d); feature += 16) {
        const Words4 b = ptx::load_transposed_matrices(slice.piece(16 * k + lane_ % 16, feature / 8 + lane_ / 16));
        ptx::mma<T>(sums + feature / 2, fragments[k], b.at[0], b.at[1]);
        ptx::mma<T>(sums + feature / 2 + 4, fragments[k], b.at[2], b.at[3]);
      }
    }
  }

 private:
  static Shared& shared() { return ptx::shared_memory<Shared>(); }

  Step start_step(int stage) {
    const Step step = sweep_.next();
    const int head = Config::by_columns ? step.head : key_head_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy(shared().streamed[stage][i], arguments_.streamed[i], step.first_token, head, !Config::by_columns);
    }
    ptx::commit_copies();
    return step;
  }

  /// What lies past the tokens or the features comes as zeros.
  template <int Tokens>
  void copy(Tile<Tokens, Config::panels>& to, const Heads& from, int first_token, int head, bool is_of_columns) const {
    constexpr int pieces = OwnTile::pieces;
    const int tokens = arguments_.call.mask.shape.tokens(is_of_columns);
#pragma unroll
    for (int first = 0; first < Tokens; first += Config::threads / pieces) {
      const int token = first + ptx::thread_index() / pieces;
      if (token >= Tokens) break;
      const auto* row =
          reinterpret_cast<const Words4*>(from.of(item().sequence, smaller(first_token + token, tokens - 1), head));
#pragma unroll
      for (int panel = 0; panel < Config::panels; ++panel) {
        const int place = panel * pieces + ptx::thread_index() % pieces;
        const bool is_feature = Config::d == Config::width || place < Config::d / 8;
        ptx::copy_async(to.piece(token, place), row + (is_feature ? place : 0),
                        is_feature && first_token + token < tokens ? sizeof(Words4) : 0);
      }
    }
  }

  const SweepArguments& arguments_;
  Sweep<Config> sweep_;
  const int lane_ = ptx::thread_index() % warp_size;
  const int key_head_ = item().key_head(arguments_.call);
  int stage_ = 0;
};

template <class Config>
void multistage_forward(const SweepArguments& arguments) {
  ptx::wait_for_previous_kernel();
  MultistageSweep<Config> sweep(arguments);
  OnlineSoftmax<Config> softmax(arguments.call, sweep.item());
  float sums[Config::width / 2] = {};
  sweep.for_each_step([&](const Step&, const StepScores<Config>& step) {
    float scores[Config::step / 2];
    sweep.find_dots(scores, 0);
    softmax.weigh(scores, step);
    softmax.correct(sums);
    sweep.add_weighted(sums, scores, 1);
  });
  softmax.store(sums);
}

template <class Config>
void multistage_backward(const SweepArguments& arguments) {
  ptx::wait_for_previous_kernel();
  MultistageSweep<Config> sweep(arguments);
  const ScoreGradients<Config> gradients(arguments.call, sweep.item());
  typename ScoreGradients<Config>::Sums sums = {};
  sweep.for_each_step([&](const Step& place, const StepScores<Config>& step) {
    const RowTerms* terms = arguments.call.terms_of(sweep.item().sequence, place.head, place.first_token);
    float probabilities[Config::step / 2];
    float of_scores[Config::step / 2];
    sweep.find_dots(probabilities, 0);
    gradients.find_probabilities(probabilities, step, terms);
    sweep.find_dots(of_scores, 1);
    gradients.find_gradients(probabilities, of_scores, step, terms);
    sweep.add_weighted(sums[0], of_scores, 0);
    if constexpr (Config::by_columns) sweep.add_weighted(sums[1], probabilities, 1);
  });
  gradients.store(arguments.results, sums);
}

}  // namespace kernels::masks
