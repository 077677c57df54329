#pragma once

#include <array>

#include "generator/problem.hpp"
#include "generator/source.hpp"
#include "layouts/layout.hpp"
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

constexpr int bucket_of(int64_t m) { return batch_buckets[bucket_index(m)]; }
constexpr int fewest_in_bucket(int64_t m) { return m <= 1 ? 1 : batch_buckets[bucket_index(m) - 1] + 1; }
constexpr std::span<const int> buckets_up_to(int64_t m) { return std::span(batch_buckets).first(bucket_index(m) + 1); }

/// Whether the GPU has the number types that the quant needs.
bool can_run(const Target& target, const Quant& quant);
void require_runs_on(const Target& target, const WeightInfo& weight);

/// Enough for every candidate, and for every smaller m.
size_t linear_workspace_bytes(const Layout& layout, int64_t m);

/// Where activations are quantised, `arguments.x_scales` is null unless the caller has already done that.
struct LinearLaunch : Call {
  kernels::LinearArguments arguments;
};

/// y = epilogue(x Wᵀ), for one bucket of m. Its spec is that of its layout, and its steps take a LinearLaunch.
class LinearProblem : public Problem, public LinearSpec {
 public:
  /// Throws unless `spec` is valid.
  LinearProblem(const LinearSpec& spec, int64_t m) : LinearProblem(Layout::of(spec), m) {}
  LinearProblem(std::shared_ptr<const Layout> its_layout, int64_t m)
      : LinearSpec(its_layout->spec()), layout(std::move(its_layout)), batch(bucket_of(m)) {}

  /// Nothing for another operation's key, or one that this version would not write.
  static std::optional<LinearProblem> of_key(std::string_view key);

  std::shared_ptr<const Layout> layout;
  int batch;  ///< The bucket.

  // A family may use the one for its `Access`.
  const TensorStep& tensor_step() const { return layout->decoder(Access::tensor)->step; }
  const kernels::RecordLayout& records() const { return layout->decoder(Access::gather)->records; }

  size_t workspace_bytes(int64_t m) const { return linear_workspace_bytes(*layout, m); }

  std::string key() const override { return "linear " + key_fields(batch); }
  std::string twin_key() const override { return "linear " + layout->twin().key_fields(batch); }
  std::string variant() const override { return std::string(name_of(activation)) + (writes_codes ? " codes" : ""); }
  bool runs_on(const Target& target) const override {
    return can_run(target, weight.quant) && (!writes_codes || target.has_fp8());
  }
  std::vector<Candidate> candidates(const Target& target) const override;
  std::optional<Candidate> find(std::string_view family, std::string_view tiling, const Target& target) const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;
};

struct ExpandLaunch : Call {
  const void* weights = nullptr;  ///< In the layout, and not gated.
  void* dense = nullptr;          ///< Row-major [rows, k].
  int64_t rows = 0;
  int first_row = 0;
  int row_step = 1;
};

/// Writes a weight with its zeros. It takes an ExpandLaunch.
class ExpandProblem : public FixedProblem {
 public:
  explicit ExpandProblem(const WeightInfo& weight) : layout_(Layout::of({weight})) {}

  std::string key() const override { return "expand " + layout_->spec().key_fields(0); }
  Recipe recipe(const Candidate& candidate, const Target& target) const override;

 private:
  std::shared_ptr<const Layout> layout_;
};

// Each adds to a `Config` that has `k` and `Value`.
void add_decoder(const Decoder& decoder, Instantiation& code);
/// For `source_column`. Unless the order `applies` to this kernel, that leaves each column in its place.
void add_column_order(const Layout& layout, Instantiation& code, bool applies = true);
void add_wide_rows(const Layout& layout, Instantiation& code);  ///< Nothing if it has none.

/// The call of the product that fills the `low_products` of this one.
kernels::LinearArguments low_call(kernels::LinearArguments call, const WideRowsLayout& wide_rows);

/// The same product costs more for that one, by its share of the rows and by a launch.
void add_low_cost(const Layout& layout, Cost& cost);

}  // namespace nmgen
