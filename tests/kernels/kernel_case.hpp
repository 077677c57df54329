// One run of one candidate against the reference, on any Device.
#pragma once

#include <string>
#include <vector>

#include "generator/linear/problem.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "reference/linear.hpp"
#include "runtime/chooser.hpp"
#include "runtime/device.hpp"
#include "support/random.hpp"

namespace nmgen {

/// Where a matrix lies in its allocation, in elements.
struct Placement {
  int offset = 0;
  int row_padding = 0;
};

enum class Residual { none, separate, in_place };

struct KernelCase {
  LinearProblem problem;
  int64_t m;
  Target target;  ///< What the recipe is made for. It may have fewer multiprocessors than the device.
  Candidate candidate;
  bool bias = false;
  Residual residual = Residual::none;
  Placement x;
  Placement y;
  bool passes_codes = false;  ///< The caller has quantised x.
  bool constant_weights = false;
  bool one_signed = false;
  float y_scale = 0;  ///< If the problem writes codes.

  Recipe recipe() const { return problem.recipe(candidate, target); }
  std::string text() const;
};

/// What a drawn case must have.
struct Wanted {
  std::string_view preset = "none";  ///< Of the quant. Its options are drawn.
  std::optional<Pattern> pattern;
  std::optional<DType> dtype;
  bool may_vary =
      true;  ///< Otherwise it is not gated and its quant has no options, either of which may change the layout.
};

/// An awkward problem that `family` takes on `target`, and any of its tilings. Nothing if it takes none there.
std::optional<KernelCase> draw_case(std::string_view family, const Target& target, const Wanted& wanted,
                                    Random& random);

/// The first of the family's candidates whose tiling has all of `choices`.
KernelCase fixed_case(const LinearProblem& problem, int64_t m, const Target& target, std::string_view family,
                      const std::vector<std::pair<std::string_view, int>>& choices = {});

/// Compiles cases on all cores, and runs them.
class CaseRunner {
 public:
  CaseRunner(Device& device, std::span<const KernelCase> cases);

  /// y, or nothing if the kernel wrote outside its rows.
  std::vector<std::byte> run(const KernelCase& tested, const PackedLayer& host, std::span<const std::byte> x_values,
                             std::span<const std::byte> residual_values = {}) const;

  /// What is wrong, or nothing. It runs twice, since the same input must give the same bits.
  std::string fault(const KernelCase& tested) const;

 private:
  Device& device_;
  BinarySet binaries_;
};

/// Checks that each case runs with no fault.
void check_cases(Device& device, std::span<const KernelCase> cases);

}  // namespace nmgen
