// The softmax's backward pass, which works the probabilities out again from the forward pass's statistics:
//
//   the gradient of a score = probability · (the gradient of the probability - delta)
#pragma once

#include "masks/piece.cuh"
#include "masks/scores.cuh"

namespace kernels::masks {

template <class Config>
class ScoreGradients {
  static constexpr int count = StepScores<Config>::count;

 public:
  static constexpr int results = Config::by_columns ? 2 : 1;
  using Sums = float[results][Config::slice_width / 2];

  ScoreGradients(const Operands& call, const Item& item) : call_(call), item_(item) {
    if constexpr (!Config::by_columns) {
      const RowTerms& terms = *call.terms_of(item.sequence, item.head, item.first_token + own_token(0));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = own_token(half) % RowTerms::rows;
        own_[half] = {terms.top[row], terms.log2_total[row], terms.delta[row]};
      }
    }
  }

  /// From products to probabilities. By columns, `terms` are those of the step's rows.
  void find_probabilities(float (&scores)[count], const StepScores<Config>& step, const RowTerms* terms) const {
    step.finish(scores);
    const float unit = score_unit<Config>(call_);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Row row = row_of(terms, i);
      scores[i] = ptx::fast_exp2((scores[i] - row.top) * unit - row.log2_total);
    }
  }

  /// From the gradients of the probabilities to those of the scores. It also drops probabilities.
  void find_gradients(float (&probabilities)[count], float (&gradients)[count], const StepScores<Config>& step,
                      const RowTerms* terms) const {
    const u64 key = step.dropout_key();
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const bool is_dropped = step.is_dropped(key, i);
      gradients[i] = probabilities[i] * ((is_dropped ? 0 : gradients[i] * kept_factor()) - row_of(terms, i).delta);
      if (is_dropped) probabilities[i] = 0;
    }
    if constexpr (Config::bias && !Config::by_columns) step.store_bias_gradient(gradients);
  }

  void store(const Heads* to, const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < results; ++i) {
      const float factor = i == 0 ? call_.scale : kept_factor();
      store_strip<Config>(to[i], call_.mask.shape.tokens(Config::by_columns), item_, sums[i], {factor, factor});
    }
  }

 private:
  struct Row {
    float top;
    float log2_total;
    float delta;
  };

  float kept_factor() const { return Config::dropout ? call_.dropout.kept_factor : 1; }

  Row row_of(const RowTerms* terms, int value) const {
    if constexpr (Config::by_columns) {
      const RowTerms& own = terms[value / 8];
      const auto read = [&](const float* term) {
        return reinterpret_cast<const Vector<float, 2>*>(term + place_of(value % 8 / 4 * 4))->at[value % 2];
      };
      return {read(own.top), read(own.log2_total), read(own.delta)};
    } else {
      return own_[half_of(value)];
    }
  }

  const Operands& call_;
  const Item& item_;
  Row own_[2];
};

/// The kernel that comes first. A block makes one RowTerms, with eight lanes for each row.
template <class Config>
void row_terms(const Operands& call) {
  constexpr int lanes = Config::threads / RowTerms::rows;
  const int rows = call.mask.shape.rows;
  const int blocks_of_head = call.mask.shape.lines(false) * (tile_size / RowTerms::rows);
  const int head = ptx::block_index() % call.heads;
  const int sequence = ptx::block_index() / call.heads / blocks_of_head;
  const int place = ptx::thread_index() / lanes;
  const int row = ptx::block_index() / call.heads % blocks_of_head * RowTerms::rows + place;
  ptx::wait_for_previous_kernel();

  float delta = 0;
#pragma unroll
  for (int first = 0; first < Config::d / 8; first += lanes) {
    const int piece = first + ptx::thread_index() % lanes;
    const auto out = load_piece<Config>(call.out, sequence, row, rows, head, piece);
    const auto gradient = load_piece<Config>(call.out_gradient, sequence, row, rows, head, piece);
#pragma unroll
    for (int i = 0; i < 8; ++i) delta += out[i] * gradient[i];
  }
#pragma unroll
  for (int bits = 1; bits < lanes; bits *= 2) delta += ptx::exchange(delta, bits);
  if (ptx::thread_index() % lanes != 0) return;

  const i64 index = (i64{sequence} * rows + row) * call.heads + head;
  const Statistics statistics = row < rows ? call.statistics[index] : Statistics{0, 0, -infinity()};
  const bool is_empty = statistics.log2_total == -infinity();
  if (!is_empty && call.lse_gradient != nullptr) delta -= call.lse_gradient[index];
  RowTerms& terms = *call.terms_of(sequence, head, row);
  terms.top[place] = is_empty ? infinity() : statistics.top;
  terms.log2_total[place] = is_empty ? 0 : statistics.log2_total;
  terms.delta[place] = is_empty ? 0 : delta;
}

}  // namespace kernels::masks
