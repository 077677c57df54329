#include "nmgen/attention.hpp"

#include "runtime/attention_call.hpp"
#include "runtime/plan_table.hpp"
#include "support/errors.hpp"

namespace nmgen {

class Attention::State {
 public:
  explicit State(const AttentionOptions& given) : options(given), plans_(given.database) {
    require_valid_options(options);
  }

  const AttentionOptions options;

  const ResolvedPlan& resolve(DeviceGraph& graph, Pass pass, Stream stream) {
    if (&graph.device() != &current_device()) fail("the graph was made in another CUDA context than the current one");
    const GraphKind kind = graph.kind(can_use_windows(options, pass), stream);
    return plans_.resolve({pass, kind}, [&] { return AttentionProblem(options, pass, kind); });
  }

 private:
  PlanTable<std::pair<Pass, GraphKind>> plans_;
};

Attention::Attention(const AttentionOptions& options) : state_(std::make_shared<State>(options)) {}

size_t Attention::prepare(const Graph& graph, Pass pass, void* stream) const {
  return state_->resolve(*graph.graph_, pass, stream).plan.prepare(AttentionLaunch{{stream}, graph.graph_.get()});
}

void Attention::run(const Graph& graph, const AttentionCall& call) const {
  const AttentionLaunch launch = bind_forward(state_->options, *graph.graph_, call);
  state_->resolve(*graph.graph_, Pass::forward, call.stream).plan.run(launch);
}

void Attention::backward(const Graph& graph, const AttentionCall& call, const AttentionGradients& gradients) const {
  const AttentionLaunch launch = bind_backward(state_->options, *graph.graph_, call, gradients);
  state_->resolve(*graph.graph_, Pass::backward, call.stream).plan.run(launch);
}

PlanInfo Attention::plan(const Graph& graph, Pass pass) const {
  return state_->resolve(*graph.graph_, pass, nullptr).info;
}

}  // namespace nmgen
