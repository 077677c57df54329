// The one way to the kernels of a mixture of experts, for the public class, the Python package and the emulator alike.
#pragma once

#include "generator/experts/routing.hpp"
#include "generator/experts/rows.hpp"
#include "runtime/dispatcher.hpp"

namespace nmgen {

/// One projection of all the experts, in device memory.
struct DeviceProjection {
  const void* weights = nullptr;  ///< As an ExpertStack has them.
  const void* bias = nullptr;     ///< [experts, n], or null.
};

/// The part of a workspace that sorting fills. It lacks the tiles' sizes.
kernels::SortArguments sorting_space(const kernels::Routes& routes, WorkspaceParts& parts);

/// Of a GroupedProblem's plan.
inline int token_tile_of(const Plan& plan) { return static_cast<int>(plan.prepare({})); }

/// The plans of all layers of one kind. It holds no weight.
class ExpertsOp {
 public:
  /// Throws unless `spec` is valid.
  explicit ExpertsOp(const ExpertsSpec& spec, std::filesystem::path database = {});

  const ExpertsSpec& spec() const { return spec_; }

  /// gate_up is 0, and down 1.
  const ExpertStack& stack(int projection) const { return largest_[projection].stack; }

  /// All that a call of `m` tokens runs: gate_up, down, the weighted sum, and then any sorting.
  std::vector<std::shared_ptr<const Problem>> problems(int64_t m) const;

  size_t workspace_bytes(int64_t m) const;

  /// `index` is a place among `problems(m)`.
  const ResolvedPlan& resolve(Device& device, int64_t m, int index);

  void prepare(Device& device, int64_t max_m);

  /// It ignores the call's own `weights`.
  void run(Device& device, const std::array<DeviceProjection, 2>& projections, int first_expert,
           const ExpertsCall& call);

  void forget_plans(Device& device) { plans_.forget(device); }

 private:
  struct Space;

  ExpertsSpec spec_;
  std::array<GroupedProblem, 2> largest_;
  PlanTable<std::pair<size_t, int>> plans_;  ///< By bucket and index.
};

/// All that an Experts is. In device memory it is gate_up's weights and biases, and then down's.
class ExpertsLayer {
 public:
  /// Each projection has a layer for each expert.
  ExpertsLayer(std::array<std::vector<PackedLayer>, 2> projections, const ExpertsOptions& options);

  const std::array<std::vector<PackedLayer>, 2> host;
  ExpertsOp op;

  size_t device_bytes() const;
  void load(Device& device, void* weights) const;
  void run(Device& device, const ExpertsCall& call);

 private:
  std::array<DeviceProjection, 2> place(WorkspaceParts& parts) const;

  int first_expert_;
};

}  // namespace nmgen
