// Checks a call of attention, and puts it as a plan takes it.
#pragma once

#include "runtime/graph/device_graph.hpp"

namespace nmgen {

AttentionLaunch bind_forward(const AttentionOptions& options, DeviceGraph& graph, const AttentionCall& call);

AttentionLaunch bind_backward(const AttentionOptions& options, DeviceGraph& graph, const AttentionCall& call,
                              const AttentionGradients& gradients);

}  // namespace nmgen
