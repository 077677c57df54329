#include "runtime/experts/experts_op.hpp"

namespace nmgen {
namespace {

constexpr int stack_alignment = 16;
constexpr int combine_index = 2;
constexpr int sort_index = 3;
constexpr std::array projection_names = {"gate_up", "down"};

std::array<GroupedProblem, 2> projections_at(const ExpertsSpec& spec, int64_t m) {
  spec.require_valid();
  const auto [gate_up, down] = spec.projections();
  return {{{gate_up, spec.counts, m}, {down, spec.counts, m}}};
}

int pairs_in(const ExpertsSpec& spec, int64_t m) {
  const int64_t most_tokens = max_dimension / spec.counts.active;
  if (m < 0 || m > most_tokens) fail("m is {}, but must be from 0 to {}", m, most_tokens);
  return static_cast<int>(m * spec.counts.active);
}

void check_call(const ExpertsSpec& spec, const std::array<DeviceProjection, 2>& projections, const ExpertsCall& call) {
  const int element = size_of(spec.down.dtype);
  for (const DeviceProjection& projection : projections) {
    require_present(projection.weights, stack_alignment, "weights");
    require_aligned(projection.bias, element, "bias");
  }
  require_present(call.x, element, "x");
  require_present(call.y, element, "y");
  require_present(call.ids, call.has_64_bit_ids ? sizeof(int64_t) : sizeof(int32_t), "ids");
  require_present(call.routing_weights, call.has_fp32_routing_weights ? sizeof(float) : element, "routing_weights");
  require_present(call.workspace, WorkspaceParts::alignment, "workspace");
}

ExpertsSpec spec_of(const std::array<std::vector<PackedLayer>, 2>& projections, const ExpertsOptions& options) {
  const auto experts = static_cast<int>(projections[0].size());
  const ExpertCounts counts{experts, options.active, options.total_experts == 0 ? experts : options.total_experts};
  counts.require_valid();
  for (size_t index = 0; const std::vector<PackedLayer>& layers : projections) {
    const PackedLayer& first = layers.at(0);
    for (int expert = 1; expert < experts; ++expert) {
      const PackedLayer& own = layers.at(expert);
      if (own.weight.info == first.weight.info && own.bias.bytes.size() == first.bias.bytes.size()) continue;
      fail("{} must have the same shape, dtype, pattern and quant in experts 0 and {}, and a bias in both or neither",
           projection_names[index], expert);
    }
    ++index;
  }
  return {projections[0][0].weight.info, projections[1][0].weight.info, counts, options.gated, options.activation};
}

}  // namespace

kernels::SortArguments sorting_space(const kernels::Routes& routes, WorkspaceParts& parts) {
  const auto list = [&] {
    return kernels::SegmentList{parts.take<int>(1), parts.take<kernels::Segment>(routes.pairs + widest_panel)};
  };
  return {routes, parts.take<int>(routes.pairs), {list(), list()}};
}

/// How a call divides its workspace. gate_up is done with its staged x by the time that down writes there.
///
///   | sorting | staged x, and then down's output | gate_up's output | the same, staged |
struct ExpertsOp::Space {
  Space(const std::array<GroupedProblem, 2>& problems, const kernels::Routes& routes, void* workspace) {
    const int element = size_of(problems[0].projection.weight.dtype);
    const int64_t pairs = routes.pairs;
    const auto staging_bytes = [&](int i) {
      return static_cast<int64_t>(RowStaging::workspace_bytes(problems[i], pairs));
    };
    WorkspaceParts parts(static_cast<std::byte*>(workspace));
    sorting = sorting_space(routes, parts);
    outputs[1] = staging[0] = parts.take(std::max(staging_bytes(0), pairs * problems[1].y_stride() * element));
    outputs[0] = parts.take((pairs + spare_rows) * problems[0].y_stride() * element);
    staging[1] = parts.take(staging_bytes(1));
    bytes = parts.bytes();
  }

  kernels::SortArguments sorting;
  std::array<std::byte*, 2> staging;
  std::array<std::byte*, 2> outputs;
  size_t bytes;
};

ExpertsOp::ExpertsOp(const ExpertsSpec& spec, std::filesystem::path database)
    : spec_(spec), largest_(projections_at(spec, batch_buckets.back())), plans_(std::move(database)) {}

std::vector<std::shared_ptr<const Problem>> ExpertsOp::problems(int64_t m) const {
  const bool is_sorted = sorts_pairs(spec_.counts, m);
  std::vector<std::shared_ptr<const Problem>> all;
  for (const GroupedProblem& problem : projections_at(spec_, m))
    all.push_back(std::make_shared<GroupedProblem>(problem));
  all.push_back(std::make_shared<CombineProblem>(spec_, is_sorted));
  if (is_sorted) all.push_back(std::make_shared<SortProblem>(spec_.counts.experts));
  return all;
}

size_t ExpertsOp::workspace_bytes(int64_t m) const {
  return m == 0 ? 0 : Space(largest_, {.pairs = pairs_in(spec_, m)}, nullptr).bytes;
}

const ResolvedPlan& ExpertsOp::resolve(Device& device, int64_t m, int index) {
  std::vector<std::shared_ptr<const Problem>> all;
  return plans_.resolve(device, {bucket_index(m), index}, [&]() -> const Problem& {
    all = problems(m);
    return *all.at(index);
  });
}

void ExpertsOp::prepare(Device& device, int64_t max_m) {
  const auto buckets = buckets_up_to(max_m);
  std::vector<std::vector<std::shared_ptr<const Problem>>> by_bucket;
  std::vector<const Problem*> pointers;
  for (const int m : buckets) {
    for (const auto& problem : by_bucket.emplace_back(problems(m))) pointers.push_back(problem.get());
  }
  plans_.dispatcher(device).prepare(pointers);
  for (size_t i = 0; i < buckets.size(); ++i) {
    for (int index = 0; index < std::ssize(by_bucket[i]); ++index) resolve(device, buckets[i], index);
  }
}

void ExpertsOp::run(Device& device, const std::array<DeviceProjection, 2>& projections, int first_expert,
                    const ExpertsCall& call) {
  if (call.m == 0) return;  // Empty operands may well be null.
  check_call(spec_, projections, call);
  const int64_t x_stride = stride_of(call.x_stride, spec_.down.n, "x_stride");
  const int64_t y_stride = stride_of(call.y_stride, spec_.down.n, "y_stride");
  const kernels::Routes routes{call.ids, call.has_64_bit_ids, first_expert, pairs_in(spec_, call.m)};
  Space space(largest_, routes, call.workspace);
  if (call.workspace_bytes < space.bytes) {
    fail("this call needs a workspace of {} bytes, but it has {}", space.bytes, call.workspace_bytes);
  }

  const auto plan = [&](int index) -> const Plan& { return resolve(device, call.m, index).plan; };
  const std::array products = {&plan(0), &plan(1)};
  if (sorts_pairs(spec_.counts, call.m)) {
    std::ranges::transform(products, space.sorting.token_tiles, [](const Plan* own) { return token_tile_of(*own); });
    plan(sort_index).run(SortLaunch{{call.stream}, space.sorting});
  }
  for (const int i : {0, 1}) {
    const kernels::LinearArguments arguments{.weights = static_cast<const kernels::u8*>(projections[i].weights),
                                             .x = i == 0 ? call.x : space.outputs[0],
                                             .y = space.outputs[i],
                                             .bias = projections[i].bias,
                                             .x_stride = i == 0 ? x_stride : largest_[0].y_stride(),
                                             .y_stride = largest_[i].y_stride()};
    const std::span staging(space.staging[i], RowStaging::workspace_bytes(largest_[i], routes.pairs));
    products[i]->run(
        GroupedLaunch{{call.stream, staging}, arguments, routes, space.sorting.pair_rows, space.sorting.lists[i]});
  }
  plan(combine_index)
      .run(CombineLaunch{{call.stream},
                         {routes, space.sorting.pair_rows, space.outputs[1], call.routing_weights,
                          call.has_fp32_routing_weights, call.y, y_stride}});
}

ExpertsLayer::ExpertsLayer(std::array<std::vector<PackedLayer>, 2> projections, const ExpertsOptions& options)
    : host(std::move(projections)), op(spec_of(host, options), options.database), first_expert_(options.first_expert) {
  if (first_expert_ < 0) fail("first_expert is {}, but cannot be negative", first_expert_);
}

std::array<DeviceProjection, 2> ExpertsLayer::place(WorkspaceParts& parts) const {
  std::array<DeviceProjection, 2> places;
  for (const int i : {0, 1}) {
    const int64_t bias_bytes = std::ssize(host[i]) * std::ssize(host[i][0].bias.bytes);
    places[i] = {parts.take(std::ssize(host[i]) * op.stack(i).stride()),
                 bias_bytes > 0 ? parts.take(bias_bytes) : nullptr};
  }
  return places;
}

size_t ExpertsLayer::device_bytes() const {
  WorkspaceParts parts;
  place(parts);
  return parts.bytes();
}

void ExpertsLayer::load(Device& device, void* weights) const {
  require_present(weights, stack_alignment, "weights");
  WorkspaceParts parts(static_cast<std::byte*>(weights));
  const std::array<DeviceProjection, 2> places = place(parts);
  const auto at = [](const void* first, int64_t offset) {
    return static_cast<std::byte*>(const_cast<void*>(first)) + offset;
  };
  for (const int i : {0, 1}) {
    const ExpertStack& stack = op.stack(i);
    for (int64_t expert = 0; const auto& [weight, bias] : host[i]) {
      device.upload(at(places[i].weights, expert * stack.stride()), stack.layout()->write(weight));
      if (!bias.bytes.empty()) device.upload(at(places[i].bias, expert * std::ssize(bias.bytes)), bias.bytes);
      ++expert;
    }
  }
}

void ExpertsLayer::run(Device& device, const ExpertsCall& call) {
  WorkspaceParts parts(static_cast<std::byte*>(const_cast<void*>(call.weights)));
  op.run(device, place(parts), first_expert_, call);
}

}  // namespace nmgen
