// The online softmax of a lane's two rows. Four lanes share a row, and agree on its top at each step. They add their
// totals only at the end.
#pragma once

#include "masks/scores.cuh"
#include "ptx/logarithm.cuh"

namespace kernels::masks {

template <class Config>
class OnlineSoftmax {
 public:
  static constexpr int count = StepScores<Config>::count;

  /// `unit` takes a score to base 2.
  OnlineSoftmax(const Operands& call, const Item& item, float unit) : call_(call), item_(item), unit_(unit) {}

  OnlineSoftmax(const Operands& call, const Item& item) : OnlineSoftmax(call, item, score_unit<Config>(call)) {}

  /// From a step's products to the weights of its values.
  void weigh(float (&scores)[count], const StepScores<Config>& step) {
    step.finish(scores);
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < count; ++i) largest[i % 4] = ptx::larger(largest[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) raise_top(half, ptx::larger(largest[2 * half], largest[2 * half + 1]));
    exponentiate(scores, [&](int i) { return (scores[i] - tops_[half_of(i)]) * unit_; });
    const u64 key = step.dropout_key();
#pragma unroll
    for (int i = 0; i < count; ++i) scores[i] = step.is_dropped(key, i) ? 0 : scores[i];
  }

  /// What brings a sum of the earlier steps to the last one's top.
  float correction(int value) const { return corrections_[half_of(value)]; }

  template <int Count>
  void correct(float (&sums)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] *= correction(i);
  }

  /// Writes the result and the statistics. `offsets` were left out of each row's scores.
  template <int Count>
  void store(const float (&sums)[Count], const float (&offsets)[2] = {0, 0}) const {
    const int rows = call_.mask.shape.rows;
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = totals_[half] + ptx::exchange(totals_[half], 1);
      total += ptx::exchange(total, 2);
      factors[half] = total == 0 ? 0 : ptx::fast_divide(Config::dropout ? call_.dropout.kept_factor : 1, total);
      const int row = item_.first_token + own_token(half);
      if (call_.statistics != nullptr && row < rows && ptx::thread_index() % 4 == 0) {
        const float log2_total = ptx::fast_log2(total);
        const float natural_top = Config::bias ? tops_[half] : tops_[half] * (unit_ * ln_2);
        call_.statistics[(i64{item_.sequence} * rows + row) * call_.heads + item_.head] = {
            natural_top + offsets[half] + log2_total * ln_2, tops_[half], log2_total};
      }
    }
    store_strip<Config>(call_.out, rows, item_, sums, factors);
  }

 protected:
  /// Takes the lane's largest score of a row, and returns the row's new top.
  float raise_top(int half, float largest) {
    float top = ptx::larger(largest, ptx::exchange(largest, 1));
    top = ptx::larger(ptx::larger(top, ptx::exchange(top, 2)), tops_[half]);
    corrections_[half] = ptx::fast_exp2((tops_[half] - top) * unit_);
    return tops_[half] = top;
  }

  void exponentiate(float (&weights)[count], auto&& exponent_of) {
    float totals[4] = {totals_[0] * corrections_[0], 0, totals_[1] * corrections_[1], 0};
#pragma unroll
    for (int i = 0; i < count; ++i) {
      weights[i] = ptx::fast_exp2(exponent_of(i));
      totals[i % 4] += weights[i];
    }
    totals_[0] = totals[0] + totals[1];
    totals_[1] = totals[2] + totals[3];
  }

 private:
  const Operands& call_;
  const Item& item_;
  const float unit_;
  float tops_[2] = {lowest_float, lowest_float};  ///< Finite, so that a row with no score yet makes no NaN.
  float totals_[2] = {};
  float corrections_[2];
};

}  // namespace kernels::masks
