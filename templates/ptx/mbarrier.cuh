// Barriers from sm_90 on: that of a cluster, whose blocks run together and reach each other's shared memory, and
// mbarriers in shared memory, which count arrivals and copied bytes.
#pragma once

#include "ptx/memory.cuh"

namespace kernels::ptx {

/// Every thread of the cluster that has not ended arrives, and then waits. This publishes no writes, which would cost a
/// fence across the whole GPU: data goes between blocks with `send_to_peer`.
inline void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

inline u32 peer_address(const void* own, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

/// A phase ends when its arrivals are in, and so are the bytes that they announced.
struct Barrier {
  u64 state;
};

inline void initialize(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

/// After this and a block's or cluster's barrier, others may use the barriers that this thread initialised.
inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

inline void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

/// Arrives once this thread's `copy_async`s so far have landed.
inline void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

inline void arrive_at_peer(Barrier* own, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(own, rank)) : "memory");
}

inline void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/// Starts a store to the same place as `own` in block `rank`, whose `barrier` counts the bytes. That block must have
/// started, and must wait for them.
inline void send_to_peer(Vector<float, 2>* own, int rank, Vector<float, 2> value, Barrier* barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   peer_address(own, rank)),
               "f"(value.at[0]), "f"(value.at[1]), "r"(peer_address(barrier, rank))
               : "memory");
}

inline void send_to_peer(Vector<float, 4>* own, int rank, Vector<float, 4> value, Barrier* barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   peer_address(own, rank)),
               "f"(value.at[0]), "f"(value.at[1]), "f"(value.at[2]), "f"(value.at[3]), "r"(peer_address(barrier, rank))
               : "memory");
}

template <int Count>
void send_to_peer(Vector<int, Count>* own, int rank, Vector<int, Count> value, Barrier* barrier) {
  Vector<float, Count> bits;
#pragma unroll
  for (int i = 0; i < Count; ++i) bits.at[i] = __int_as_float(value.at[i]);
  send_to_peer(reinterpret_cast<Vector<float, Count>*>(own), rank, bits, barrier);
}

/// Waits while the barrier's current phase, counted from zero, has this parity.
inline void wait(Barrier* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

}  // namespace kernels::ptx
