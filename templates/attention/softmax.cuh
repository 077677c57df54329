// A softmax that sees its scores a few at a time.
#pragma once

#include "attention/arguments.cuh"
#include "ptx/numbers.cuh"

namespace kernels {

/// The score of an edge that is not there.
inline float no_score() { return ptx::as_float(0xff800000); }

inline float exp_of(float value) { return ptx::fast_exp2(value * 1.44269504F); }

struct Softmax {
  /// The top starts finite, so that taking it from `no_score` gives no NaN.
  SoftmaxTotals totals = {-0x1.fffffep127F, 0};

  /// Call it with the largest of the next scores. Returns what the sums so far must be multiplied by.
  float raise_to(float score) {
    const float top = ptx::larger(totals.top, score);
    const float decay = exp_of(totals.top - top);
    totals = {top, totals.total * decay};
    return decay;
  }

  /// Returns the score's weight. It stands for `count` such scores.
  float add(float score, float count = 1) {
    const float weight = exp_of(score - totals.top);
    totals.total += weight * count;
    return weight;
  }

  /// Zero for a row with no edge.
  float reciprocal() const { return totals.total == 0 ? 0 : ptx::fast_divide(1, totals.total); }
};

/// The backward pass may round a score differently, and so find it above the forward pass's top.
inline float probability_of(float score, const SoftmaxTotals& statistics) {
  return exp_of(smaller(0.0F, score - statistics.top)) * statistics.total;
}

}  // namespace kernels
