// Stands in for templates/ptx/mbarrier.cuh.
#pragma once

#include "ptx/memory.cuh"

namespace kernels::ptx {

inline void arrive_at_cluster(Site site = {}) { host::arrive_at_cluster(site); }
inline void wait_for_cluster(Site site = {}) { host::wait_for_cluster(site); }

struct Barrier {
  u64 state;
};

inline void initialize(Barrier* barrier, int arrivals, Site site = {}) {
  host::initialize_barrier(barrier, arrivals, site);
}
inline void publish_barriers(Site site = {}) { host::publish_barriers(site); }
inline void arrive(Barrier* barrier, Site site = {}) { host::arrive(barrier, 0, site); }
inline void arrive_after_copies(Barrier* barrier, Site site = {}) { host::arrive_after_copies(barrier, site); }
inline void arrive_at_peer(Barrier* own, int rank, Site site = {}) { host::arrive_at_peer(own, rank, site); }
inline void arrive_expecting(Barrier* barrier, int bytes, Site site = {}) { host::arrive(barrier, bytes, site); }
inline void wait(Barrier* barrier, u32 parity, Site site = {}) { host::wait(barrier, parity, site); }

template <class T, int Count>
void send_to_peer(Vector<T, Count>* own, int rank, Vector<T, Count> value, Barrier* barrier, Site site = {}) {
  host::send_to_peer(own, rank, &value, sizeof value, barrier, site);
}

}  // namespace kernels::ptx
