// The forward pass of masks/warpgroup_forward.cuh on the codes of masks/quantise.cuh, with the weights in fp8 too.
//
// Products in fp8 keep only 13 bits of their accumulators, so each step's start afresh, and are added in fp32. The
// sums are in units of the last tile's scale of v, which makes that one fused multiply-add with their correction.
#pragma once

#include "masks/coded_softmax.cuh"
#include "masks/warpgroup/consumer.cuh"
#include "masks/warpgroup/query_codes.cuh"
#include "ptx/wgmma_8bit.cuh"

namespace kernels::masks {

template <class Config>
class QuantisedConsumer : public Consumer<Config> {
  using Base = Consumer<Config>;
  using Base::shared, Base::own_, Base::first_, Base::second_;
  using Sums = float[Config::width / 2];
  using Weights = Words4[tile_size / 32];
  static constexpr int count = tile_size / 2;
  static_assert(Config::step == tile_size && Config::panels == 1);

 public:
  using Base::Base;

  void run() {
    const Operands& call = this->arguments_.call;
    const int own_stage = own_.acquire();
    const Item item = Base::item_in(own_stage);
    const QueryScales rows = quantise_queries<Config>(shared().own[own_stage][0], call, item);
    this->publish();
    CodedSoftmax<Config> softmax(call, item);
    Sums sums = {};
    if (item.steps == 0) {
      own_.release();
    } else {
      sweep(item, shared().own[own_stage][0], rows.scales, softmax, sums);
    }
    softmax.store(sums, rows.offsets);
  }

 private:
  void sweep(const Item& item, const auto& queries, const float (&scales)[2], CodedSoftmax<Config>& softmax,
             Sums& sums) {
    const float to_base_2 = score_unit<Config>(this->arguments_.call);
    const float row_factors[] = {scales[0] * to_base_2, scales[1] * to_base_2};
    Weights weights;
    float unit = 0;
    float corrections[2];
    const auto add = [&](const Sums& part) {
      second_.release();
#pragma unroll
      for (int i = 0; i < Config::width / 2; ++i) sums[i] = sums[i] * corrections[half_of(i)] + part[i];
    };
    const auto take_step = [&](bool follows_another) {
      int dots[count];
      Sums part;
      const int stage = first_.acquire();
      const Step place = shared().steps[stage];
      const float key_scale = shared().scales[stage].keys[ptx::thread_index() % 4];
      const ValueScale values = shared().scales[stage].values;
      this->take_turn();
      this->template start_dots<int8>(dots, queries, shared().streamed[0][stage]);
      if (follows_another) start_part(part, weights);
      this->pass_turn();
      const StepScores<Config> step(this->arguments_.call, item, place, &shared().patterns[stage]);
      follows_another ? Base::template await<1>(dots) : Base::template await<0>(dots);
      first_.release();

      auto exponents = softmax.raise_tops(dots, step, {row_factors[0] * key_scale, row_factors[1] * key_scale});
      if (follows_another) {  // The exponentials bind, so the last step's sums are added among them.
        this->await_after(exponents.offsets, part);
        add(part);
      }
      float scores[count];
      softmax.weigh(dots, exponents, scores);
      for (int half = 0; half < 2; ++half) corrections[half] = softmax.correction(2 * half) * (unit * values.inverse);
      unit = values.scale;
      round_weights(scores, weights);
    };
    take_step(false);
#pragma unroll 1
    for (int left = item.steps - 1; left > 0; --left) take_step(true);
    own_.release();
    Sums part;
    start_part(part, weights);
    Base::template await<0>(part);
    add(part);
    for (float& sum : sums) sum *= unit;
  }

  /// A lane keeps its own weights, four of every 16 in a word. The values lie in that order.
  static void round_weights(const float (&scores)[count], Weights& weights) {
#pragma unroll
    for (int word = 0; word < count / 4; ++word) {
      const float* first = scores + word / 2 * 8 + word % 2 * 2;
      weights[word / 4].at[word % 4] =
          ptx::round_to_fp8_pair(first[0], first[1]) | ptx::round_to_fp8_pair(first[4], first[5]) << 16;
    }
  }

  void start_part(Sums& part, Weights& weights) const {
    const u64 values = ptx::describe_x(&shared().streamed[1][second_.acquire()]);
#pragma unroll
    for (Words4& fragment : weights) ptx::pin(fragment);
    ptx::begin_products();
    ptx::wgmma<fp8, true>(part, weights[0], values);
#pragma unroll
    for (int i = 1; i < tile_size / 32; ++i) ptx::wgmma<fp8>(part, weights[i], values + 2 * i);
    ptx::commit_products();
  }
};

template <class Config>
void warpgroup_quantised(const WarpgroupSweepArguments& arguments) {
  run_pipeline<Config, QuantisedConsumer<Config>>(arguments);
}

}  // namespace kernels::masks
