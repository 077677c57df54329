#pragma once

#include "generator/linear/linear_problem.hpp"
#include "linear/arguments.cuh"

namespace nmgen {

/// How the steps before a product divide the workspace. A part that the quant lacks takes no room.
///
///   | staged x | its scales | column maxima | outlier mask | outlier count | outlier columns | addend | arranged x |
///
/// x is arranged if the tensor cores want it spread or transposed.
class StagingSpace {
 public:
  static constexpr int alignment = 16;

  explicit StagingSpace(const WeightInfo& weight) : weight_(weight) {}

  /// The elements in a row of staged x.
  int64_t padded_k() const;

  /// The elements from one row of arranged x to the next.
  int64_t arranged_stride(int64_t m) const;
  int64_t arranged_offset(int64_t m) const;

  size_t bytes(int64_t m) const;

  /// The call's workspace must hold `bytes`. The parts that the quant lacks are null.
  kernels::StagingArguments arguments(const LinearLaunch& call) const;

 private:
  template <class Place>
  size_t divide(int64_t m, kernels::StagingArguments& arguments, Place place) const;

  WeightInfo weight_;
};

}  // namespace nmgen
