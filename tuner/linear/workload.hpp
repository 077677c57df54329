#pragma once

#include <memory>
#include <vector>

#include "compress/activations.hpp"
#include "runtime/linear/linear_op.hpp"
#include "tuner/search.hpp"
#include "tuner/workload.hpp"

namespace nmgen {

/// What the workloads of one layer share at every batch size. A full reference of a large batch would take minutes, so
/// the rows of x are drawn from a few distinct ones, whose small reference checks every output.
struct LinearOperands {
  static constexpr int distinct_rows = 31;

  enum class Signs { as_given, positive };

  /// Checks add the layer's bias, or a random one. `rotation_bytes` of zero leaves the weights warm in L2.
  LinearOperands(Device& on, const LinearSpec& its_spec, const PackedLayer& layer, int64_t rotation_bytes,
                 Signs signs = Signs::as_given);

  /// With a random weight.
  LinearOperands(Device& on, const LinearSpec& its_spec, int64_t rotation_bytes = 0);

  Device& device;
  LinearSpec spec;
  std::shared_ptr<const Layout> layout;
  PackedWeight weight;
  int copies;
  size_t copy_bytes;
  std::shared_ptr<std::byte> weights;
  std::shared_ptr<std::byte> bias;  ///< Timed calls have none, like the baselines.
  std::vector<std::byte> x_rows;
  QuantisedActivations quantised_rows;  ///< Empty unless the layer quantises x.
  Reference reference;

  /// The tensor cores truncate, and those errors cancel only as the products' signs do. Null where the limit on the
  /// error is far above them.
  std::unique_ptr<const LinearOperands> one_signed;
};

class LinearWorkload : public Workload {
 public:
  LinearWorkload(const LinearOperands& operands, int64_t m);

  const Problem& problem() const override { return problem_; }

  /// The product alone, on codes, if the layer takes them: quantising costs every candidate the same.
  Contestant contestant(const Plan& plan) const override { return timed(plan, takes_codes()); }

  /// On x in the layer's dtype.
  Contestant whole_call(const Plan& plan) const { return timed(plan, false); }

  bool takes_codes() const;

  /// Also with the fewest rows that the bucket serves, where the last tile is ragged, on both kinds of x, and on
  /// operands of one sign.
  Verdict check(const Plan& plan) const override;

  // Each has spare rows up to a multiple of 16.
  const void* x() const { return x_.get(); }
  const void* x_codes() const { return x_codes_.get(); }
  void* y() const { return y_.get(); }
  std::shared_ptr<std::byte> x_rounded_to(const NumberFormat* codes) const;

 private:
  LinearCall call(int copy, bool on_codes) const;
  Contestant timed(const Plan& plan, bool on_codes) const;
  Verdict check(const Plan& plan, int64_t m, bool on_codes) const;

  const LinearOperands& operands_;
  LinearProblem problem_;
  int64_t m_;
  std::vector<int> row_order_;
  std::shared_ptr<std::byte> x_;
  std::shared_ptr<std::byte> x_codes_;
  std::shared_ptr<std::byte> x_scales_;
  std::shared_ptr<std::byte> y_;
  std::shared_ptr<std::byte> workspace_;
};

/// Makes jobs that run on random weights. They keep one layer's operands on the device between them, so those of a
/// layer should follow one another.
class LinearJobs {
 public:
  explicit LinearJobs(Device& device) : device_(&device) {}

  /// Its neighbours are the buckets on either side.
  Job job(const LinearSpec& spec, int m) const;

 private:
  Device* device_;
  std::shared_ptr<std::optional<LinearOperands>> operands_ = std::make_shared<std::optional<LinearOperands>>();
};

}  // namespace nmgen
