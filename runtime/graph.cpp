#include "nmgen/graph.hpp"

#include "runtime/cuda_device.hpp"
#include "runtime/graph/device_graph.hpp"

namespace nmgen {
namespace {

std::shared_ptr<DeviceGraph> on_current_device(const auto& edges, const GraphOptions& options) {
  return std::make_shared<DeviceGraph>(Dispatcher::shared(current_device(), options.database), edges, options.allocate,
                                       options.stream);
}

}  // namespace

Graph::Graph(const Csr& csr, const GraphOptions& options) : graph_(on_current_device(csr, options)) {}
Graph::Graph(const EdgeList& list, const GraphOptions& options) : graph_(on_current_device(list, options)) {}

int64_t Graph::rows() const { return graph_->rows(); }
int64_t Graph::columns() const { return graph_->columns(); }
int64_t Graph::edges() const { return graph_->edges(); }
size_t Graph::device_bytes() const { return graph_->device_bytes(); }

}  // namespace nmgen
