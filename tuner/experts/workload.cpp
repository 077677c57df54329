#include "tuner/experts/workload.hpp"

#include <numeric>

#include "compress/activations.hpp"
#include "reference/random_weight.hpp"

namespace nmgen {
namespace {

/// Where the quant keeps outliers, rows have from none to more than it keeps.
std::vector<std::byte> rows_for_experts(const WeightInfo& info) {
  std::vector<float> x = random_rounded(GroupedOperands::distinct_rows * info.k, info.dtype, 2);
  Random random(3);
  for (int row = 0; row < GroupedOperands::distinct_rows; ++row) {
    for (int i = 0; i < row % 4 * info.quant.outliers / 2; ++i)
      x[row * info.k + random.below(static_cast<int>(info.k))] = 2 * outlier_threshold * random.normal();
  }
  return from_floats(x, info.dtype);
}

}  // namespace

GroupedOperands::GroupedOperands(Dispatcher& its_dispatcher, const Projection& its_projection,
                                 const ExpertCounts& its_counts, int64_t its_rotation_bytes)
    : dispatcher(its_dispatcher), projection(its_projection), counts(its_counts), rotation_bytes(its_rotation_bytes) {
  Device& device = dispatcher.device();
  const WeightInfo& info = projection.weight;
  const ExpertStack stack(info, projection.gated);
  const int64_t bias_bytes = info.n * size_of(info.dtype);
  copy_bytes = counts.experts * stack.stride();
  copies = copies_for(copy_bytes, 2 * rotation_bytes);  // Random routes come back to an expert sooner than a rotation.
  weights = device.allocate(copies * copy_bytes);
  bias = device.allocate(counts.experts * bias_bytes);
  x_rows = rows_for_experts(info);

  for (int expert = 0; expert < std::min(counts.experts, distinct_experts); ++expert) {
    const PackedLayer layer{random_weight(info, expert),
                            SharedBytes::own(random_values(info.n, info.dtype, 3 + expert))};
    device.upload(weights.get() + expert * stack.stride(), stack.layout()->write(layer.weight));
    device.upload(bias.get() + expert * bias_bytes, layer.bias.bytes);
    reference.append(projection_reference(projection, layer, to_floats(x_rows, info.dtype)));
  }
  repeat(device, weights.get(), distinct_experts, counts.experts, stack.stride());
  repeat(device, bias.get(), distinct_experts, counts.experts, bias_bytes);
  repeat(device, weights.get(), 1, copies, copy_bytes);
}

GroupedWorkload::GroupedWorkload(const GroupedOperands& operands, int64_t m, std::optional<Routing> routing)
    : operands_(operands),
      problem_(operands.projection, operands.counts, m),
      m_(m),
      pairs_(static_cast<int>(m * operands.counts.active)),
      route_copies_(copies_for(static_cast<int64_t>(problem_.expected_bytes()) + 1, 2 * operands.rotation_bytes)) {
  Device& device = operands.dispatcher.device();
  const auto& [info, is_down, gated, activation] = operands.projection;
  const int element = size_of(info.dtype);
  if (!routing) route_copies_ += route_copies_ % 2;
  std::vector<int32_t> all_ids;
  for (int copy = 0; copy < route_copies_; ++copy) {
    const Routing own = routing.value_or(copy % 2 == 0 ? Routing::uniform : Routing::skewed);
    std::ranges::copy(random_routes(operands.counts, m, own, copy), std::back_inserter(all_ids));
  }
  ids_ = uploaded(device, std::as_bytes(std::span(all_ids)));

  // Row i is distinct row i, modulo their number. No tile has that period, so a row in the wrong place shows.
  const int64_t rows = is_down ? pairs_ + spare_rows : m;
  x_stride_ = is_down ? round_up(info.k, row_piece_columns) : info.k;
  x_ = device.allocate(rows * x_stride_ * element);
  for (int64_t row = 0; row < std::min<int64_t>(rows, GroupedOperands::distinct_rows); ++row) {
    device.upload(x_.get() + row * x_stride_ * element,
                  std::span(operands.x_rows).subspan(row * info.dense_row_bytes(), info.dense_row_bytes()));
  }
  repeat(device, x_.get(), GroupedOperands::distinct_rows, rows, x_stride_ * element);
  staging_ = device.allocate(RowStaging::workspace_bytes(problem_, pairs_));
  y_ = device.allocate((pairs_ + 1) * problem_.y_stride() * element);
}

GroupedWorkload::Sorted GroupedWorkload::sorted_for(const Plan& plan, const void* its_ids, int pairs) const {
  Device& device = operands_.dispatcher.device();
  const kernels::Routes routes{.ids = its_ids, .pairs = pairs};
  if (!problem_.is_sorted()) return {{routes}};
  WorkspaceParts counter;
  sorting_space(routes, counter);
  const std::shared_ptr<std::byte> memory = device.allocate(counter.bytes());
  WorkspaceParts parts(memory.get());
  kernels::SortArguments sorting = sorting_space(routes, parts);
  std::ranges::fill(sorting.token_tiles, token_tile_of(plan));
  operands_.dispatcher.resolve(SortProblem(problem_.counts.experts)).plan.run(SortLaunch{{}, sorting});
  device.synchronize();
  return {sorting, memory};
}

void GroupedWorkload::run(const Plan& plan, int copy, const Sorted& sorted, const void* bias, Stream stream) const {
  const kernels::SortArguments& sorting = sorted.arguments;
  const kernels::LinearArguments arguments{
      .weights = reinterpret_cast<const kernels::u8*>(operands_.copy_of_weights(copy)),
      .x = x(),
      .y = y_.get(),
      .bias = bias,
      .x_stride = x_stride_,
      .y_stride = problem_.y_stride()};
  const std::span staging(staging_.get(), RowStaging::workspace_bytes(problem_, pairs_));
  plan.run(GroupedLaunch{{stream, staging}, arguments, sorting.routes, sorting.pair_rows, sorting.lists[0]});
}

Contestant GroupedWorkload::contestant(const Plan& plan) const {
  std::vector<Sorted>& sorted = timed_routes_[token_tile_of(plan)];
  while (std::ssize(sorted) < route_copies_)
    sorted.push_back(sorted_for(plan, ids(static_cast<int>(sorted.size())), pairs_));
  return {route_copies_, [&](int copy, Stream stream) { run(plan, copy, sorted[copy], nullptr, stream); }};
}

Verdict GroupedWorkload::check(const Plan& plan) const {
  const ExpertCounts& counts = problem_.counts;
  std::vector<int32_t> awkward = random_routes(counts, fewest_in_bucket(m_), Routing::skewed, 2);
  for (size_t pair = 1; pair < awkward.size(); pair += 5) awkward[pair] = pair % 2 == 0 ? counts.experts : -1;
  if (Verdict ragged = check(plan, awkward); !ragged.fault.empty()) return ragged;
  return check(plan, random_routes({counts.experts, counts.active}, m_, Routing::uniform, 3));
}

Verdict GroupedWorkload::check(const Plan& plan, std::span<const int32_t> its_ids) const {
  Device& device = operands_.dispatcher.device();
  const auto pairs = static_cast<int>(its_ids.size());
  const size_t row_bytes = problem_.y_stride() * size_of(problem_.projection.weight.dtype);
  const std::shared_ptr<std::byte> on_device = uploaded(device, std::as_bytes(its_ids));
  const Sorted sorted = sorted_for(plan, on_device.get(), pairs);
  std::vector<std::byte> y((pairs + 1) * row_bytes);
  device.fill(y_.get(), poison, y.size());
  run(plan, 0, sorted, operands_.bias.get(), nullptr);
  device.download(y, y_.get());

  std::vector<int> pair_rows(pairs);
  std::iota(pair_rows.begin(), pair_rows.end(), 0);
  if (problem_.is_sorted()) device.download(std::as_writable_bytes(std::span(pair_rows)), sorted.arguments.pair_rows);
  std::vector<std::byte> results;
  std::vector<int> expected_rows;
  for (int pair = 0; pair < pairs; ++pair) {
    const int expert = its_ids[pair];
    const int row = pair_rows[pair];
    if (expert < 0 || expert >= problem_.counts.experts) continue;
    if (row < 0 || row >= pairs) return {.fault = "sorting gave a pair no row"};
    const auto result = std::span(y).subspan(row * row_bytes, row_bytes);
    results.insert(results.end(), result.begin(), result.end());
    std::ranges::fill(result, poison);
    const int x_row = problem_.projection.is_down ? row : pair / problem_.counts.active;
    expected_rows.push_back(expert % GroupedOperands::distinct_experts * GroupedOperands::distinct_rows +
                            x_row % GroupedOperands::distinct_rows);
  }
  if (!is_poison(y)) return {.fault = "it wrote a row that no pair has"};
  return compare(operands_.reference, expected_rows, results, problem_.y_stride());
}

Job GroupedJobs::job(const Projection& projection, const ExpertCounts& counts, int m) const {
  const auto make_workload = [*this, projection, counts, m] {
    // The last projection's are freed first, since there may be no room for both.
    std::optional<GroupedOperands>& held = *operands_;
    if (!held || held->projection != projection || held->counts != counts)
      held.emplace(*dispatcher_, projection, counts, cold_rotation_bytes(dispatcher_->device()));
    return std::make_unique<GroupedWorkload>(*held, m, routing_);
  };
  return {std::make_shared<GroupedProblem>(projection, counts, m), make_workload};
}

}  // namespace nmgen
