// One projection of a layer's experts, as a problem. Its families are those of a linear layer.
#pragma once

#include "experts/arguments.cuh"
#include "formats/weight/experts_spec.hpp"
#include "generator/linear/problem.hpp"
#include "layouts/expert_stack.hpp"

namespace nmgen {

/// Whether a call of `m` tokens sorts its pairs. A few seldom share an expert, and save more by that launch.
constexpr bool sorts_pairs(const ExpertCounts& counts, int64_t m) {
  const int batch = bucket_of(m);
  return batch > 4 || (batch > 1 && 4 * batch * counts.active > counts.total);
}

/// Each row of the workspace is a whole number of these.
constexpr int row_piece_columns = 8;

/// The last segment's tile of x reads up to so many rows past the last, and TMA is slow to fill in zeros.
constexpr int spare_rows = 256;

/// The most segments in a panel. A list has room for so many more than there are pairs.
constexpr int widest_panel = 16;

/// `arguments` are the first expert's. gate_up takes the tokens' x, and down a row for each pair, with spare ones. Both
/// write a row of whole pieces for each pair. The workspace is for staging x.
struct GroupedLaunch : Call {
  kernels::LinearArguments arguments;
  kernels::Routes routes;

  // Only if the pairs are sorted.
  const int* pair_rows = nullptr;
  kernels::SegmentList list = {};
};

/// For one bucket of tokens. Its steps take a GroupedLaunch, and its `prepare` gives the most rows in a segment.
class GroupedProblem : public Problem {
 public:
  GroupedProblem(const Projection& its_projection, const ExpertCounts& its_counts, int64_t m);

  /// Nothing for another operation's key, or one that this version would not write.
  static std::optional<GroupedProblem> of_key(std::string_view key);

  Projection projection;
  ExpertCounts counts;
  ExpertStack stack;
  int batch;  ///< The bucket.

  const Layout& layout() const { return *stack.layout(); }
  bool is_sorted() const { return sorts_pairs(counts, batch); }

  /// The elements in a row of its output.
  int64_t y_stride() const { return round_up(layout().spec().output_columns(), row_piece_columns); }

  /// On average, if the router chooses uniformly.
  double expected_segments(int token_tile) const;

  /// The least that it reads and writes, on average.
  double expected_bytes() const;

  /// Adds what all of its kernels' `Config`s have.
  void add_constants(Instantiation& code) const;

  std::string key() const override { return key_of(layout().spec()); }
  std::string twin_key() const override { return key_of(layout().twin()); }
  std::string variant() const override;
  bool runs_on(const Target& target) const override { return can_run(target, projection.weight.quant); }
  std::vector<Candidate> candidates(const Target& target) const override;
  std::optional<Candidate> find(std::string_view family, std::string_view tiling, const Target& target) const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;

 private:
  std::string key_of(const LinearSpec& spec) const;
};

/// Makes a kernel's code run inside `wrapper`, which calls it as `Config::run` with arguments of its own making.
void wrap_in(Instantiation& code, std::string_view header, std::string_view wrapper, std::string_view arguments);

}  // namespace nmgen
