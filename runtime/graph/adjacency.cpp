#include "runtime/graph/adjacency.hpp"

#include <vector>

#include "formats/graph/host_graph.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

void require_count(int64_t count, int64_t most, std::string_view name) {
  if (count < 0 || count > most) fail("the graph has {} {}, but must have from 0 to {}", count, name, most);
}

void require_valid_sizes(const auto& graph) {
  require_count(graph.rows, max_nodes, "rows");
  require_count(graph.columns, max_nodes, "columns");
  require_count(graph.edges, max_edges, "edges");
}

/// Copies arrays of ids, and checks them all with one wait for the GPU.
class IdChecker {
 public:
  explicit IdChecker(const GraphWork& work) : work_(work), has_fault_(work.zeros(1)) {}

  /// `name` is what one of them is called.
  DeviceIds copy(std::string_view name, Ids ids, int64_t count, int64_t limit, bool are_offsets = false) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(ids.data) % (ids.is_wide ? 8 : 4) == 0;
    if (count > 0 && (ids.data == nullptr || !is_aligned)) fail("the pointer to the {}s is null or misaligned", name);
    DeviceIds copied = work_.array(count);
    const kernels::CopyIds job{copied.size, ids.data,      ids.is_wide,      static_cast<int>(limit),
                               are_offsets, copied.data(), has_fault_.data()};
    work_.run(job);
    jobs_.emplace_back(name, job);
    return copied;
  }

  void require_valid() const {
    if (work_.last_of(has_fault_) == 0) return;
    for (const auto& [name, job] : jobs_) throw_first_fault(name, job);
    fail("the graph's ids changed while they were read");
  }

 private:
  void throw_first_fault(std::string_view name, kernels::CopyIds job) const {
    std::vector<int64_t> ids(job.count);
    work_.read(std::as_writable_bytes(std::span(ids)).first(ids.size() * (job.is_wide ? 8 : 4)), job.from);
    job.from = ids.data();
    for (int i = 0; i < job.count; ++i) {
      if (job.is_valid(i)) continue;
      if (job.are_offsets) {
        fail("{} {} is {}, but they must start at 0, never fall, and end at the number of edges, {}", name, i,
             job.id(i), job.limit - 1);
      }
      fail("the {} of edge {} is {}, but there are {} such nodes, numbered from 0", name, i, job.id(i), job.limit);
    }
  }

  const GraphWork& work_;
  DeviceIds has_fault_;
  std::vector<std::pair<std::string_view, kernels::CopyIds>> jobs_;
};

Adjacency grouped(const DeviceIds& rows_of_edges, int rows, const DeviceIds& columns, const GraphWork& work) {
  const GraphWork::Sorted by_row = work.sort({rows_of_edges}, rows - 1);
  return {work.offsets_of(by_row.keys, rows), work.gather(columns, by_row.values), by_row.values};
}

}  // namespace

Adjacency adjacency_of(const Csr& csr, const GraphWork& work) {
  require_valid_sizes(csr);
  IdChecker checker(work);
  Adjacency adjacency{checker.copy("row offset", csr.row_offsets, csr.rows + 1, csr.edges + 1, /*are_offsets=*/true),
                      checker.copy("column", csr.column_ids, csr.edges, csr.columns)};
  checker.require_valid();
  return adjacency;
}

Adjacency adjacency_of(const EdgeList& list, const GraphWork& work) {
  require_valid_sizes(list);
  IdChecker checker(work);
  const DeviceIds sources = checker.copy("source", list.sources, list.edges, list.columns);
  const DeviceIds targets = checker.copy("target", list.targets, list.edges, list.rows);
  Adjacency adjacency = grouped(targets, static_cast<int>(list.rows), sources, work);
  checker.require_valid();  // The copies are safe to sort even if not, and checking last also waits for the sort.
  return adjacency;
}

Adjacency transposed(const Adjacency& adjacency, int columns, const GraphWork& work) {
  return grouped(adjacency.columns, columns, work.groups_of(adjacency.offsets, adjacency.columns.size), work);
}

}  // namespace nmgen
