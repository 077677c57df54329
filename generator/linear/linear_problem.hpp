#pragma once

#include <array>

#include "formats/weight/activation.hpp"
#include "formats/weight/packed_weight.hpp"
#include "generator/problem.hpp"
#include "linear/arguments.cuh"
#include "reference/verdict.hpp"

namespace nmgen {

/// A winner is tuned at one of these, and serves the batches down to the one before. The last serves all larger ones.
/// They lie closer where a tile too many or too few would show.
constexpr std::array batch_buckets = {1,    2,    4,    8,    16,   32,   64,   128,  192,  256,  384,  512, 768,
                                      1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 8192};

constexpr size_t bucket_index(int64_t m) {
  size_t index = 0;
  while (index + 1 < batch_buckets.size() && batch_buckets[index] < m) ++index;
  return index;
}

/// What a quant adds to a key: ` quant=TEXT`, or nothing.
std::string quant_field(const WeightInfo& info);

/// Whether the GPU has the number types that the quant needs.
bool can_run(const Target& target, const Quant& quant);

/// Where activations are quantised, `arguments.x_scales` is null unless the caller has already done that.
struct LinearLaunch : Call {
  kernels::LinearArguments arguments;
};

/// y = epilogue(x Wᵀ), for one bucket of m. Its steps take a LinearLaunch.
class LinearProblem : public Problem {
 public:
  /// Throws if kernels cannot index the weight, or if a gated one has an odd number of rows. `products` count only
  /// for fp32.
  LinearProblem(const WeightInfo& info, int64_t m, Activation applied = Activation::none, bool is_gated = false,
                Fp32Products products = Fp32Products::accurate);

  WeightInfo weight;
  int batch;  ///< The bucket.
  Activation activation;
  bool gated;
  Fp32Products fp32;

  int64_t output_columns() const { return gated ? weight.n / 2 : weight.n; }

  /// Of bf16, into which the tensor cores' operands are split if they are fp32.
  int split_parts() const { return fp32 == Fp32Products::fast ? 2 : 3; }

  /// Enough for every candidate, and for every smaller m.
  size_t workspace_bytes(int64_t m) const;

  std::string key() const override;
  std::string variant() const override;
  std::vector<Candidate> candidates(const Target& target) const override;
  std::optional<Candidate> find(std::string_view family, std::string_view tiling, const Target& target) const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;
};

}  // namespace nmgen
