// The gradient of a layer's input, dx = dy W, from the weight as it lies on the device. Its kernels are in
// templates/linear/gradient/.
#pragma once

#include "generator/linear/problem.hpp"
#include "linear/gradient/arguments.cuh"

namespace nmgen {

/// Which of a layout's rows dy belongs to. A gate has the even ones, and its up projection the odd ones.
enum class GradientRows { all, even, odd };

struct GradientLaunch : Call {
  kernels::GradientArguments arguments;
};

/// For one bucket of m. Its steps take a GradientLaunch.
class GradientProblem : public Problem {
 public:
  GradientProblem(const WeightInfo& weight, GradientRows its_rows, int64_t m)
      : layout(Layout::of({weight})), rows(its_rows), batch(bucket_of(m)) {}

  /// Those that a layer can need. A `gated` one also gives its gate's gradient apart from its up projection's.
  static std::vector<GradientProblem> all(const WeightInfo& weight, bool gated, std::span<const int> batches);

  std::shared_ptr<const Layout> layout;
  GradientRows rows;
  int batch;  ///< The bucket.

  const WeightInfo& weight() const { return layout->spec().weight; }
  int row_step() const { return rows == GradientRows::all ? 1 : 2; }

  std::string key() const override;
  std::string variant() const override { return {}; }
  bool runs_on(const Target& target) const override { return can_run(target, weight().quant); }
  std::vector<Candidate> candidates(const Target& target) const override;
  std::optional<Candidate> find(std::string_view family, std::string_view tiling, const Target& target) const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;
};

}  // namespace nmgen
